"""Tells from a main thread's stack, and the source that it points to, whether the thread waits or works."""

import ast
import linecache
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal

from torchward.diagnosis.events import Frame
from torchward.diagnosis.parse.frames import user_frame

_LARGEST_SOURCE = 1 << 20
_PROBE = re.compile(
    r"l?exists|is_?(?:file|dir)|listdir|r?glob|stat|get(?:size|mtime)|open|read_(?:text|bytes)|query|is_set"
    r"|(?:\w+_)?(?:ready|done|finished|completed?|exists)"
)
_PAUSE = re.compile(r"sleep|wait")
# What a loop may call, apart from its probe, and still do nothing but poll.
_TRIVIAL = re.compile(r"sleep|wait|sched_yield|print|time|monotonic|perf_counter|join|Path|read\w*|strip|len|int|range")
# What a loop that sleeps between its probes may also call, to read the answer or to say that it is still waiting.
_INCIDENTAL = re.compile(
    r"debug|info|warn(?:ing)?|log|flush|format|strftime|now|total_seconds|\w*(?:Error|Exception)|uniform|random"
    r"|str|float|round|min|max|any|all|list|sorted|loads?|close"
)
_ENDLESS = re.compile(r"(?:itertools\.)?(?:count|cycle|repeat|iter)\(")
_JOINS = ("init_process_group", "_rendezvous", "get_rendezvous_handler")  # The last two are torchrun's.
_SYNCHRONISES = re.compile(r"synchroniz|barrier|all_reduce")
_DEVICE_WAIT = re.compile(r"synchronize\(|\.(?:item|cpu|cuda|tolist|numpy|to|backward|wait)\(|\b(?:float|int|bool)\(")
_CHILD_WAIT_FILE = re.compile(r"subprocess\.py|multiprocessing|concurrent|joblib|dataloader\.py|asyncio|[/\\]elastic")
_CHILD_WAIT_LINE = re.compile(r"\b(?:system|popen|waitpid|wait|poll|is_alive|communicate|stdout|stderr)\b")

Loop = Literal["spins", "polls", "may work", "works"]
"""A loop that `polls` sleeps until something has changed. One that `spins` does nothing else, asleep or not.

A `for` loop that `works` goes through all of its items. One that `may work` could be retrying something for ever.
"""

_AnyLoop = ast.While | ast.For


def loop_around(frames: Sequence[Frame]) -> Loop | None:
    """Say what the user's innermost loop does. None if there is none, or it only sleeps, or its source is not known."""
    for frame in _own_frames(frames):
        if loop := _loop_at(frame.path, frame.line or 0):
            return _classify(loop, frame.function)
    return None


def slow_loop_at(frames: Sequence[Frame]) -> Loop | None:
    """Like `loop_around`, but only if the thread is on a line of the user's own, as it is while the loop sleeps."""
    return loop_around(frames) if user_frame(frames[-1:]) else None


