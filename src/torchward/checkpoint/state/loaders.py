"""What torchdata's `StatefulDataLoader` needs, beyond its own state, to go on exactly where it was.

Every use of a private name of torchdata is here. Tested on torchdata 0.11.
"""

import functools
import sys
import weakref
from multiprocessing import connection
from typing import Any

import torch

from torchward.checkpoint import preemption
from torchward.checkpoint.state import dead_workers, rng, worker_rng

_MODULE = "torchdata.stateful_dataloader.stateful_dataloader"
_REVIVALS = 3  # Slurm signals every process, and then torchrun signals them again.
_SECONDS_TO_DIE = 1.0  # A worker's connections break before it is seen to be dead.

_known: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_stateful_loader(value: object) -> bool:
    module = sys.modules.get(_MODULE)
    return module is not None and isinstance(value, module.StatefulDataLoader)


def capture(loader: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The loader's own state, and what that leaves out.

    Asking a loader that has not started would start it, and so change the job's random numbers by saving.
    """
    state = loader.state_dict() if loader._iterator is not None else loader.next_iter_state or {}
    return state, {
        "workers": loader.num_workers,
        "generators": [generator.get_state() for generator in _generators(loader)],
        "epochs": [int(sampler.epoch) for sampler in _samplers_with_epochs(loader)],
    }


def restore(loader: Any, state: dict[str, Any], extras: dict[str, Any] | None) -> None:
    """Put the loader back, and start its iterator. That draws from torch's generator, so restore that afterwards."""
    if extras is not None:
        for sampler, epoch in zip(_samplers_with_epochs(loader), extras["epochs"], strict=False):
            sampler.set_epoch(epoch)
    if state:
        held = _iterator_held_by_job(loader)
        loader.load_state_dict(_with_true_position(loader, state))
        if held is None:
            loader.state_dict()  # Starts the iterator that the next `iter(loader)` returns.
        else:
            _restart(held, loader, loader.next_iter_state)
            loader._iterator, loader.next_iter_state = held, None
        _correct_count(loader._iterator, state)
        if loader._iterator._finished and loader.num_workers == 0 and _is_distributed(loader.sampler):
            loader.sampler.next_yielded = None  # Else it would skip the whole of the next epoch too.
    if extras is not None:
        for generator, saved in zip(_generators(loader), extras["generators"], strict=False):
            generator.set_state(saved)


def prepare_workers(loader: Any) -> None:
    """Have them save their generators, and start new ones if the signal that preempts the job kills them."""
    if loader.num_workers:
        worker_rng.carry(loader)
        _known.add(loader)
        _patch_iterator()
        _patch_start()
        _patch_reset()


def _samplers(loader: Any) -> list[Any]:
    found = (loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return list({id(sampler): sampler for sampler in found}.values())


def _samplers_with_epochs(loader: Any) -> list[Any]:
    return [sampler for sampler in _samplers(loader) if hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch")]


def _generators(loader: Any) -> list[torch.Generator]:
    found = (getattr(owner, "generator", None) for owner in (loader, *_samplers(loader)))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _is_distributed(sampler: object) -> bool:
    return isinstance(sampler, sys.modules["torchdata.stateful_dataloader.sampler"].StatefulDistributedSampler)


def _with_true_position(loader: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Until an epoch's first batch, `StatefulDistributedSampler` still reports where the last epoch ended."""
    batches = state.get("_snapshot", {}).get("_main_snapshot", state).get("_sampler_iter_state") or {}
    if _is_distributed(loader.sampler) and {"sampler_state", "samples_yielded"} <= batches.keys():
        batches["sampler_state"]["yielded"] = batches["samples_yielded"]
    return state


def _correct_count(iterator: Any, state: dict[str, Any]) -> None:
    """torchdata reads a stream that has no state up to its place again, and counts those batches a second time.

    The next restore would then skip as many more.
    """
    if "_snapshot" in state:
        surplus = iterator._num_yielded - state["_snapshot"]["_snapshot_step"] - state["_steps_since_snapshot"]
        iterator._snapshot["_snapshot_step"] -= surplus
        iterator._num_yielded -= surplus
    else:
        iterator._num_yielded = state["_num_yielded"]


def _iterator_held_by_job(loader: Any) -> Any:
    """An iterator made before the restore. `load_state_dict` alone would leave it at the start of the first epoch."""
    if loader._iterator is None:
        return None
    iterator, loader._iterator = weakref.ref(loader._iterator), None
    return iterator()


def _restart(iterator: Any, loader: Any, state: dict[str, Any]) -> None:
    if loader.num_workers:
        iterator._shutdown_workers()
    iterator.__init__(loader, state)


@functools.cache
def _patch_iterator() -> None:
    kind = sys.modules[_MODULE]._StatefulMultiProcessingDataLoaderIter
    next_data = kind._next_data

    @functools.wraps(next_data)
    def next_data_despite_signal(iterator: Any) -> Any:
        for _ in range(_REVIVALS):
            if not _lost_workers_to_signal(iterator):
                try:
                    return next_data(iterator)
                except StopIteration:
                    raise
                except Exception as error:
                    if not _lost_workers_to_signal(iterator, error):
                        raise
            _revive(iterator)
        return next_data(iterator)

    kind._next_data = next_data_despite_signal


@functools.cache
def _patch_start() -> None:
    """The signal may also come while an epoch's workers start. The next ones get the same seeds and order."""
    kind = sys.modules[_MODULE].StatefulDataLoader
    get_iterator = kind._get_iterator

    @functools.wraps(get_iterator)
    def get_iterator_despite_signal(loader: Any) -> Any:
        for _ in range(_REVIVALS if loader in _known else 0):
            before, own = rng.capture_globals(), [generator.get_state() for generator in _generators(loader)]
            try:
                return get_iterator(loader)
            except Exception as error:
                if not preemption.may_explain(error):
                    raise
            rng.restore_globals(before)
            for generator, saved in zip(_generators(loader), own, strict=True):
                generator.set_state(saved)
        return get_iterator(loader)

    kind._get_iterator = get_iterator_despite_signal


@functools.cache
def _patch_reset() -> None:
    """Or while persistent workers go from one epoch to the next. New ones start where the last epoch ended."""
    kind = sys.modules[_MODULE]._StatefulMultiProcessingDataLoaderIter
    reset = kind._reset

    @functools.wraps(reset)
    def reset_despite_signal(iterator: Any, loader: Any, first_iter: bool = False, **options: Any) -> Any:
        for _ in range(_REVIVALS if loader in _known and not first_iter else 0):
            before, captured = rng.capture_globals(), capture(loader)
            try:
                return reset(iterator, loader, **options)
            except Exception as error:
                if not _lost_workers_to_signal(iterator, error):
                    raise
            _revive(iterator, captured)
            rng.restore_globals(before)
        return reset(iterator, loader, first_iter, **options)

    kind._reset = reset_despite_signal


def _lost_workers_to_signal(iterator: Any, error: Exception | None = None) -> bool:
    is_signalled = preemption.may_explain(error) if error else preemption.is_under_way()
    if not is_signalled or iterator._shutdown or all(each._iterator is not iterator for each in _known):
        return False
    workers = dead_workers.at_work(iterator)
    if (error and dead_workers.broke_reading(error)) or not all(worker.is_alive() for worker in workers):
        return True
    return bool(connection.wait([worker.sentinel for worker in workers], _SECONDS_TO_DIE if error else 0))


def _revive(iterator: Any, captured: tuple[dict[str, Any], dict[str, Any]] | None = None) -> None:
    loader = next(loader for loader in _known if loader._iterator is iterator)
    state, extras = captured or capture(loader)
    with torch.random.fork_rng(devices=[]):
        _restart(iterator, loader, _with_true_position(loader, state))
    _correct_count(iterator, state)
    for generator, saved in zip(_generators(loader), extras["generators"], strict=True):
        generator.set_state(saved)
