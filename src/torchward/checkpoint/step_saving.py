"""Saving one step: a file from one process or a folder from many ranks, now or in the background."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from torchward.checkpoint.distributed import placing
from torchward.checkpoint.distributed.ranks import Ranks
from torchward.checkpoint.retention import Metrics
from torchward.checkpoint.state.capture import State, capture
from torchward.serialization import saving
from torchward.serialization.background import in_background, save_then
from torchward.serialization.snapshot import Snapshot


@dataclass(frozen=True)
class StepSave:
    """`then` runs once `path` is durable, on the thread that wrote it."""

    path: str
    step: int
    metrics: Metrics
    then: Callable[[], None]
    background: bool

    def start(self, state: State, ranks: Ranks, writers: Ranks) -> Future[None] | None:
        """Returns once `state` may change, with the future of a background save. `writers` is that thread's channel."""
        return self._start_file(state) if ranks.size == 1 else self._start_folder(state, ranks, writers)

    def _start_file(self, state: State) -> Future[None] | None:
        data = placing.gathered(capture(state, self.step, self.metrics, 1))
        if self.background:
            return save_then(data, self.path, self.then)
        saving.save(data, self.path)
        self.then()
        return None

    def _start_folder(self, state: State, ranks: Ranks, writers: Ranks) -> Future[None] | None:
        from torchward.checkpoint.distributed.shard_saving import (
            ShardedSave,  # torch's engine takes a second to import.
        )

        save = ranks.each(lambda: ShardedSave(state, capture(state, self.step, self.metrics, ranks.size), ranks.rank))

        def write(snapshot: Snapshot | None) -> None:
            save.write(self.path, writers, snapshot)
            self.then()

        if not self.background:
            write(None)
            return None
        # A rank that has no room for its snapshot must not leave the others' threads waiting for it.
        all_started: Future[bool] = Future()
        caller = threading.current_thread()

        def write_if_all_started(snapshot: Snapshot) -> None:
            if threading.current_thread() is caller or all_started.result():
                write(snapshot)

        future = None
        try:
            future = ranks.each(lambda: in_background(self.path, save.parts, write_if_all_started))
        finally:
            all_started.set_result(future is not None)
        return future
