"""Not waiting for ever on a loader's worker that a signal has killed. Tested on torch 2.13, torchdata 0.11.

It may have left a batch half sent, or hold the lock of the event that tells it to stop.
"""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_ITERATORS = {
    "torch.utils.data.dataloader": "_MultiProcessingDataLoaderIter",
    "torchdata.stateful_dataloader.stateful_dataloader": "_StatefulMultiProcessingDataLoaderIter",
}
_READ = "_try_get_data"


def at_work(iterator: Any) -> list[Any]:
    """The workers that should be alive. One whose stream has ended is told to exit."""
    return list(itertools.compress(getattr(iterator, "_workers", ()), getattr(iterator, "_workers_status", ())))


def interrupt_reading() -> None:
    """Raise as torch's SIGCHLD handler does, but only into a read from workers of which one is dead."""
    for caller, _ in traceback.walk_stack(sys._getframe()):
        if caller.f_code.co_name == _READ:
            iterator = caller.f_locals.get("self")
            reads_pipe = not getattr(iterator, "_pin_memory", False)  # Else a thread does, and hands on whole batches.
            if reads_pipe and not all(worker.is_alive() for worker in at_work(iterator)):
                raise RuntimeError("A DataLoader worker was killed by a signal.")


def broke_reading(error: Exception) -> bool:
    """Not so for a dataset's own error, which is raised again after the read."""
    return any(frame.f_code.co_name == _READ for frame, _ in traceback.walk_tb(error.__traceback__))


@functools.cache
def expect_from_now_on() -> None:
    wrappers = {
        _READ: _checking_first,
        "_mark_worker_as_unavailable": _without_lock,
        "_shutdown_workers": _without_lock,
    }
    for module, name in _ITERATORS.items():
        for method, wrap in wrappers.items():
            with suppress(KeyError, AttributeError):
                kind = getattr(sys.modules[module], name)
                setattr(kind, method, wrap(getattr(kind, method)))


def _checking_first(read: Callable[..., Any]) -> Callable[..., Any]:
    """A worker may have died between two reads. `interrupt_reading` knows this frame by its names."""

    @functools.wraps(read)
    def _try_get_data(self: Any, *arguments: Any, **options: Any) -> Any:
        interrupt_reading()
        return read(self, *arguments, **options)

    return _try_get_data


def _without_lock(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(iterator: Any, *arguments: Any, **options: Any) -> None:
        with suppress(AttributeError):  # It did not get so far as to have an event, or has this one already.
            iterator._workers_done_event = _StopEvent(iterator._workers_done_event._flag, iterator._shutdown)
        method(iterator, *arguments, **options)

    return call


class _StopEvent:
    """The loader's side of a `multiprocessing.Event`, which only it sets. Workers see the same semaphore."""

    def __init__(self, semaphore: Any, is_set: bool) -> None:
        self._semaphore, self._is_set = semaphore, is_set

    def set(self) -> None:
        self._is_set = True
        self._semaphore.release()

    def is_set(self) -> bool:
        return self._is_set
