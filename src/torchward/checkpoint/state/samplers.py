"""Resuming the order of a sampler, or of a stream, that has no `state_dict`.

torchdata starts such a sampler again and skips the batches that were used, so a random order comes out differently.
Here each *draw* is recorded: draw 0 is `iter(sampler)`, and each later one takes a batch of indices. For a draw that
used a random number generator, the record has the generator's state beforehand. A restore repeats the draws with those
states. Recording changes nothing in the order that the job sees.
"""

import copy
import functools
import inspect
import numbers
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch.utils import data

from torchward.checkpoint import internals
from torchward.checkpoint.state import rng, values

T = TypeVar("T")

# Most samplers use a generator only in their first draws. For one that uses it in every draw, the record keeps the
# first draws and the latest, which include those that workers have prefetched.
_FIRST_DRAWS_KEPT = 8
_LATEST_DRAWS_KEPT = 56
# These use a global generator only in their first draw. Watching those generators costs about 0.2 ms a batch.
_TORCH_SAMPLERS = (data.RandomSampler, data.WeightedRandomSampler, data.SubsetRandomSampler)
_RECORD = "_torchward_epoch"  # The attribute of a loader's iterator that has its `EpochRecord`, or None.

_trackers: "weakref.WeakKeyDictionary[Any, OrderTracker]" = weakref.WeakKeyDictionary()


def tracker_of(loader: Any) -> "OrderTracker":
    """Return the loader's tracker. Epochs that start after the first call are recorded."""
    if loader not in _trackers:
        _wrap_torchdata()
        _trackers[loader] = OrderTracker(loader)
    return _trackers[loader]


class OrderTracker:
    """The generators and attributes that decide the order of one loader's data. It holds no reference to the loader."""

    def __init__(self, loader: Any) -> None:
        self.samplers = _find_samplers(loader)
        self.job_generators: Mapping[str, Any] = {}  # Those in `state`, which a sampler may use as global variables.
        self.is_stream = isinstance(loader.dataset, data.IterableDataset)
        self.saved_epoch: dict[str, Any] | None = None  # While it is being replayed.
        prefetched = loader.num_workers * (loader.prefetch_factor or 0) + (loader.snapshot_every_n_steps or 0)
        self.draws_kept = _LATEST_DRAWS_KEPT + prefetched
        self._loader_generator = {} if loader.generator is None else {"loader.generator": loader.generator}
        self._dataset = loader.dataset
        self._owners = {f"sampler{index}": sampler for index, sampler in enumerate(self.samplers)}
        self._owners["dataset"] = loader.dataset
        self._initial_attributes = self.copy_attributes()
        self._changed_attributes: set[str] = set()

    def generators(self) -> dict[str, Any]:
        """Return the generators that the loader may use, apart from the global ones."""
        found = dict(self._loader_generator)
        for prefix, owner in self._owners.items():
            found |= rng.generators_of(owner, prefix)
        return found | dict(self.job_generators)

    def all_generators(self) -> dict[str, Any]:
        return rng.global_cpu_generators() | self.generators()

    def copy_attributes(self) -> dict[str, Any]:
        """Copy the attributes that may carry an order from one epoch to the next, such as a list shuffled in place."""
        copies = {}
        for prefix, owner in self._owners.items():
            for name, value in getattr(owner, "__dict__", {}).items():
                if owner is self._dataset:  # Its tensors and nested containers may be the whole of the data.
                    is_wanted = self.is_stream and (type(value) in values.SCALARS or values.is_scalar_sequence(value))
                else:
                    is_wanted = value is not self._dataset and name not in ("data_source", "dataset")
                if is_wanted:
                    with suppress(TypeError):
                        copies[f"{prefix}.{name}"] = _copy_plain(value)
        return copies

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        for key, value in attributes.items():
            prefix, _, name = key.partition(".")
            if prefix in self._owners:
                _assign(vars(self._owners[prefix]), name, _copy_plain(value))

    def capture(self, iterator: Any, position: dict[str, Any]) -> dict[str, Any] | None:
        """Return the record of the iterator's epoch as data, or None if it has none."""
        if (record := record_of(iterator)) is None:
            return None
        start, now = record.attributes, self.copy_attributes()
        for copies in (start, now):
            self._changed_attributes.update(
                name for name, value in copies.items() if not _equal(value, self._initial_attributes.get(name))
            )
        return {
            "generators": dict(record.generator_states),
            "last_batch": record.last_batch(position),
            "attributes_at_start": {name: start[name] for name in start if name in self._changed_attributes},
            "attributes": {name: now[name] for name in now if name in self._changed_attributes},
        }

    @contextmanager
    def replaying(self, saved_epoch: dict[str, Any] | None) -> Iterator[None]:
        """Have an iterator that starts in this block repeat the draws of `saved_epoch`."""
        self.saved_epoch = saved_epoch
        self._changed_attributes.update(saved_epoch["attributes"] if saved_epoch else ())
        try:
            yield
        finally:
            self.saved_epoch = None
        if saved_epoch is not None:
            self.set_attributes(saved_epoch["attributes"])


