"""The state of a DataLoader's worker: its generators, and what its copy of the dataset has changed.

A worker runs ahead of the job, so it sends its state along with each batch.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from torchward.checkpoint import internals as checkpoint_internals
from torchward.checkpoint.state import rng, values
from torchward.resume import internals
from torchward.resume.loops import hooks
from torchward.resume.state import generators, pickling

BATCH = "torchward batch"

_SEARCH_DEPTH = 5
_MAX_SEARCHED_ITEMS = 64


def generators_of(owner: Any) -> dict[str, Any]:
    """Find the generators in a loader or a dataset, such as those of its samplers and transforms."""
    return {path: each for path, each in _parts(owner) if rng.is_generator(each)}


def _parts(owner: Any, path: str = "", depth: int = _SEARCH_DEPTH) -> Iterator[tuple[str, Any]]:
    yield path, owner
    parts: Any = owner if type(owner) in (list, tuple, dict) else getattr(owner, "__dict__", None)
    if depth and not isinstance(owner, type | ModuleType) and type(parts) in (list, tuple, dict):
        for key, part in values.items(parts) if len(parts) <= _MAX_SEARCHED_ITEMS else ():
            if type(part) not in values.SCALARS and part is not None and key != "_iterator":
                yield from _parts(part, f"{path}.{key}", depth - 1)


class _DatasetCopy:
    """A worker's dataset and the objects near it, with their attributes as they were when the worker started."""

    def __init__(self, dataset: Any) -> None:
        self._generators = generators_of(dataset)
        owners = [each for each in _parts(dataset) if type(getattr(each[1], "__dict__", None)) is dict]
        owners = [each for each in owners if not isinstance(each[1], ModuleType) and each[0] not in self._generators]
        nearest = sorted(owners, key=lambda each: each[0].count("."))[:_MAX_SEARCHED_ITEMS]
        self._owners = {path: vars(each) for path, each in nearest}
        self._initial = {path: _summary(each) for path, each in self._owners.items()}

    def capture(self) -> bytes:
        changes = {path: found for path in self._owners if (found := self._changes(path))}
        own = {name: generators.pack(rng.capture(each)) for name, each in self._generators.items()}
        return pickle.dumps({"globals": generators.capture_cpu(), "own": own, "changes": changes})

    def restore(self, data: bytes) -> None:
        saved = pickling.load_builtins(data)
        generators.restore(saved["globals"])
        rng.restore_all(self._generators, {name: generators.unpack(each) for name, each in saved["own"].items()})
        for path in saved["changes"].keys() & self._owners.keys():
            for name, (kind, value) in saved["changes"][path].items():
                self._owners[path][name] = _new_generator(kind, value) if kind else value

    def _changes(self, path: str) -> dict[str, tuple[str, Any]]:
        """Return new generators, and changed numbers unless they may describe a cache or a handle that is not saved."""
        attributes, initial = self._owners[path], self._initial[path]
        changed = {name: attributes[name] for name, each in _summary(attributes).items() if initial.get(name) != each}
        new = {name: each for name, each in changed.items() if rng.is_generator(each)}
        plain = {name: ("", each) for name, each in changed.items() if _is_plain(each)}
        found = {name: (type(each).__name__, generators.pack(rng.capture(each))) for name, each in new.items()}
        return found | plain if len(new) + len(plain) == len(changed) else found


def _summary(attributes: dict[str, Any]) -> dict[str, Any]:
    def summarize(value: Any) -> Any:
        if _is_plain(value):
            return "plain", list(value) if type(value) is list else value
        return id(value), len(value) if isinstance(value, list | dict | set) else None

    return {name: summarize(value) for name, value in list(attributes.items())}


def _is_plain(value: Any) -> bool:
    is_short = type(value) is list and len(value) <= _MAX_SEARCHED_ITEMS
    return value is None or type(value) in values.SCALARS or (is_short and values.is_scalar_sequence(value))


def _new_generator(name: str, state: Any) -> Any:
    kind = torch.Generator if isinstance(state, bytes) else random.Random
    generator = generators.create(
        vars(sys.modules["numpy.random"])[name] if type(state) is dict else kind, "cpu", state
    )
    rng.restore(generator, generators.unpack(state))
    return generator


@dataclass(frozen=True)
class WorkerStart:
    """A `worker_init_fn` that can be pickled for spawned workers. `saved` has the state of each worker, if any."""

    original: Callable[[int], None] | None
    saved: dict[int, bytes]

    def __call__(self, worker: int) -> None:
        hooks.enter = None
        if self.original is not None:
            self.original(worker)
        info: Any = torch.utils.data.get_worker_info()
        dataset = _DatasetCopy(info.dataset)
        if worker in self.saved:
            dataset.restore(self.saved[worker])

        def start_stream(start: Callable[..., None], fetcher: Any, *args: Any) -> None:
            fetcher.state_at_start = dataset.capture()
            start(fetcher, *args)

        def fetch(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
            batch = original(fetcher, indices)
            if fetcher.dataset is not info.dataset:  # A dataset may use a loader of its own.
                return batch
            at_start = getattr(fetcher, "state_at_start", None)
            return {BATCH: batch, "worker": worker, "state": dataset.capture(), "state at start": at_start}

        checkpoint_internals.wrap(internals.START_STREAM, start_stream)
        checkpoint_internals.wrap(internals.FETCH, fetch)
