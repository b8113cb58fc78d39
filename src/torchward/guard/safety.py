"""Keeping the guard's own faults from the job, without swallowing anything of the job's."""

import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import EllipsisType, FrameType

from torchward.guard.messages import is_news, notice


class Unsupported(Exception):
    """A library is not built the way that the guard knows."""


@contextmanager
def contained(protects: str) -> Iterator[None]:
    """If the block fails, say once what is left unprotected, and go on after it."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        own_up(protects, error)


def own_up(protects: str, error: Exception) -> None:
    if not sys.is_finalizing():  # Nothing can be imported by then, and that is no news.
        with suppress(Exception):
            if is_news(protects):
                reason = error if isinstance(error, Unsupported) else f"the guard failed with {error!r}"
                notice(f"Going on without protection for {protects}: {reason}.")


def is_interruption(error: BaseException) -> bool:
    """Whether `error` only passed through: Ctrl-C, an exit, or what a signal handler of the job's raised."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_was_handed(frame, caller) for caller, frame in itertools.pairwise(frames))


def _was_handed(frame: FrameType, caller: FrameType) -> bool:
    """A signal handler is known by its argument, which is the frame that it interrupted."""
    values = list(frame.f_locals.values())
    return any(value is caller or (type(value) is tuple and any(item is caller for item in value)) for value in values)


def require_parameters(function: object, *names: str | EllipsisType) -> None:
    """Raise `Unsupported` unless the parameters of `function` begin with `names`, where `...` is any one."""
    found = list(inspect.signature(function).parameters) if callable(function) else []
    if len(found) < len(names) or any(name not in (..., own) for name, own in zip(names, found, strict=False)):
        raise Unsupported("this version is not one that torchward knows")