class EpochRecord:
    """The draws of one epoch so far.

    Attributes:
        attributes: The samplers' attributes before draw 0.
        generator_states: By the number of a draw, the earlier state of each generator that it used.
    """

    def __init__(self, tracker: OrderTracker) -> None:
        self.tracker = tracker
        if tracker.saved_epoch is not None:
            tracker.set_attributes(tracker.saved_epoch["attributes_at_start"])
        self.attributes = tracker.copy_attributes()
        self.generator_states: dict[int, dict[str, Any]] = dict((tracker.saved_epoch or {}).get("generators", {}))
        self._latest: deque[tuple[int, Any]] = deque(maxlen=tracker.draws_kept)
        self._may_use_globals_later = type(tracker.samplers[0]) not in _TORCH_SAMPLERS
        self._count = 0

    def draw(self, action: Callable[[], T]) -> T:
        """Run `action` as the next draw, and record or replay the states of the generators."""
        number, self._count = self._count, self._count + 1
        if self.tracker.saved_epoch is None:
            result = self._record(number, action)
        else:
            if number in self.generator_states:
                rng.restore_all(self.tracker.all_generators(), self.generator_states[number])
            result = action()
        if number and not self.tracker.is_stream:
            self._latest.append((number, result))
        elif number and len(self.generator_states) >= self.tracker.draws_kept:  # Otherwise the record is complete.
            self._latest.append((number, _fingerprint(result)))
        return result

    def last_batch(self, position: dict[str, Any]) -> list[int] | None:
        """Return numbers by which to recognize the last batch that the job took, or None if there are none."""
        if self.tracker.is_stream:
            return self._latest[-1][1] if self._latest else None
        return _as_ints(dict(self._latest).get(internals.batches_sampled(position)))

    def used_generators(self) -> set[str]:
        return {name for states in self.generator_states.values() for name in states}

    def _record(self, number: int, action: Callable[[], T]) -> T:
        watch_globals = number <= 1 or self._may_use_globals_later
        generators = self.tracker.all_generators() if watch_globals else self.tracker.generators()
        before = rng.capture_all(generators)
        try:
            return action()
        finally:
            if used := {name: state for name, state in before.items() if rng.has_advanced(generators[name], state)}:
                self.generator_states[number] = used
                if len(self.generator_states) > _FIRST_DRAWS_KEPT + self.tracker.draws_kept:
                    del self.generator_states[list(self.generator_states)[_FIRST_DRAWS_KEPT]]


def record_of(iterator: Any) -> EpochRecord | None:
    return getattr(iterator, _RECORD, None)


def started_unseen(iterator: Any) -> bool:
    """Return whether `iterator` started before its loader had a tracker."""
    return iterator is not None and not hasattr(iterator, _RECORD)


def needs_record(iterator: Any) -> bool:
    """Return whether the iterator's order is neither fixed nor saved by a `state_dict`."""
    source, running = internals.order_source(iterator)
    is_fixed = type(source) in (data.SequentialSampler, data.DistributedSampler)
    return running is not None and not (is_fixed or hasattr(source, "state_dict") or hasattr(running, "state_dict"))


def record_if_not_begun(tracker: OrderTracker, iterator: Any) -> bool:
    """Start a record for an existing iterator if its sampler or stream has not run yet. Return whether it had not."""
    running = internals.order_source(iterator)[1]
    if not (inspect.isgenerator(running) and inspect.getgeneratorstate(running) == inspect.GEN_CREATED):
        return False
    setattr(iterator, _RECORD, record := EpochRecord(tracker))
    record.draw(lambda: None)
    return True


def is_replayed_exactly(iterator: Any, position: dict[str, Any], saved_epoch: dict[str, Any] | None) -> bool:
    """Return whether the sampler of a restored iterator is in its old order, as far as the last batch shows."""
    if (record := record_of(iterator)) is None or internals.is_finished(position):
        return True
    if saved_epoch is None:
        return record.tracker.is_stream or not record.used_generators()
    return saved_epoch["last_batch"] in (None, record.last_batch(position))


