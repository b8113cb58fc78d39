"""The position of a plain `DataLoader` within its epoch: recording it, and returning to it without loading a batch.

The sampler's iterator is saved like any other generator. This module adds what lies outside the job's own objects: the
indices that workers have been given, and the workers' random number generators, which travel with each batch.
"""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from torchward.checkpoint import dead_workers, preemption
from torchward.checkpoint import internals as checkpoint_internals
from torchward.checkpoint.state import rng
from torchward.resume import internals
from torchward.resume.state import generators, workers

_EPOCH = "_torchward_position"
_MAX_RESTARTS = 3  # A scheduler may signal every process, and then torchrun signals them again.
_MAX_STAND_INS_PER_ITEM = 10_000  # A generator that filters batches might reject the stand-in for ever.


@dataclass
class LoaderEpoch:
    """How far an iterator has come.

    Attributes:
        taken: Batches that the script has been given.
        drawn: Batches of indices that the sampler has given.
        in_flight: The indices of the batches that the workers owe.
        workers: The pickled state of each worker, after its last batch or, for a stream, before its first.
        latest: The state of each worker after its last batch, with which it begins the next epoch.
        start: The generators and the dataset's numbers before the first batch.
        to_resend: While workers are restarted, the indices to give them before the sampler's.
    """

    loader: Any
    taken: int = 0
    drawn: int = 0
    is_finished: bool = False
    in_flight: deque[Any] = field(default_factory=deque)
    workers: dict[int, bytes] = field(default_factory=dict)
    latest: dict[int, bytes] = field(default_factory=dict)
    start: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    is_paused: bool = False
    to_resend: deque[Any] = field(default_factory=deque)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.loader.dataset, torch.utils.data.IterableDataset)


@dataclass
class _StandIns:
    """While iterations are skipped, each loader gives one real batch again and again."""

    batches: dict[int, Any] = field(default_factory=dict)
    has_ended: set[int] = field(default_factory=set)
    served: int = 0


_stand_ins: _StandIns | None = None


def install() -> None:
    checkpoint_internals.wrap(internals.START_ITERATOR, _start)
    checkpoint_internals.wrap(internals.START_EPOCH, _start_epoch)
    checkpoint_internals.wrap(internals.RESET_WORKERS, _reset_workers)
    checkpoint_internals.wrap(internals.NEXT_INDICES, _next_indices)
    checkpoint_internals.wrap(internals.NEXT_BATCH, _next_batch)


def epoch_of(iterator: object) -> LoaderEpoch | None:
    return vars(iterator).get(_EPOCH) if type(iterator) in internals.LOADER_ITERATORS else None


def skip(iterator: Iterator[Any], count: int) -> None:
    """Drop `count` items. Loaders beneath `iterator` load one batch, and must be restored afterwards."""
    with standing_in() as stand_ins:
        for _ in itertools.islice(iterator, count):
            stand_ins.served = 0


@contextmanager
def standing_in() -> Iterator[_StandIns]:
    global _stand_ins
    outer, _stand_ins = _stand_ins, _stand_ins or _StandIns()
    try:
        yield _stand_ins
    finally:
        _stand_ins = outer


def position(epoch: LoaderEpoch) -> dict[str, Any]:
    return {name: getattr(epoch, name) for name in ("taken", "drawn", "is_finished", "workers", "start", "seed")}


def rewind(iterator: Any, loader: Any, saved: dict[str, Any]) -> Any:
    """Start `iterator`, or a new one, at a saved position. Its workers get no work until `resume` is called."""
    if iterator is None:
        kind = internals.LOADER_ITERATORS[bool(loader.num_workers)]
        iterator = kind.__new__(kind)
    else:
        internals.stop_workers(iterator)
    epoch = vars(iterator)[_EPOCH] = LoaderEpoch(loader, is_paused=True, seed=saved["seed"])
    epoch.workers = dict(saved["workers"])
    _restore_start(loader, saved["start"].get("iter"))
    iterator.__init__(loader)
    _restore_start(loader, saved["start"].get("next"))
    if not epoch.is_stream:
        deque(itertools.islice(internals.sampler_iterator(iterator), saved["drawn"] + saved["is_finished"]), maxlen=0)
        epoch.taken, epoch.drawn, epoch.is_finished = saved["taken"], saved["drawn"], saved["is_finished"]
    elif saved["is_finished"] and loader.num_workers:
        epoch.is_finished, epoch.is_paused = True, False
    else:  # A stream has to be read again.
        resume(iterator, [])
        deque(itertools.islice(iterator, saved["taken"] + saved["is_finished"]), maxlen=0)
    epoch.start = saved["start"]
    return iterator


def resume(iterator: Any, in_flight: list[Any]) -> None:
    epoch = vars(iterator)[_EPOCH]
    if epoch.is_paused:
        epoch.is_paused, epoch.to_resend = False, deque(in_flight)
        epoch.in_flight.clear()
        if epoch.loader.num_workers:
            internals.prefetch(iterator, first_worker=epoch.taken % epoch.loader.num_workers)


def _capture_start(loader: Any) -> dict[str, Any]:
    numbers = {name: value for name, value in getattr(loader.dataset, "__dict__", {}).items() if type(value) is int}
    own = {name: generators.pack(rng.capture(each)) for name, each in workers.generators_of(loader).items()}
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    return {"globals": generators.capture_cpu(), "own": own, "numbers": numbers if is_stream else {}}


def _restore_start(loader: Any, start: dict[str, Any] | None) -> None:
    if start is not None:
        generators.restore(start["globals"])
        rng.restore_all(
            workers.generators_of(loader), {name: generators.unpack(each) for name, each in start["own"].items()}
        )
        getattr(loader.dataset, "__dict__", {}).update(start["numbers"])


