"""Noticing a job's steps, for the guard and for `--resume`. A step is a backward pass: a script may have no optimizer.

The hook is on a helper that `backward` and `grad` call first, so it has returned before the pass begins, and appears in
no traceback, warning or profile of it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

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
    original, notify = internals.gradient_maker(), _notify

    @functools.wraps(original)
    def make_gradients(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            gradients = original(outputs, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if not internals.is_compiling():
            notify(outputs, sys._getframe(1))
        return gradients

    def hide_from_compiler(dynamo: Any) -> None:
        nonlocal notify
        notify = dynamo.disable(_notify)
        internals.never_compile(dynamo, make_gradients, internals.is_compiling)

    internals.replace_gradient_maker(make_gradients)
    when_imported("torch._dynamo", hide_from_compiler)


def _notify(losses: Sequence[Any], caller: FrameType) -> None:
    global count
    if not internals.is_in_backward() if caller.f_code.co_name == "backward" else _is_called_by_user(caller):
        count += 1
        for listener in _listeners:
            listener(losses)


def _is_called_by_user(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") in internals.DISPATCHING_MODULES:
        frame = frame.f_back
    return frame is not None and _is_users(frame)