def place_in(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Return the user's frames, which stay the same until the thread moves on. All of a polling loop is one place."""
    own = _own_frames(frames, len(frames))
    for depth, frame in enumerate(own[:2]):
        if loop := _loop_at(frame.path, frame.line or 0):
            if _classify(loop, frame.function) in ("polls", "spins"):
                return frame._replace(line=loop.lineno), *own[depth + 1 :]
            break
    return tuple(own)


def is_waiting_for_device(frames: Sequence[Frame], *, uses_cuda: bool) -> bool:
    """Whether a thread that is blocked at this place, and uses a core, spins in a collective or a synchronisation."""
    if not frames:
        return False
    inner = frames[-1]
    if inner.path.endswith("distributed_c10d.py") or _SYNCHRONISES.search(inner.function):
        return True
    if uses_cuda and os.path.basename(inner.path) in ("_tensor.py", "_tensor_str.py"):  # It prints a tensor.
        return True
    return uses_cuda and any(_DEVICE_WAIT.search(_line(frame)) for frame in (inner, *_own_frames(frames, 1)))


def is_waiting_for_child(frames: Sequence[Frame]) -> bool:
    """Whether the thread may be waiting for another process, whose slow work is then its own."""
    # A process that `multiprocessing` has started has that module at the bottom of its stack.
    own = user_frame(frames)
    inside = frames[max(index for index, frame in enumerate(frames) if frame is own) :] if own else frames
    if any(_CHILD_WAIT_FILE.search(frame.path) for frame in inside):
        return True
    loop = own and _loop_at(own.path, own.line or 0)
    is_in_test = isinstance(loop, ast.While) and _CHILD_WAIT_LINE.search(ast.unparse(loop.test))
    return bool(is_in_test or (own and own is frames[-1] and _CHILD_WAIT_LINE.search(_line(own))))


def is_joining(frames: Sequence[Frame]) -> bool:
    """Whether the thread waits for the rest of a distributed job to start."""
    return any(frame.function in _JOINS and not user_frame([frame]) for frame in frames)


def _own_frames(frames: Sequence[Frame], most: int = 2) -> list[Frame]:
    """Return the user's innermost frames. A loop may sleep or poll through one function of its own."""
    return [frame for frame in reversed(frames) if user_frame([frame])][:most]


def _classify(loop: _AnyLoop, function: str) -> Loop | None:
    calls = [(_name(node), node) for node in ast.walk(loop) if isinstance(node, ast.Call)]
    changing = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    can_leave = any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
    deciding = ast.walk(loop) if can_leave else ast.walk(loop.test) if isinstance(loop, ast.While) else ()
    probes = [
        node
        for node in deciding
        if isinstance(node, ast.Call) and _PROBE.fullmatch(_name(node)) and changing.isdisjoint(_names_in(node))
    ]
    others = [name for name, node in calls if node not in probes and not _TRIVIAL.fullmatch(name)]
    if isinstance(loop, ast.While) or re.match(r"(?:itertools\.)?(?:range|count)\(", ast.unparse(loop.iter)):
        if not others and not any(map(_computes, ast.walk(loop))) and (probes or _SYNCHRONISES.search(function)):
            return "spins"
        if probes and any(_PAUSE.fullmatch(name) for name, _ in calls) and all(map(_INCIDENTAL.fullmatch, others)):
            return "polls"
    body = {node for statement in loop.body for node in ast.walk(statement)}
    if not any(node in body and name in others and not _INCIDENTAL.fullmatch(name) for name, node in calls):
        return None
    is_bounded = isinstance(loop, ast.For) and not can_leave and not _ENDLESS.match(ast.unparse(loop.iter))
    return "works" if is_bounded else "may work"


def _computes(node: ast.AST) -> bool:
    """Whether a statement may do work without a call, as `x = x @ w` does. Counting attempts is none."""
    if isinstance(node, ast.AugAssign):
        return not isinstance(node.value, ast.Constant)
    if isinstance(node, ast.Assign | ast.Expr):
        return isinstance(node.value, ast.BinOp | ast.Subscript | ast.Yield | ast.ListComp)
    return False


def _name(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _names_in(node: ast.AST) -> Iterator[str]:
    return (each.id for each in ast.walk(node) if isinstance(each, ast.Name))


@lru_cache(maxsize=4096)
def _line(frame: Frame) -> str:
    return linecache.getline(frame.path, frame.line or 0) if _is_readable(frame.path) else ""


@lru_cache(maxsize=256)
def _loop_at(path: str, line: int) -> _AnyLoop | None:
    """Return the innermost loop around a line, within the line's own function."""
    found = None
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(path)) if _is_readable(path) else "")):
            if isinstance(node, _AnyLoop | ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0):
                found = node if isinstance(node, _AnyLoop) else None  # `walk` goes from the outside in.
    return found


def _is_readable(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_SOURCE
