"""The workers of one DataLoader iterator, and the batches that they owe, so that they can be started again.

A dead worker may hold the lock of the queue that all workers write to, or have left half a batch in it. So all the
workers and queues are replaced together. While none dies, a request passes straight through.
"""

import random
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torchward.guard.loaders.workers import internals, streams

_POOL = "_torchward_pool"


@dataclass
class History:
    """What has happened to a loader's workers. It lasts from one epoch to the next.

    Attributes:
        workers: How many workers to use, if not all. With 0, the main process loads.
        kills: How often workers have died of SIGKILL since `workers` last changed.
    """

    workers: int | None = None
    kills: int = 0


_histories: dict[int, History] = {}  # By `id`, since a loader that is a dataclass cannot be hashed.


def _history_of(loader: Any) -> History:
    if id(loader) not in _histories:
        weakref.finalize(loader, _histories.pop, id(loader), None)
    return _histories.setdefault(id(loader), History())


@dataclass
class Request:
    """The indices of one batch. `worker` is the one that torch chose."""

    worker: int
    indices: Any
    is_sent: bool = False
    is_answered: bool = False


@dataclass
class Orders:
    """What the iterator has asked of its workers: batches by their number, and to begin an epoch."""

    history: History
    requests: dict[int, Request] = field(default_factory=dict)
    epoch_starts: deque[Any] = field(default_factory=deque)
    has_new_workers: bool = False  # They are at the start of an epoch without being told.


class WorkerQueue:
    """Stands in for the queue to one worker, and notes what passes. It must not refer to the iterator."""

    def __init__(self, number: int, process: Any, wrapped: Any, orders: Orders) -> None:
        self.number, self.process, self.wrapped, self._orders = number, process, wrapped, orders
        self.is_dismissed, self.is_open = False, process.pid is not None
        self.close, self.cancel_join_thread = wrapped.close, wrapped.cancel_join_thread

    def put(self, message: Any) -> None:
        if message is None:
            self.is_dismissed |= self.process.exitcode is None
        elif internals.is_epoch_start(message):
            self._orders.epoch_starts.append(message)
        else:
            is_sent = self._orders.history.workers is None
            self._orders.requests[message[0]] = Request(self.number, message[1], is_sent)
            if not is_sent:
                return
        if self.is_open:
            self.wrapped.put(message)


