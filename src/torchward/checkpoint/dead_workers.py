"""Not waiting for ever on a loader's worker that a signal has killed. Tested on torch 2.13, torchdata 0.11.

It may have left a batch half sent, or hold the lock of the event that tells it to stop.
"""

import functools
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
_TAKE_THE_LOCK = ("_mark_worker_as_unavailable", "_shutdown_workers")
_PATIENCE_SECONDS = 1.0  # A live worker holds it for microseconds.


def interrupt_reading() -> None:
    """For a signal handler: raise as torch's does, but only into a read from workers of which one is dead."""
    for caller, _ in traceback.walk_stack(sys._getframe()):
        if caller.f_code.co_name == _READ:
            workers = getattr(caller.f_locals.get("self"), "_workers", ())
            if not all(worker.is_alive() for worker in workers):
                raise RuntimeError("A DataLoader worker was killed by a signal.")


def broke_reading(error: Exception) -> bool:
    """Not so for a dataset's own error, which is raised again after the read."""
    return any(frame.f_code.co_name == _READ for frame, _ in traceback.walk_tb(error.__traceback__))


@functools.cache
def free_locks_from_now_on() -> None:
    for module, name in _ITERATORS.items():
        for method in _TAKE_THE_LOCK:
            with suppress(KeyError, AttributeError):
                kind = getattr(sys.modules[module], name)
                setattr(kind, method, _freeing_first(getattr(kind, method)))


def _freeing_first(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def call(iterator: Any, *arguments: Any, **options: Any) -> None:
        with suppress(AttributeError, ValueError, AssertionError):  # The last is from a forked copy of the iterator.
            if not all(worker.is_alive() for worker in iterator._workers):
                lock = iterator._workers_done_event._cond._lock
                lock.acquire(timeout=_PATIENCE_SECONDS)
                lock.release()
        method(iterator, *arguments, **options)

    return call
