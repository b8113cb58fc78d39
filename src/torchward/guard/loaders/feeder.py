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
    require_parameters(worker._worker_loop, "dataset_kind", ..., "index_queue", "data_queue")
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
            where = "while sending a batch from a DataLoader worker"
            _report_errors(batches, batches, where, with_state=self._module.startswith("torchdata."))
        self._stock(kind, dataset, indices, batches, *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _guarded_loop, (self._module,)


def _guarded_loop(module: str) -> Any:
    with contained(_PROTECTS):
        protect()
    return import_module(module)._worker_loop


class _Failure(tuple[int, object]):
    """Told apart from a batch, so that one that cannot be sent either is not sent again. It arrives as a tuple."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def _report_errors(queue: Any, results: Any, where: str, *, with_state: bool = False) -> None:
    """Put the error on `results` in the lost item's place. A queue that its own thread held would never close.

    torchdata's workers send each batch `with_state`: beside it go the worker's number and what changed in its state.
    """
    reference = weakref.ref(results)

    def on_error(error: Exception, item: Any) -> None:
        wrapper = sys.modules["torch._utils"].ExceptionWrapper
        numbered = type(item) is tuple and type(item[0]) is int
        if not numbered or (results := reference()) is None:
            traceback.print_exc()
            return
        failure = wrapper(where=where)
        if "<locals>" in type(error).__qualname__:
            failure.exc_type = RuntimeError
        results.put(_Failure((item[0], (failure, item[1][1], None) if with_state else failure)))

    queue._on_queue_feeder_error = on_error