@functools.cache
def _wrap_torchdata() -> None:
    internals.wrap(internals.START_SAMPLER, _start_epoch)
    internals.wrap(internals.LOAD_SAMPLER_POSITION, _skip_to_position)
    internals.wrap(internals.NEXT_INDICES, functools.partial(_draw, False))
    internals.wrap(internals.NEXT_BATCH_WITHOUT_WORKERS, functools.partial(_draw, True))


def _start_epoch(start: Callable[..., None], iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    if (tracker := _trackers.get(loader)) is None:
        start(iterator, loader, *args, **kwargs)
        return
    setattr(iterator, _RECORD, record := EpochRecord(tracker))
    record.draw(lambda: start(iterator, loader, *args, **kwargs))
    if record_of(iterator) is record and not needs_record(iterator):
        setattr(iterator, _RECORD, None)


def _skip_to_position(load: Callable[..., None], iterator: Any, main_state: dict[str, Any]) -> None:
    """Advance the sampler through recorded draws, in place of torchdata's own skipping."""
    record = record_of(iterator)
    if record is None or record.tracker.is_stream or not needs_record(iterator):
        load(iterator, main_state)
        return
    load(iterator, internals.without_sampler_position(main_state))
    setattr(iterator, _RECORD, record := EpochRecord(record.tracker))
    indices = record.draw(lambda: internals.start_sampler(iterator))
    with suppress(StopIteration):
        for _ in range(internals.batches_sampled(main_state)):
            record.draw(indices.__next__)


def _draw(for_streams: bool, take: Callable[[Any], T], iterator: Any) -> T:
    record = record_of(iterator)
    if record is None or record.tracker.is_stream != for_streams:
        return take(iterator)
    return record.draw(lambda: take(iterator))


def _find_samplers(loader: Any) -> list[Any]:
    """Return the loader's sampler and batch sampler, and the samplers that those are made of."""
    found = [loader.sampler, loader.batch_sampler]
    for sampler in found:
        for name, value in getattr(sampler, "__dict__", {}).items():
            for part in value[:100] if isinstance(value, list | tuple) and name != "sampler" else [value]:
                if (name == "sampler" or isinstance(part, data.Sampler)) and all(part is not each for each in found):
                    found.append(part)
    return [sampler for sampler in found if sampler is not None]


def _copy_plain(value: Any) -> Any:
    """Return a deep copy of numbers, strings, CPU tensors, arrays and containers of them, or raise `TypeError`."""
    if value is None or type(value) in values.SCALARS:
        return value
    if isinstance(value, numbers.Real) and type(value).__module__ == "numpy":
        return value
    if values.is_array(value) or values.is_scalar_sequence(value):
        return copy.copy(value)
    if type(value) is torch.Tensor and values.is_dense(value) and value.device.type == "cpu":
        return value.detach().clone()
    if isinstance(value, dict):
        return {_plain_key(key): _copy_plain(item) for key, item in value.items()}
    if values.is_container(value):
        return values.rebuild(value, lambda _, item: _copy_plain(item))
    raise TypeError


def _plain_key(key: Any) -> Any:
    """Turn a numpy scalar, such as a class label, into the Python number that equals it."""
    return key.item() if type(key).__module__ == "numpy" else _copy_plain(key)


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Set an attribute, in place if possible: the script may hold the same list or tensor."""
    live: Any = attributes.get(name)
    if name in attributes and _equal(live, value):
        return
    if type(live) is type(value) is list:
        live[:] = value
    elif isinstance(live, dict) and isinstance(value, dict):
        live.clear()
        live.update(value)
    elif type(live) is type(value) and hasattr(value, "ndim") and value.ndim and _layout(live) == _layout(value):
        live[...] = value
    else:
        attributes[name] = value


def _layout(array: Any) -> tuple[object, ...]:
    return array.shape, array.dtype


def _equal(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if hasattr(one, "shape"):
        return one.shape == other.shape and bool((one == other).all())
    if not values.is_container(one) or (values.is_scalar_sequence(one) and values.is_scalar_sequence(other)):
        return bool(one == other)
    pairs = zip(values.items(one), values.items(other), strict=False)
    return len(one) == len(other) and all(
        first[0] == second[0] and _equal(first[1], second[1]) for first, second in pairs
    )


def _fingerprint(batch: Any) -> list[int] | None:
    """Return a checksum of the start of a batch's first tensor."""
    for _, value in values.walk([batch]):
        if values.is_dense(value) and value.device.type == "cpu":
            return [zlib.crc32(repr(value.flatten()[:128].tolist()).encode())]
    return None


def _as_ints(indices: Any) -> list[int] | None:
    try:
        return [int(index) for index in indices] if hasattr(indices, "__iter__") else [int(indices)]
    except (TypeError, ValueError, RuntimeError):
        return None
