"""Noticing a job's steps, for the guard and for `--resume`. A step is a backward pass: a script may have no optimizer.

The hook is on a helper that `backward` and `grad` call first, so it has returned before the pass begins, and appears in
no traceback, warning or profile of it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from torchward.resume.steps import internals

count = 0
"""The number of steps so far. `--resume` adds those of earlier launches."""

Listener = Callable[[Sequence[Any]], None]

_listeners: list[Listener] = []
_is_users: Callable[[FrameType], bool] = lambda frame: frame.f_globals.get("__name__") == "__main__"  # noqa: E731


def watch(
    listener: Listener, when_imported: Callable[..., None], is_users: Callable[[FrameType], bool] | None = None
) -> None:
    """Call `listener` with the losses before each backward pass, and each `autograd.grad` that the user's code calls.

    `is_users` tells the frames of that code. By default it is the main script.
    """
    global _is_users
    if not _listeners:
        _install(when_imported)
    _listeners.append(listener)
    _is_users = is_users or _is_users


def _install(when_imported: Callable[..., None]) -> None:
    original, set_compiler = internals.gradient_maker(), internals.set_frame_compiler
    is_compiling, current_pass = internals.is_compiling, internals.current_backward_pass

    # This runs with cold caches, where each call costs a microsecond or more.
    @functools.wraps(original)
    def make_gradients(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        global count
        try:
            gradients = original(outputs, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        compiler = set_compiler(None)
        try:
            caller = sys._getframe(1)
            is_step = current_pass() == -1 if caller.f_code.co_name == "backward" else _is_called_by_user(caller)
            if is_step and outputs and (type(outputs[0]) is Tensor or not is_compiling()):  # Traces use fake tensors.
                count += 1
                for listener in _listeners:
                    listener(outputs)
        finally:
            if compiler is not None:
                set_compiler(compiler)
        return gradients

    internals.replace_gradient_maker(make_gradients)
    when_imported("torch._dynamo", lambda dynamo: internals.never_compile(dynamo, make_gradients))


def _is_called_by_user(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") in internals.DISPATCHING_MODULES:
        frame = frame.f_back
    return frame is not None and _is_users(frame)
