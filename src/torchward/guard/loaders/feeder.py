"""Raising an exception in the training loop when a DataLoader cannot send a batch or its indices.

A `multiprocessing.Queue` pickles items on its feeder thread, which only prints errors. In torch 2.1 to 2.14 the loader
then waits for the lost batch for ever.
"""

import functools
import os
import traceback
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torchward.guard import internals, protect
from torchward.guard.safety import contained

_PROTECTS = "errors in a DataLoader's queue"


def guard_workers(worker: Any) -> None:
    internals.wrap_worker_loop(worker, functools.partial(_GuardedWorkerLoop, worker.__name__))


def guard_indices(dataloader: Any) -> None:
    """Guard the queues to the workers, because a sampler's indices may fail to pickle too."""
    internals.wrap_epoch_start(dataloader, _with_guarded_queues)


def guard_queues(iterator: Any) -> None:
    with contained(_PROTECTS):
        index_queues, results = internals.loader_queues(iterator)
        for queue in index_queues:  # `workers` puts a queue of its own around each.
            _report_errors(getattr(queue, "wrapped", queue), results, "while sending indices to a DataLoader worker")


def _with_guarded_queues(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def reset(self: Any, *args: Any, **options: Any) -> Any:
        guard_queues(self)
        return original(self, *args, **options)

    return reset


class _GuardedWorkerLoop:
    """Wraps torch's worker loop. Unpickling it starts the guard in a spawned worker, which `protect()` misses."""

    def __init__(self, module: str, original: Callable[..., None]) -> None:
        self._module = module
        self._original = original
        functools.update_wrapper(self, original)

    def __call__(
        self, kind: object, dataset: object, indices: object, batches: Any, *args: Any, **options: Any
    ) -> None:
        with contained(_PROTECTS):
            where = "while sending a batch from a DataLoader worker"
            _report_errors(batches, batches, where, with_state=self._module.startswith("torchdata."))
        parent = os.getppid()
        self._original(kind, dataset, indices, batches, *args, **options)
        if os.getppid() != parent:  # Or the worker waits for ever to put its last batches into a full pipe.
            batches.cancel_join_thread()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_worker_loop, (self._module,)


def _restore_worker_loop(module: str) -> Any:
    with contained(_PROTECTS):
        protect()
    return internals.worker_loop(import_module(module))


class _FailedBatch(tuple[int, object]):
    """An error in place of a batch. It unpickles as a plain tuple. Its own type stops a failed send from repeating."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _report_errors(queue: Any, results: Any, where: str, *, with_state: bool = False) -> None:
    """When `queue` cannot send an item, put the error on `results` in its place.

    `with_state` is for torchdata, whose workers send each batch with their id and the changes to their state.
    """
    reference = weakref.ref(results)  # A queue that its own feeder thread refers to is never closed.

    def on_error(error: Exception, item: Any) -> None:
        has_batch_index = type(item) is tuple and type(item[0]) is int
        if not has_batch_index or (results := reference()) is None:
            traceback.print_exc()
            return
        failure = internals.wrapped_exception(where)
        if "<locals>" in type(error).__qualname__:
            failure.exc_type = RuntimeError  # A local class cannot be pickled.
        results.put(_FailedBatch((item[0], (failure, item[1][1], None) if with_state else failure)))

    queue._on_queue_feeder_error = on_error
