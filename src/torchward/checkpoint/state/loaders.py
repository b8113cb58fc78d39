"""Resuming torchdata's `StatefulDataLoader` exactly, and restarting its workers when a stop signal kills them."""

import functools
import gc
import itertools
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import connection
from typing import Any

import torch

from torchward.checkpoint import dead_workers, internals, preemption
from torchward.checkpoint.state import rng, samplers, workers

_MAX_RESTARTS = 3  # A scheduler may signal every process, and then torchrun signals them again.
_WORKER_EXIT_SECONDS = 1.0  # A worker's connections break before it is seen to be dead.

_with_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_with_reused_workers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Only those of streams.
_cycles: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def track(loader: Any, job_generators: Mapping[str, Any]) -> None:
    """Record what a restore needs in each epoch that starts from now on."""
    samplers.tracker_of(loader).job_generators = job_generators
    if loader not in _cycles:
        iterator = internals.current_iterator(loader)
        holders = gc.get_referrers(iterator) if iterator is not None else ()
        _cycles[loader] = next((each for each in holders if type(each) is itertools.cycle), None)
    if loader.num_workers:
        workers.save_generators(loader)
        _with_workers.add(loader)
        _wrap_torchdata()


def track_current_epoch(loader: Any) -> None:
    """Start recording an epoch that began before `track` was called.

    Its workers are restarted so that they save their generators. A random order that the sampler has already drawn
    cannot be recovered, so it is drawn again.
    """
    tracker = samplers.tracker_of(loader)
    if not samplers.started_unseen(internals.current_iterator(loader)):
        return
    if not internals.will_reuse_iterator(loader):
        internals.drop_unused_iterator(loader)
    if (iterator := internals.current_iterator(loader)) is None:
        return
    needs_record = samplers.needs_record(iterator)
    if needs_record and not loader.num_workers and samplers.record_if_not_begun(tracker, iterator):
        return
    if not tracker.is_stream and (needs_record or loader.num_workers):
        with rng.preserved(tracker.all_generators()) as to_undo:
            internals.move_to(loader, iterator, internals.position_of(loader))
            # Undoing the sampler's own draws would make the next epoch repeat this order.
            for name in record.used_generators() if (record := samplers.record_of(iterator)) else ():
                to_undo.pop(name, None)


