"""Telling an exception that interrupted torchward from one that torchward caused."""

import itertools
import traceback
from types import FrameType


def is_interruption(error: BaseException) -> bool:
    """Whether `error` only passed through: Ctrl-C, an exit, or what one of the job's signal handlers raised."""
    if not isinstance(error, Exception):
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(_is_handler(frame, caller) for caller, frame in itertools.pairwise(frames))


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A signal handler is recognised by its argument, which is the frame that it interrupted."""
    values = list(frame.f_locals.values())
    return any(value is caller or (type(value) is tuple and any(item is caller for item in value)) for value in values)