def _start(start: Callable[..., None], iterator: Any, loader: Any) -> None:
    if type(iterator) not in internals.LOADER_ITERATORS:
        start(iterator, loader)
        return
    epoch = vars(iterator).setdefault(_EPOCH, LoaderEpoch(loader))
    own_init = loader.worker_init_fn
    for restarts_left in range(_MAX_RESTARTS, -1, -1):
        before = _capture_start(loader)
        epoch.start = {"iter": before}
        loader.worker_init_fn = workers.WorkerStart(own_init, epoch.workers) if loader.num_workers else own_init
        try:
            start(iterator, loader)
            return
        except Exception as error:
            if not (restarts_left and loader.num_workers and preemption.may_have_caused(error)):
                raise
            _restore_start(loader, before)
        finally:
            loader.worker_init_fn = own_init


def _start_epoch(start: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
    """Runs when the sampler has been started, and before workers are."""
    start(iterator, *args, **kwargs)
    if epoch := epoch_of(iterator):
        epoch.seed = internals.swap_worker_seed(iterator, epoch.seed)
        epoch.taken, epoch.drawn, epoch.is_finished = 0, 0, False
        epoch.in_flight.clear()


def _reset_workers(reset: Callable[..., None], iterator: Any, loader: Any, first_iter: bool = False) -> None:
    """Persistent workers begin another epoch, unless a stop signal has killed them."""
    if first_iter or not (epoch := epoch_of(iterator)):
        reset(iterator, loader, first_iter)
        return
    epoch.start = {"iter": _capture_start(loader)}
    epoch.workers.update(epoch.latest)
    try:
        reset(iterator, loader)
    except Exception as error:
        if not preemption.may_have_caused(error):
            raise
        _restart_workers(iterator, epoch)


def _next_indices(draw: Callable[[Any], Any], iterator: Any) -> Any:
    if not (epoch := epoch_of(iterator)):
        return draw(iterator)
    if epoch.is_paused:
        raise StopIteration
    if epoch.to_resend:
        indices = epoch.to_resend.popleft()
    else:
        if not epoch.drawn:
            epoch.start["next"] = _capture_start(epoch.loader)
        indices = draw(iterator)
        epoch.drawn += 1
    if epoch.loader.num_workers and not epoch.is_stream:
        epoch.in_flight.append(indices)
    return indices


def _next_batch(take: Callable[[Any], Any], iterator: Any) -> Any:
    if not (epoch := epoch_of(iterator)):
        return take(iterator)
    stand_ins, key = _stand_ins, id(epoch.loader)
    if stand_ins and key in stand_ins.batches and stand_ins.served < _MAX_STAND_INS_PER_ITEM:
        # Only the first epoch ends, which `itertools.cycle` needs. Each further one would start workers.
        with suppress(TypeError):
            if key not in stand_ins.has_ended and not epoch.is_stream and epoch.taken >= len(epoch.loader):
                stand_ins.has_ended.add(key)
                raise StopIteration
        stand_ins.served += 1
        epoch.taken += 1
        batch = stand_ins.batches[key]
        return copy.copy(batch) if isinstance(batch, dict | list) else batch
    try:
        if epoch.is_finished and epoch.is_stream:
            raise StopIteration
        batch = _from_workers(take, iterator, epoch) if epoch.loader.num_workers else take(iterator)
    except StopIteration:
        epoch.is_finished = True
        epoch.workers.update(epoch.latest)
        raise
    epoch.taken += 1
    if stand_ins:
        stand_ins.batches[key] = copy.copy(batch) if isinstance(batch, dict | list) else batch
    return batch


def _from_workers(take: Callable[[Any], Any], iterator: Any, epoch: LoaderEpoch) -> Any:
    for restarts_left in range(_MAX_RESTARTS, -1, -1):
        owed = list(epoch.in_flight)
        try:
            envelope = take(iterator)
            break
        except StopIteration:
            raise
        except Exception as error:
            is_lost = dead_workers.came_from_read(error) and preemption.may_have_caused(error)
            if not (restarts_left and is_lost):
                if owed and not dead_workers.came_from_read(error):  # The script may skip a bad batch and go on.
                    epoch.in_flight.popleft()
                    epoch.taken += 1
                raise
            _restart_workers(iterator, epoch)
    if epoch.in_flight:
        epoch.in_flight.popleft()
    if type(envelope) is not dict or workers.BATCH not in envelope:  # The guard has loaded it in this process.
        return envelope
    epoch.latest[envelope["worker"]] = envelope["state"]
    epoch.workers[envelope["worker"]] = envelope["state at start"] or envelope["state"]
    return envelope[workers.BATCH]


def _restart_workers(iterator: Any, epoch: LoaderEpoch) -> None:
    """A stop signal has killed the workers, and the job needs more batches before it stops."""
    saved, in_flight, sampler = position(epoch), list(epoch.in_flight), internals.sampler_iterator(iterator)
    with rng.preserved(rng.global_cpu_generators() | workers.generators_of(epoch.loader)):
        if epoch.is_stream:
            rewind(iterator, epoch.loader, saved)
        else:
            internals.stop_workers(iterator)
            epoch.is_paused = True
            with internals.without_sampler(epoch.loader):
                iterator.__init__(epoch.loader)
            internals.set_sampler(iterator, epoch.loader, sampler)
            vars(epoch).update(saved)
    resume(iterator, in_flight)
    vars(epoch).update(vars(vars(iterator)[_EPOCH]))
    vars(iterator)[_EPOCH] = epoch