def capture(loader: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the loader's own state, and the extras that it leaves out."""
    tracker, position = samplers.tracker_of(loader), internals.position_of(loader)
    return position, {
        "workers": loader.num_workers,
        "generators": rng.capture_all(tracker.generators()),
        "epochs": [int(sampler.epoch) for sampler in _samplers_with_epochs(tracker)],
        "order": tracker.capture(internals.current_iterator(loader), position),
        "has_reused_workers": loader in _with_reused_workers and not hasattr(loader.dataset, "state_dict"),
        "cycle": _capture_cycle(loader),
    }


def restore(loader: Any, position: dict[str, Any], extras: Mapping[str, Any]) -> bool:
    """Restore what `capture` returned, and start the loader's iterator. An empty `position` starts a new epoch.

    Returns:
        False if the rest of the epoch is known to come in another order than it would have.
    """
    if extras.get("has_reused_workers"):
        _with_reused_workers.add(loader)
    if extras.get("cycle") and (cycle := _cycles.get(loader)) is not None:
        _restore_cycle(cycle, extras["cycle"])
    return _restart(loader, internals.drop_unused_iterator(loader) if position else None, position, extras)


def _restart(loader: Any, iterator: Any, position: dict[str, Any], extras: Mapping[str, Any]) -> bool:
    tracker, order = samplers.tracker_of(loader), extras.get("order")
    for sampler, epoch in zip(_samplers_with_epochs(tracker), extras.get("epochs", ()), strict=False):
        sampler.set_epoch(epoch)
    if position:
        with rng.preserved(tracker.all_generators()), tracker.replaying(order):
            internals.move_to(loader, iterator, position)
            if order and internals.is_finished(position) and not loader.num_workers:
                with suppress(StopIteration):  # Run whatever the sampler does after its last index.
                    next(internals.current_iterator(loader))
    generators, states = tracker.generators(), extras.get("generators", {})
    if isinstance(states, list):  # torchward 0.1 saved only torch's generators, by position.
        names = [name for name, each in generators.items() if isinstance(each, torch.Generator)]
        states = dict(zip((name for name in names if name.endswith(".generator")), states, strict=False))
    rng.restore_all(generators, states)
    return not position or samplers.is_replayed_exactly(internals.current_iterator(loader), position, order)


def _capture_cycle(loader: Any) -> list[Any] | None:
    """`itertools.cycle(loader)` reads one epoch and then repeats those batches, so they have to be saved.

    Returns the batches, starting with the next one if the loader has ended.
    """
    if (cycle := _cycles.get(loader)) is None or sys.version_info >= (3, 14):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        _, (source,), (batches, _) = cycle.__reduce__()
    is_repeating = type(source) is type(iter([]))
    start = len(batches) - operator.length_hint(source) if is_repeating else 0
    return [*batches[start:], *batches[:start]]


def _restore_cycle(cycle: Any, batches: list[Any]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        cycle.__setstate__((list(batches), False))


def _samplers_with_epochs(tracker: samplers.OrderTracker) -> list[Any]:
    return [sampler for sampler in tracker.samplers if hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch")]


@functools.cache
def _wrap_torchdata() -> None:
    internals.wrap(internals.NEXT_BATCH_FROM_WORKERS, _next_batch_despite_signal)
    internals.wrap(internals.CREATE_ITERATOR, _create_iterator_despite_signal)
    internals.wrap(internals.RESET_WORKERS, _reset_despite_signal)


def _next_batch_despite_signal(next_batch: Callable[[Any], Any], iterator: Any) -> Any:
    for _ in range(_MAX_RESTARTS):
        if not _lost_workers_to_signal(iterator):
            try:
                return next_batch(iterator)
            except StopIteration:
                raise
            except Exception as error:
                if not _lost_workers_to_signal(iterator, error):
                    raise
        loader = _loader_of(iterator)
        _restart(loader, iterator, *capture(loader))
    return next_batch(iterator)


def _create_iterator_despite_signal(create: Callable[[Any], Any], loader: Any) -> Any:
    """The signal may arrive while an epoch's workers start. The next workers get the same seeds and the same order."""
    for _ in range(_MAX_RESTARTS if loader in _with_workers else 0):
        tracker = samplers.tracker_of(loader)
        states, attributes = rng.capture_all(tracker.all_generators()), tracker.copy_attributes()
        try:
            return create(loader)
        except Exception as error:
            if not preemption.may_have_caused(error):
                raise
        rng.restore_all(tracker.all_generators(), states)
        tracker.set_attributes(attributes)
    return create(loader)


def _reset_despite_signal(
    reset: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False, **options: Any
) -> None:
    """The signal may arrive while persistent workers begin an epoch. New workers start where the last epoch ended."""
    if not first_iter and isinstance(loader.dataset, torch.utils.data.IterableDataset):
        _with_reused_workers.add(loader)
    for _ in range(_MAX_RESTARTS if loader in _with_workers and not first_iter else 0):
        states, captured = rng.capture_all(rng.global_cpu_generators()), capture(loader)
        try:
            return reset(iterator, loader, **options)
        except Exception as error:
            if not _lost_workers_to_signal(iterator, error):
                raise
        _restart(loader, iterator, *captured)
        rng.restore_all(rng.global_cpu_generators(), states)
    return reset(iterator, loader, first_iter, **options)


def _loader_of(iterator: Any) -> Any:
    return next((loader for loader in _with_workers if internals.current_iterator(loader) is iterator), None)


def _lost_workers_to_signal(iterator: Any, error: Exception | None = None) -> bool:
    is_signalled = preemption.may_have_caused(error) if error else preemption.is_signal_held()
    if not is_signalled or internals.is_shut_down(iterator) or _loader_of(iterator) is None:
        return False
    active = internals.active_workers(iterator)
    if (error and dead_workers.came_from_read(error)) or not all(worker.is_alive() for worker in active):
        return True
    return bool(connection.wait([worker.sentinel for worker in active], _WORKER_EXIT_SECONDS if error else 0))
