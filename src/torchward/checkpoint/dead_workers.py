"""Keeping a DataLoader from waiting for ever on a worker that a signal has killed.

The worker may have left a batch half sent, or may hold the lock of the event that tells workers to stop. torch 2.13
and torchdata 0.11 hang in both cases.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchward.checkpoint import internals


@functools.cache
def prevent_hangs() -> None:
    """Change every DataLoader so that it survives dead workers. This is done only once a signal has arrived."""
    internals.wrap(internals.READ_FROM_WORKERS, _read_unless_dead)
    internals.wrap(internals.STOP_WORKERS, _stop_without_lock)


def interrupt_read() -> None:
    """From a signal handler, raise if the interrupted code is reading from workers of which one is dead."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _is_read(frame):
            _require_live_workers(frame.f_locals.get("self"))


def came_from_read(error: Exception) -> bool:
    """Return whether `error` broke a read from workers. A dataset's own error is raised again after the read."""
    return any(_is_read(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_read(frame: FrameType) -> bool:
    return frame.f_code.co_name == internals.READ_FUNCTION or frame.f_code is _read_unless_dead.__code__


def _require_live_workers(iterator: Any) -> None:
    # With pinned memory a thread reads the pipe, and passes on only whole batches.
    if not internals.has_pin_memory_thread(iterator) and not all(
        worker.is_alive() for worker in internals.active_workers(iterator)
    ):
        raise RuntimeError("A DataLoader worker was killed by a signal.")


def _read_unless_dead(read: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    _require_live_workers(self)  # A worker may have died between two reads.
    return read(self, *args, **kwargs)


def _stop_without_lock(stop: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
    internals.replace_stop_event(iterator, _LockFreeEvent)
    stop(iterator, *args, **kwargs)


class _LockFreeEvent:
    """The setting side of a `multiprocessing.Event`, without its lock. The workers see the same semaphore."""

    def __init__(self, semaphore: Any, is_set: bool) -> None:
        self._semaphore, self._is_set = semaphore, is_set

    def set(self) -> None:
        self._is_set = True
        self._semaphore.release()

    def is_set(self) -> bool:
        return self._is_set
