"""A batch that cannot be sent becomes an exception in the training loop.

A queue pickles in a thread of its own, which only prints what goes wrong, and the loader then waits for ever.
"""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torchward.guard import protect
from torchward.guard.safety import contained, require_parameters

_PROTECTS = "errors in a DataLoader's queue"


def guard_workers(worker: Any) -> None:
    require_parameters(worker._worker_loop, "dataset_kind", "dataset", "index_queue", "data_queue")
    worker._worker_loop = _WorkerLoop(worker.__name__, worker._worker_loop)


def guard_indices(dataloader: Any) -> None:
    """The other direction: what a sampler yields may not pickle either."""
    iterator = dataloader._MultiProcessingDataLoaderIter
    stock = iterator._reset

    @functools.wraps(stock)
    def reset(self: Any, *args: Any, **options: Any) -> Any:
        with contained(_PROTECTS):
            for queue in self._index_queues:
                _report_errors(queue, self._worker_result_queue, "while sending indices to a DataLoader worker")
        return stock(self, *args, **options)

    iterator._reset = reset


class _WorkerLoop:
    """An object, so that its pickle starts the guard in a spawned worker, which `protect()` would not reach."""

    def __init__(self, module: str, stock: Callable[..., None]) -> None:
        self._module = module
        self._stock = stock
        functools.update_wrapper(self, stock)

    def __call__(
        self, kind: object, dataset: object, indices: object, batches: Any, *args: Any, **options: Any
    ) -> None:
        with contained(_PROTECTS):
            _report_errors(batches, batches, "while sending a batch from a DataLoader worker")
        self._stock(kind, dataset, indices, batches, *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _guarded_loop, (self._module,)


def _guarded_loop(module: str) -> Any:
    with contained(_PROTECTS):
        protect()
    return import_module(module)._worker_loop


def _report_errors(queue: Any, results: Any, where: str) -> None:
    """Put the error on `results` in the lost item's place. A queue that its own thread held would never close."""
    reference = weakref.ref(results)

    def on_error(error: Exception, item: Any) -> None:
        wrapper = sys.modules["torch._utils"].ExceptionWrapper
        numbered = type(item) is tuple and len(item) == 2 and type(item[0]) is int
        repeated = numbered and isinstance(item[1], wrapper) and item[1].where == where
        if not numbered or repeated or (results := reference()) is None:
            traceback.print_exc()
            return
        failure = wrapper(where=where)
        if "<locals>" in type(error).__qualname__:
            failure.exc_type = RuntimeError
        results.put((item[0], failure))

    queue._on_queue_feeder_error = on_error
