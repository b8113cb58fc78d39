"""Acting as one across the ranks of a job, so that what fails on one raises on all and hangs none."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from torchward.checkpoint import internals

T = TypeVar("T")


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


class Ranks:
    """A channel of its own between all ranks, on the CPU. One thread uses it, in the same order on every rank."""

    def __init__(self) -> None:
        self.size = world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self._group = dist.new_group(backend="gloo", timeout=_patience()) if self.size > 1 else None

    def close(self) -> None:
        group, self._group = self._group, None
        # The job may have destroyed every group already.
        if group is not None and dist.is_initialized():
            with suppress(ValueError):
                dist.destroy_process_group(group)

    def highest(self, *values: int) -> list[int]:
        """The highest of each value on any rank."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def each(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it fails on any, all raise the lowest such rank's error."""
        if self.size == 1:
            return action()
        result, failure = None, None
        try:
            result = action()
        except Exception as error:
            failure = error
        (worst,) = self.highest(0 if failure is None else self.size - self.rank)
        if not worst:
            return cast(T, result)
        source = self.size - worst
        shared = self._broadcast(_sendable(failure) if self.rank == source else None, source)
        if failure is not None and self.rank == source:
            raise failure
        if hasattr(shared, "add_note"):
            shared.add_note(f"This happened on rank {source}.")
        raise shared

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its error."""
        result = self.each(lambda: action() if self.rank == 0 else None)
        return cast(T, self._broadcast(result, 0))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on rank 0. The others get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self._group)
        return values or []

    def scatter(self, values: list[T]) -> T:
        """This rank's item of rank 0's list."""
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, values if self.rank == 0 else None, src=0, group=self._group)
        return cast(T, received[0])

    def _broadcast(self, value: Any, source: int) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=source, group=self._group)
        return box[0]


def _patience() -> timedelta:
    """A job that allows its ranks hours to meet, for an evaluation on one of them, must get as long here."""
    return max([dist.default_pg_timeout, *internals.collective_timeouts()])


def _sendable(error: Exception | None) -> Exception | None:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
