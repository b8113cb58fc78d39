"""The building blocks with which a cause describes how it shows in a log.

A sign is made of terms. A term is either a phrase or a `Fact`. A phrase matches regardless of case, spacing, quotes and
line breaks. In a phrase, `*` stands for up to 200 characters and `#` for a number.
"""

from enum import IntEnum
from typing import NamedTuple

from torchward.findings import Confidence


class Fact(str):
    """A property of an error other than its text, such as its errno, its signal or what its traceback was doing."""


class FrameFact(Fact):
    """A fact that holds if a regular expression matches the traceback, written as one `path:function` per line."""

    pattern: str
    innermost: bool


def in_frames(description: str, pattern: str, *, innermost: bool = False) -> FrameFact:
    """Define a fact about a traceback. With `innermost`, only the last four frames are searched.

    A cause that needs such a fact can define it in its own file.
    """
    fact = FrameFact(description)
    fact.pattern, fact.innermost = pattern, innermost
    return fact


SAVING = Fact("while writing a file")
LOADING = Fact("while loading a checkpoint")
RESTORING = Fact("in code that restores a model")
UNPICKLING = Fact("inside torch's unpickler")
RAISED = Fact("as an exception")
NO_FRAMES = Fact("with no traceback")
WARNED = Fact("in a warning, or a message that says that the program continues")
NAMES_NAN = Fact("an exception about NaN")
LOSS_STAYS_NAN = Fact("a logged loss that is NaN from some step to the end")
IN_WORKER = Fact("in a DataLoader worker")
SAMPLING = in_frames(
    "while reading a sample",
    r"_utils/fetch\.py|:_worker_loop|:(pil|default)_loader|data\w*(/\w+)?\.py:\S*__getitem__",
)
FORKED = in_frames(
    "in a forked process", r"process\.py:_bootstrap|popen_fork\.py|:_worker_loop|pool\.py:worker|spawn\.py:_wrap"
)
STOPPING_WORKERS = in_frames("while the DataLoader stops its own workers", r"_shutdown_workers|:_exit_function")
SHARING = in_frames(
    "while sharing memory between processes",
    r"multiprocessing/(reductions|synchronize|shared_memory|heap)\.py|:\S*(_new_shared|_share_f|share_memory_)",
    innermost=True,
)
SPAWNING = in_frames(
    "while starting a process",
    r"multiprocessing/(popen_\w+|forking)\.py:(?!poll|wait)|(?<!torch)/multiprocessing/spawn\.py:_main"
    r"|reduction\.py:dump\b|:_execute_child|threading\.py:start",
    innermost=True,
)
EXECUTING = in_frames("while starting another program", r":_execute_child", innermost=True)
COMMUNICATING = in_frames(
    "in torch.distributed",
    r"torch/distributed/(?!checkpoint|elastic/multiprocessing)|parallel/distributed",
    innermost=True,
)

NOT_AN_EVENT = (WARNED, "may", "might", "can cause", "could", "avoid", "prevent", "if you", "known", "lead to", "fix")
"""For `unless`, with a sign that is only a crash's name: the text speaks of a crash that has not happened."""

HALF_BUILT_OBJECT = r"'(?-i:(?!Namespace|Tensor)[A-Z])\w+' object has no attribute"
"""For `Cause.later_errors`: the program uses an object whose setup was cut short by the caught error."""


def errno(number: int) -> Fact:
    """Match an errno by its Linux number, whatever the language of the message."""
    return Fact(f"errno {number}")


def winerror(number: int) -> Fact:
    """Match a Windows error code."""
    return Fact(f"WinError {number}")


def signal(name: str) -> Fact:
    """Match the death of a process by a signal, such as `KILL`, however a shell or a launcher reports it."""
    return Fact(f"death by SIG{name}")


def file_named(*patterns: str) -> tuple[str, ...]:
    """Match the path of the file that failed, whether the message, the traceback or an earlier line gives it."""
    return tuple(f"<file {pattern}>" for pattern in patterns)


def asserting(*conditions: str) -> tuple[str, ...]:
    """Match the start of the condition of the `assert` that failed. Other source lines are never evidence."""
    return tuple(f"<assert {condition}" for condition in conditions)


class Priority(IntEnum):
    """How a sign ranks against the other failures in the same log. The lowest value wins."""

    ROOT = 0
    SIDE_EFFECT = 1
    """A failure elsewhere in the job, even an ordinary bug, can leave this sign too."""
    LAST_RESORT = 2
    """The sign is so vague that it counts only if nothing else does."""


class Sign(NamedTuple):
    """One way in which a cause shows in a log. Create it with `certain`, `likely` or `possible`."""

    confidence: Confidence
    terms: tuple[str, ...]  # One of these must match.
    given: tuple[str, ...]  # If not empty, one of these must match too.
    during: tuple[Fact, ...]  # If not empty, one of these facts must hold.
    unless: tuple[str, ...]  # None of these may match.
    or_else: tuple[str, ...]  # Other causes that leave the same sign, the most likely first.
    priority: Priority


class _SignFactory:
    def __init__(self, confidence: Confidence) -> None:
        self._confidence = confidence

    def __call__(
        self,
        *terms: str,
        given: tuple[str, ...] = (),
        during: tuple[Fact, ...] = (),
        unless: tuple[str, ...] = (),
        or_else: tuple[str, ...] = (),
        priority: Priority = Priority.ROOT,
    ) -> Sign:
        return Sign(self._confidence, terms, given, during, unless, or_else, priority)


certain, likely, possible = _SignFactory("certain"), _SignFactory("likely"), _SignFactory("possible")
