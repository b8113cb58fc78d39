"""Running actions on all ranks of a job together, so that a failure on one rank raises on all and hangs none."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from torchward.checkpoint import internals
from torchward.checkpoint.distributed.interfaces import reachable_interface
from torchward.findings.debug import debug

T = TypeVar("T")

_HEARTBEATS_PER_TIMEOUT = 4


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


class RankGroup:
    """A gloo process group of all ranks. One thread uses it, with the same calls in the same order on every rank.

    It has the timeout of the job's own process group, so a stalled rank is noticed as soon as the job would notice it.
    """

    def __init__(self) -> None:
        self.size = world_size()
        self.rank, self._group = 0, None
        if self.size > 1:
            self.rank, self.timeout = dist.get_rank(), internals.process_group_timeout()
            with reachable_interface():
                self._group = dist.new_group(backend="gloo", timeout=self.timeout)

    def close(self) -> None:
        if self._group is None:
            return
        # gloo's destructor joins threads that may need the GIL. Older torch releases the GIL for that only if the last
        # reference is to the backend, not to the group: https://github.com/pytorch/pytorch/issues/154976
        backend = internals.gloo_backend(self._group)
        if dist.is_initialized():
            with suppress(ValueError):  # The job may have destroyed every group already.
                dist.destroy_process_group(self._group)
        self._group = None
        del backend

    def max(self, *values: int) -> list[int]:
        """Return the highest of each value on any rank."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def on_all(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, all raise the error of the lowest rank that failed.

        The action may take longer than the timeout, as a write to a slow disk does, but must not use this group.
        """
        return action() if self.size == 1 else self._run(action, lambda result: 0)[0]

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its error."""
        if self.size == 1:
            return action()
        pickled = bytearray()

        def measure(result: T | None) -> int:
            pickled.extend(b"" if result is None else pickle.dumps(result))
            return len(pickled)

        result, size = self._run(lambda: action() if self.rank == 0 else None, measure)
        if size:  # `broadcast_object_list` would take a collective for the size, and another even for None.
            pickled = pickled or bytearray(size)
            dist.broadcast(torch.frombuffer(pickled, dtype=torch.uint8), src=0, group=self._group)
        return cast(T, pickle.loads(pickled) if size and self.rank else result)

    def _run(self, action: Callable[[], T], measure: Callable[[T], int]) -> tuple[T, int]:
        """Return this rank's result, and the highest measure of any rank's."""
        result, failure, size = None, None, 0
        with self._heartbeat():
            try:
                size = measure(result := action())
            except Exception as error:
                failure = error
        anyone_busy = worst = largest = 1
        while anyone_busy:
            anyone_busy, worst, largest = self.max(False, 0 if failure is None else self.size - self.rank, size)
        if not worst:
            return cast(T, result), largest
        source = self.size - worst
        shared = self._broadcast(_picklable(failure) if self.rank == source else None, source)
        if failure is not None and self.rank == source:
            raise failure
        if hasattr(shared, "add_note"):
            shared.add_note(f"This happened on rank {source}.")
        raise shared

    def all_gather(self, value: T, /) -> list[T]:
        """Return every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def scatter(self, values: list[T]) -> T:
        """Return this rank's item of rank 0's list."""
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, values if self.rank == 0 else None, src=0, group=self._group)
        return cast(T, received[0])

    def _broadcast(self, value: Any, source: int) -> Any:
        box = [value]
        dist.broadcast_object_list(box, src=source, group=self._group)
        return box[0]

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        """Tell the waiting ranks that this one is busy. It stops after 30 minutes, in case a disk has hung."""
        done, deadline = threading.Event(), time.monotonic() + dist.default_pg_timeout.total_seconds()
        errors: list[RuntimeError] = []

        def beat() -> None:
            try:
                interval = self.timeout.total_seconds() / _HEARTBEATS_PER_TIMEOUT
                while not done.wait(interval) and time.monotonic() < deadline:
                    self.max(True, 0, 0)
            except RuntimeError as error:
                errors.append(error)

        thread = threading.Thread(target=beat, name="torchward-heartbeat", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # Python 3.12 starts no threads during its shutdown.
            debug("the other ranks wait for this one only as long as the job's timeout: %s", error)
        try:
            yield
        finally:
            done.set()
        if thread.ident is not None:
            thread.join()
        if errors:
            raise errors[0]


def _picklable(error: Exception | None) -> Exception | None:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
