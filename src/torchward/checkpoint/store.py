"""A folder of checkpoints by step: saving one, finding the newest good one, and pruning. It knows no live objects."""

import errno
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from torchward.checkpoint import layout, reading
from torchward.checkpoint.distributed import resharding
from torchward.checkpoint.distributed.ranks import RankGroup
from torchward.checkpoint.layout import StoredStep
from torchward.checkpoint.pruning import Pruner, Retention, StepSummary, read_summary
from torchward.checkpoint.state.job_state import CapturedState
from torchward.findings import DamagedCheckpoint, printable
from torchward.findings.units import count
from torchward.record import channel, events, messages
from torchward.serialization import saving
from torchward.serialization.background import in_background, save_then, snapshot_fits
from torchward.serialization.snapshot import Snapshot
from torchward.storage import buckets, folders, locations, remote
from torchward.storage.failure import save_error
from torchward.storage.files import backup
from torchward.storage.folders import recovery
from torchward.storage.lock import Lock, lock_folder


class StepStore:
    """The checkpoints in one folder or under one URL. Every rank makes every call, and `close` at the end.

    One process saves a file for each step, and several ranks save a `torch.distributed.checkpoint` folder.
    """

    def __init__(self, folder: str, retention: Retention) -> None:
        if not folder:
            raise ValueError("folder is empty. For the working folder, pass '.'.")
        is_url = locations.is_url(folder)
        self.folder = (remote.local_path(folder) or folder.rstrip("/")) if is_url else saving.absolute(folder)
        self._pruner = Pruner(self.folder, retention)
        self._is_locked = False
        self._lock: Lock | None = None  # Only on rank 0.
        self._pending: Future[None] | None = None
        self._newest_before: int | None = None  # The folder's highest step before the first save.

    @cached_property
    def _groups(self) -> tuple[RankGroup, RankGroup]:
        """One group for the calling thread, and one for the thread that writes in the background."""
        return RankGroup(), RankGroup()

    @property
    def ranks(self) -> RankGroup:
        return self._groups[0]

    def lock(self) -> None:
        """Keep other jobs out of the folder until `close`, and clear what a killed job left there."""
        if not self._is_locked:
            self.ranks.on_first(self._lock_on_rank_0)
            self._is_locked = True

    def close(self) -> None:
        """Release the lock and the process groups. The store can be used again afterwards."""
        self.unlock()
        for group in vars(self).pop("_groups", ()):
            group.close()

    def unlock(self) -> None:
        lock, self._lock, self._is_locked = self._lock, None, False
        if lock is not None:
            lock.release()

    def save(self, step: int, state: CapturedState, metrics: Mapping[str, float], *, background: bool) -> bool:
        """Save a step and then prune. In the background, this returns as soon as the state may change again.

        Returns:
            Whether the parameters are finite on all ranks.
        """
        self.wait()
        self.lock()
        ranks, writers = self._groups
        began = time.monotonic()
        highest, lowest, not_finite = ranks.max(step, -step, not state.finite)
        if highest != -lowest:
            raise ValueError(f"Rank {ranks.rank} is saving step {step}, and another rank is saving another.")
        path = ranks.on_first(partial(self._prepare_path, step, sharded=ranks.size > 1))
        summary = StepSummary(dict(metrics), finite=not not_finite)
        header = {"version": layout.VERSION, "step": step, "ranks": ranks.size, **vars(summary)}
        data = state.data | {layout.HEADER: header | state.data.get(layout.HEADER, {})}
        if self._newest_before is None:
            self._newest_before = ranks.on_first(self._highest_step)
        is_progress = step > self._newest_before

        def prune() -> None:
            channel.send(events.StepSaved(step, time.monotonic() - began, is_progress))
            self._pruner.prune(path, step, summary, writers)

        if not path.endswith(".pt"):
            self._pending = self._save_folder(path, data, state, prune, background=background)
        elif background:
            self._pending = save_then(resharding.unshard_all(data), path, prune)
        else:
            saving.save(resharding.unshard_all(data), path)
            prune()
        return not not_finite

    def wait(self) -> None:
        """Wait for the background save, if there is one, and raise its error."""
        if (pending := self._pending) is not None:
            pending.exception()  # A Ctrl-C during this wait leaves the save pending.
            self._pending = None
            pending.result()

    def is_idle(self, timeout: float | None = 0) -> bool:
        """Return whether the background save has ended within `timeout`. Its error is left to be raised later."""
        return self._pending is None or not futures.wait([self._pending], timeout).not_done

    def has_failed(self) -> bool:
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def load_newest(
        self, sharded: resharding.ShardedTensors | None, candidates: list[StoredStep] | None = None
    ) -> tuple[StoredStep, dict[str, Any]] | None:
        """Return the newest good checkpoint and this rank's data from it, or None if there are no checkpoints.

        Newer checkpoints that are damaged are set aside. `candidates` are tried in their order, in place of all.
        With `sharded=None`, each rank gets the part that it saved of a sharded tensor, as an ordinary tensor.

        Raises:
            DamagedCheckpoint: All checkpoints are damaged. None of them is moved.
        """
        self.wait()
        ranks = self.ranks
        damaged: list[tuple[StoredStep, DamagedCheckpoint]] = []
        for stored in ranks.on_first(lambda: layout.list_steps(self.folder) if candidates is None else candidates):
            if ranks.on_first(partial(reading.is_unfinished, stored, remove=self._is_locked)):
                continue
            try:
                data = reading.read(stored.entry, sharded, ranks)
            except DamagedCheckpoint as error:
                damaged.append((stored, error))
                continue
            for each, damage in damaged:
                ranks.on_first(partial(reading.set_aside, each, damage.findings))
            ranks.on_first(partial(self._pruner.mark_verified, stored))
            return stored, data
        if not damaged:
            return None
        findings = [finding for _, error in damaged[:3] for finding in error.findings]
        for finding in findings:
            channel.send(events.FaultSeen(finding))
        raise DamagedCheckpoint(
            f"{printable(self.folder)} holds {count(len(damaged), 'checkpoint')} and no good one. Nothing was moved or "
            "deleted. To start over, move them away or use another folder.",
            findings,
        )

    def newest_finite(self) -> StoredStep | None:
        """Return the newest checkpoint that was saved with finite parameters. One rank may call this alone."""
        steps = layout.list_steps(self.folder)
        return next((stored for stored in steps if (summary := read_summary(stored)) and summary.finite), None)

    def _highest_step(self) -> int:
        with suppress(OSError):
            return max((stored.step for stored in layout.list_steps(self.folder)), default=0)
        return 0

    def _lock_on_rank_0(self) -> None:
        try:
            folders.make_folder(self.folder)
        except OSError as error:
            raise save_error(error, self.folder) from None
        self._lock = lock_folder(self.folder)
        if self._lock.held:  # Otherwise the unfinished work may be that of another job, which is still running.
            folders.sweep(self.folder)
        self._pruner.forget_listing()
        if not locations.is_url(self.folder):
            if buckets.lacks_rename(self.folder):
                backup.finish_copies(self.folder)
            for message in recovery.recover_in(self.folder, wait=True):
                messages.notice(message)

    def _prepare_path(self, step: int, *, sharded: bool) -> str:
        assert self._lock is not None
        path = layout.step_path(self.folder, step, sharded=sharded)
        try:
            folders.make_folder(self.folder)
            self._lock.confirm()
            if not sharded and not buckets.can_write(path):  # A kill has left half a file there, which has to stay.
                path = layout.step_path(self.folder, step, sharded=True)
        except OSError as error:
            raise (error if error.errno == errno.EBUSY else save_error(error, path)) from None
        return path

    def _save_folder(
        self, path: str, data: dict[str, Any], state: CapturedState, prune: Callable[[], None], *, background: bool
    ) -> Future[None] | None:
        from torchward.checkpoint.distributed.shard_saving import ShardedSave  # It takes a second to import.

        ranks, writers = self._groups
        save = ranks.on_all(lambda: ShardedSave(data, state.optimizer_names, ranks.rank))
        save.keep_own_share(ranks)

        def write(snapshot: Snapshot | None) -> None:
            save.write(path, writers, snapshot)
            prune()

        if not background or ranks.max(not snapshot_fits(sum(part.size for part in save.parts))) == [True]:
            write(None)
            return None
        # A rank that fails to take its snapshot must not leave the other ranks' threads waiting for it.
        all_started: Future[bool] = Future()
        caller = threading.current_thread()

        def write_if_all_started(snapshot: Snapshot) -> None:
            if threading.current_thread() is caller or all_started.result():
                write(snapshot)

        future = None
        try:
            future = ranks.on_all(lambda: in_background(path, save.parts, write_if_all_started))
        finally:
            all_started.set_result(future is not None)
        return future
