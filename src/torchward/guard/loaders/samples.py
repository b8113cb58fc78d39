"""Naming the sample that failed: in its exception, or in the stack of the worker that it killed."""

import copy
import functools
import operator
import reprlib
import time
import traceback
from collections.abc import Callable
from types import FrameType, FunctionType
from typing import Any

from torch.utils.data import Dataset, get_worker_info

from torchward.findings import printable
from torchward.guard.messages import add_note
from torchward.guard.safety import contained, is_interruption

# A label costs about two microseconds. Once a worker has spent its allowance, only slow samples still get one.
_ALLOWANCE = 1000
_SLOW_SECONDS = 500e-6

_short = reprlib.Repr()
_short.maxlist = 64
_short.maxstring = _short.maxother = 200


def install(fetch: Any) -> None:
    stock = fetch._MapDatasetFetcher.fetch
    labels = _Labels()

    @functools.wraps(stock)
    def guarded_fetch(self: Any, possibly_batched_index: Any) -> Any:
        try:
            if labels.affordable and get_worker_info() is not None:
                return labels.fetch(stock, self, possibly_batched_index)
            return stock(self, possibly_batched_index)
        except Exception as error:
            with contained("the index of a failing sample"):
                if not is_interruption(error):
                    add_note(error, _whose_fault(error, stock, self, possibly_batched_index))
            raise

    fetch._MapDatasetFetcher.fetch = guarded_fetch


class _Labels:
    """A fatal signal's stack shows no values, only names. So each sample is loaded under a frame named for it."""

    def __init__(self) -> None:
        self.affordable = True
        self._samples = 0
        self._seconds = 0.0

    def fetch(self, stock: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
        started = time.perf_counter()
        if not fetcher.auto_collation or getattr(fetcher.dataset, "__getitems__", None):
            batch = _named(index, "samples" if fetcher.auto_collation else "sample")(stock, fetcher, index)
        else:
            labelled = copy.copy(fetcher)
            labelled.dataset = _Labelled(fetcher.dataset)
            batch = stock(labelled, index)
        self._seconds += time.perf_counter() - started
        self._samples += len(index) if type(index) is list else 1
        self.affordable = self._samples < _ALLOWANCE or self._seconds > self._samples * _SLOW_SECONDS
        return batch


class _Labelled:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return _named(index, "sample")(operator.getitem, self._dataset, index)


def _call(function: Callable[[Any, Any], Any], subject: Any, index: Any) -> Any:
    return function(subject, index)


def _named(index: Any, noun: str) -> Callable[..., Any]:
    label = f"<loading {noun} {index if type(index) is int else _describe(index)}>"
    return FunctionType(_call.__code__.replace(co_name=label), globals())


def _whose_fault(error: Exception, stock: Any, fetcher: Any, index: Any) -> str:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [frame.f_locals for frame in frames if frame.f_code.co_filename == stock.__code__.co_filename]
    lookups = [lookup for frame in frames if (lookup := _lookup_in(frame, fetcher.dataset)) is not None]
    batch = index if fetcher.auto_collation else [index]
    # Since Python 3.12 an exception clears the loop's variable, and a dataset may have changed its own.
    failed = [names["idx"] for names in own if "idx" in names] if fetcher.auto_collation else [index]
    failed += [key for dataset, key in lookups if dataset is fetcher.dataset and any(key is one for one in batch)]
    inner = [
        f"{type(dataset).__name__}[{_describe(key)}]" for dataset, key in lookups if dataset is not fetcher.dataset
    ]
    collating = any("data" in names for names in own)
    if collating or not (failed or inner):
        return f"the batch that failed holds the samples {_describe(batch)}"
    names = [*(f"dataset[{_describe(key)}]" for key in failed[:1]), *inner[-1:]]
    return f"the sample that failed is {', which is '.join(names)}"


def _lookup_in(frame: FrameType, outermost: object) -> tuple[object, object] | None:
    """The dataset and the index, if this is the frame of a dataset's `__getitem__`."""
    code = frame.f_code
    if code.co_name != "__getitem__" or code.co_argcount < 2:
        return None
    dataset, index = (frame.f_locals.get(name) for name in code.co_varnames[:2])
    return (dataset, index) if dataset is outermost or isinstance(dataset, Dataset) else None


def _describe(index: Any) -> str:
    return printable(_short.repr(index))