class Pool:
    """The workers of one iterator. It does not refer to the iterator, whose `__del__` has to stop them on time."""

    def __init__(self, loader: Any) -> None:
        self.history = _history_of(loader)
        self.context = internals.context_of(loader)
        self.orders = Orders(self.history)
        self.queues: list[WorkerQueue] = []
        self.last_loaded: Request | None = None
        self.suspects: set[int] = set()  # The batches that workers owed when they last died.
        self.fruitless_restarts = 0
        self.announce: Callable[[], None] = lambda: None  # Says that workers were replaced, once that has worked.
        self.replay: streams.Replay | None = None
        self._attributes = dict(getattr(loader.dataset, "__dict__", {}))
        self._pin_arguments: tuple[Any, ...] | None = None
        self._restarts = self._epochs = 0

    @classmethod
    def attach(cls, iterator: Any, loader: Any) -> "Pool":
        pool = vars(iterator)[_POOL] = cls(loader)
        return pool

    @staticmethod
    def of(iterator: Any) -> "Pool | None":
        return getattr(iterator, _POOL, None)

    def begin_epoch(self, iterator: Any) -> None:
        if not self.queues:
            self._pin_arguments = internals.pin_thread_arguments(iterator)
            self._watch(iterator)
        self.orders.requests.clear()
        self.orders.has_new_workers = False
        self.suspects, self._epochs = set(), self._epochs + 1
        self.replay = streams.Replay() if internals.is_stream(iterator) else None

    def dead_workers(self) -> list[WorkerQueue]:
        return _dead(self.queues)

    def owed(self, iterator: Any) -> dict[int, Request]:
        """Return the batches that the training loop has yet to get, oldest first."""
        requests = self.orders.requests
        for number in [number for number in requests if not internals.is_owed(iterator, number)]:
            del requests[number]
        return requests

    def worker_for(self, request: Request) -> int:
        return request.worker % (self.history.workers or len(self.queues))

    def receive(self, iterator: Any, from_workers: Callable[[Any], Any]) -> Any:
        """Return the next `(number, batch)` that is ready."""
        orders, limit = self.orders, self.history.workers
        if starts := orders.epoch_starts:
            unstarted = 0 if limit is None else len(self.queues) - limit
            if orders.has_new_workers or len(starts) <= unstarted:
                return starts.pop(), None
        elif limit == 0:
            number, request = next((n, r) for n, r in self.owed(iterator).items() if not r.is_answered)
            request.is_answered = True
            with self._own_random_numbers(iterator, request):
                return number, internals.load_here(iterator, request.indices)
        else:
            self._send(iterator)
        flags = internals.worker_flags(iterator)
        before = list(flags)
        try:
            number, batch = from_workers(iterator)
        except BaseException:
            flags[:] = before  # torch has written off the dead.
            raise
        if internals.is_epoch_start(number):
            starts.pop()
        elif answered := orders.requests.get(number):
            answered.is_answered, self.last_loaded = True, answered
            self.suspects.discard(number)
            if not self.suspects:
                self.fruitless_restarts = 0
                announce, self.announce = self.announce, lambda: None
                announce()
            if self.replay:
                self.replay.note(answered.worker, batch)
        return number, batch

    def restart(self, iterator: Any) -> None:
        """Start all workers again. They are then asked for every batch that the training loop has yet to get."""
        stop = self.stop(iterator)
        processes, queues, _ = internals.workers_and_queues(iterator)
        results, self._restarts = self.context.Queue(), self._restarts + 1
        owed, is_active = self.owed(iterator), internals.worker_flags(iterator)
        # A new seed, or the workers would repeat their random numbers. A stream has to repeat them.
        seed = internals.base_seed(iterator) + (
            0 if self.replay or (0 in owed and self._epochs == 1) else self._restarts * len(queues)
        )
        for number in range(len(queues)):
            queues[number] = self.context.Queue()
            queues[number].cancel_join_thread()
            processes[number] = internals.NoProcess()
            is_wanted = self.history.workers is None or number < self.history.workers
            if is_wanted and (is_active[number] or not self.queues[number].is_dismissed):
                processes[number] = self.start_worker(iterator, number, seed, (queues[number], results, stop))
        internals.replace_results(iterator, results, self._pin_arguments)
        self._watch(iterator)
        self.orders.has_new_workers = True
        for number, request in owed.items():
            if not self.replay:
                internals.discard_result(iterator, number)
                request.is_answered = False
            request.is_sent = request.is_answered or not is_active[request.worker]

    def stop(self, iterator: Any) -> Any:
        """Kill the workers, and return the stop event for the next ones."""
        for queue in self.queues:
            queue.is_dismissed |= queue.process.pid is None
            queue.is_open = False
            queue.process.kill()
        for queue in self.queues:
            queue.process.join(5)
            queue.close()
        return internals.replace_stop_event(iterator, self.context)

    def start_worker(self, iterator: Any, number: int, seed: int, channels: tuple[Any, Any, Any]) -> Any:
        """Start a worker on the dataset's attributes as the first workers saw them, such as its transform or split."""
        attributes = getattr(internals.dataset_of(iterator), "__dict__", {})
        now = dict(attributes)
        try:
            attributes.update(self._attributes)
            return internals.start_worker(iterator, self.context, number, seed, channels)
        finally:
            attributes.update(now)

    def _watch(self, iterator: Any) -> None:
        processes, queues, results = internals.workers_and_queues(iterator)
        queues[:] = [WorkerQueue(n, *pair, self.orders) for n, pair in enumerate(zip(processes, queues, strict=True))]
        self.queues = current = list(queues)
        internals.keep_reads_from_hanging(results, lambda: _dead(current))

    def _send(self, iterator: Any) -> None:
        """Send the requests that were held back. Fewer workers also keep fewer batches ready."""
        requests = self.owed(iterator)
        room = (self.history.workers or len(self.queues)) * internals.prefetch_factor(iterator)
        room -= sum(request.is_sent for request in requests.values())
        for number, request in requests.items():
            if not request.is_sent and (room > 0 or self.history.workers is None):
                if (queue := self.queues[self.worker_for(request)]).is_open:
                    queue.wrapped.put((number, request.indices))
                request.is_sent, room = True, room - 1

    @contextmanager
    def _own_random_numbers(self, iterator: Any, request: Request) -> Iterator[None]:
        """Keep augmentations in the main process from changing the model's random numbers, or the next shuffle."""
        from torchward.checkpoint.state import rng

        generators = rng.global_cpu_generators()
        seed = zlib.crc32(repr((internals.base_seed(iterator), self._epochs, request.indices)).encode())
        with rng.preserved(generators):
            random.seed(seed)
            generators["torch"].manual_seed(seed)
            if "numpy" in generators:
                sys.modules["numpy.random"].seed(seed)
            yield


def _dead(queues: list[WorkerQueue]) -> list[WorkerQueue]:
    return [queue for queue in queues if not queue.is_dismissed and queue.process.exitcode is not None]
