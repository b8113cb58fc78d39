"""Naming the sample that failed to load, in its exception or in the stack dump of the worker that it crashed."""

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

from torchward.findings import notes, printable
from torchward.findings.interruptions import is_interruption
from torchward.guard import internals
from torchward.guard.messages import add_note
from torchward.guard.safety import contained

# A label costs about two microseconds, so after a worker's first samples, only slow ones are labelled.
_ALWAYS_LABELLED = 1000
_SLOW_SECONDS = 500e-6

_short_repr = reprlib.Repr()
_short_repr.maxlist = 64
_short_repr.maxstring = _short_repr.maxother = 200


def install(fetch: Any) -> None:
    fetcher_class = internals.map_fetcher_class(fetch)
    original, labeller = fetcher_class.fetch, _SampleLabeller()

    @functools.wraps(original)
    def guarded_fetch(self: Any, possibly_batched_index: Any) -> Any:
        try:
            if labeller.enabled and get_worker_info() is not None:
                return labeller.fetch(original, self, possibly_batched_index)
            return original(self, possibly_batched_index)
        except Exception as error:
            with contained("the index of a failing sample"):
                if not is_interruption(error):
                    add_note(error, _describe_failure(error, original, self, possibly_batched_index))
            raise

    fetcher_class.fetch = guarded_fetch


class _SampleLabeller:
    """Loads each sample inside a function whose name holds its index, because a stack dump shows names, not values."""

    def __init__(self) -> None:
        self.enabled = True
        self._samples = 0
        self._seconds = 0.0

    def fetch(self, original: Callable[[Any, Any], Any], fetcher: Any, index: Any) -> Any:
        started = time.perf_counter()
        if not fetcher.auto_collation or getattr(fetcher.dataset, "__getitems__", None):
            batch = _labelled_call(index, batch=fetcher.auto_collation)(original, fetcher, index)
        else:
            labelled = copy.copy(fetcher)
            labelled.dataset = _LabelledDataset(fetcher.dataset)
            batch = original(labelled, index)
        self._seconds += time.perf_counter() - started
        self._samples += len(index) if type(index) is list else 1
        self.enabled = self._samples < _ALWAYS_LABELLED or self._seconds > self._samples * _SLOW_SECONDS
        return batch


class _LabelledDataset:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        return _labelled_call(index, batch=False)(operator.getitem, self._dataset, index)


def _call(function: Callable[[Any, Any], Any], subject: Any, index: Any) -> Any:
    return function(subject, index)


def _labelled_call(index: Any, *, batch: bool) -> Callable[..., Any]:
    """Return a copy of `_call` that is named for `index`."""
    label = notes.loading_frame_name(str(index) if type(index) is int else _describe(index), batch=batch)
    return FunctionType(_call.__code__.replace(co_name=label), globals())


def _describe_failure(error: Exception, original: Any, fetcher: Any, index: Any) -> str:
    """Find the failed sample, or else its batch, in the local variables of the traceback."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    fetcher_locals = [frame.f_locals for frame in frames if frame.f_code.co_filename == original.__code__.co_filename]
    lookups = [lookup for frame in frames if (lookup := _lookup_in(frame, fetcher.dataset)) is not None]
    batch = index if fetcher.auto_collation else [index]
    # Since Python 3.12, an exception clears a comprehension's variable. Then use the argument of `__getitem__`, unless
    # the dataset has reassigned it.
    failed = [names["idx"] for names in fetcher_locals if "idx" in names] if fetcher.auto_collation else [index]
    failed += [key for dataset, key in lookups if dataset is fetcher.dataset and any(key is one for one in batch)]
    inner = [
        f"{type(dataset).__name__}[{_describe(key)}]" for dataset, key in lookups if dataset is not fetcher.dataset
    ]
    collating = any("data" in names for names in fetcher_locals)
    if collating or not (failed or inner):
        return notes.failed_batch(_describe(batch))
    return notes.failed_sample([*(f"dataset[{_describe(key)}]" for key in failed[:1]), *inner[-1:]])


def _lookup_in(frame: FrameType, outermost: object) -> tuple[object, object] | None:
    """If `frame` belongs to a dataset's `__getitem__`, return the dataset and the index."""
    code = frame.f_code
    if code.co_name != "__getitem__" or code.co_argcount < 2:
        return None
    dataset, index = (frame.f_locals.get(name) for name in code.co_varnames[:2])
    return (dataset, index) if dataset is outermost or isinstance(dataset, Dataset) else None


def _describe(index: Any) -> str:
    return printable(_short_repr.repr(index))
