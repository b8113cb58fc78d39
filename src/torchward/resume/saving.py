"""One snapshot, from its capture until it is durable and has its proof."""

import os
import threading
import time
import traceback

from torchward.findings.debug import debug
from torchward.record import channel, events, messages
from torchward.resume import distributed, refusal
from torchward.resume.notes import SnapshotNotes
from torchward.resume.proof import Proof
from torchward.resume.snapshots import SnapshotFolder
from torchward.resume.state.capture import CapturedObjects

_SHORTEST_INTERVAL, _LONGEST_INTERVAL, _INTERVAL_PER_PAUSE = 60.0, 1800.0, 100
_SHORTEST_INTERVAL_AFTER_RESUME, _AGE_PER_INTERVAL = 10.0, 200


def automatic_interval(pause: float, resumed_for: float | None) -> float:
    """Return the seconds until the next snapshot, so that snapshots which each take `pause` cost at most 1%.

    A job that has been stopped once is likely to be stopped again, and each kill loses half an interval. So a resumed
    job saves more often, and returns to the usual minimum as it keeps running, which spares the disk.
    """
    shortest = _SHORTEST_INTERVAL
    if resumed_for is not None:
        shortest = min(max(resumed_for / _AGE_PER_INTERVAL, _SHORTEST_INTERVAL_AFTER_RESUME), shortest)
    return min(max(pause * _INTERVAL_PER_PAUSE, shortest), _LONGEST_INTERVAL)


class SnapshotInProgress:
    """Starts the save. A thread waits for the disk and for the proof, so training waits for neither.

    Args:
        began: When training paused for this snapshot.
        has_earlier: Whether there is an earlier snapshot, which is better than this one without a proof.
    """

    def __init__(
        self,
        folder: SnapshotFolder,
        notes: SnapshotNotes,
        captured: CapturedObjects,
        began: float,
        has_earlier: bool,
        ranks: distributed.RankAgreement | None,
    ) -> None:
        self._folder, self._notes, self._began, self._has_earlier = folder, notes, began, has_earlier
        self._ranks = ranks
        self._is_finished = threading.Event()
        self._signal: int | None = None
        self._steps_at_finish: int | None = None
        self._error: OSError | None = None
        self._is_saved = False
        try:
            folder.start_save(notes, captured)
        except OSError as error:
            self._error = error
        self._paused = time.monotonic() - began
        self._thread = threading.Thread(target=self._complete, name="torchward-snapshot", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        return self._thread.is_alive()

    def is_final(self, steps: int) -> bool:
        """Whether the proof has only just ended, so that this snapshot answers a signal."""
        return self._steps_at_finish == steps

    def finish(self, proof: Proof | None, signal: int | None, *, steps: int | None = None) -> "SnapshotInProgress":
        """Give the snapshot its proof. Only the first call counts, from whichever thread."""
        if not self._is_finished.is_set():
            self._notes.proof = vars(proof) if proof else None
            self._signal = signal
            self._is_finished.set()
        self._steps_at_finish = steps or self._steps_at_finish
        return self

    def wait(self) -> None:
        self._thread.join()

    def end_drill(self) -> None:
        self.wait()
        refusal.leave(None, int(not self._is_saved))

    def _complete(self) -> None:
        folder, notes, is_first = self._folder, self._notes, not (self._ranks and self._ranks.rank)
        try:
            if self._error is not None:
                raise self._error
            folder.store.wait()
            seconds = time.monotonic() - self._began
            self._is_finished.wait()
            self._gather_proofs()
            if notes.proof is None and self._has_earlier:
                if is_first:
                    folder.tidy(after=notes.step - 1)
                return
            if is_first:
                folder.write_notes(notes)
                folder.tidy()
            self._wait_for_ranks("complete")
            if is_first or os.environ.get("LOCAL_RANK") == "0":  # Each node has a `run` of its own.
                path, size = folder.find(notes.step)
                channel.send(
                    events.SnapshotSaved(notes.step, notes.position, path, size, seconds, self._paused, self._signal)
                )
            self._wait_for_ranks("reported")  # A launcher ends all ranks when one has exited.
            self._is_saved = True
        except Exception as error:
            if self._ranks is not None:
                for topic in ("proof", "complete", "reported"):
                    self._ranks.cancel(topic, notes.step)
            debug("the snapshot failed:\n%s", traceback.format_exc())
            reason = str(error).partition("\n")[0]
            messages.notice(f"The snapshot of step {notes.step:,} failed, and the job goes on: {reason}", "snapshot")

    def _wait_for_ranks(self, topic: str) -> None:
        """Without a proof, another rank may have crashed."""
        if self._ranks is not None and self._notes.proof is not None:
            self._ranks.exchange(topic, self._notes.step, None, distributed.LONG_WAIT_SECONDS)

    def _gather_proofs(self) -> None:
        """The snapshot has a proof only if every rank has recorded one."""
        notes, proofs = self._notes, None
        if self._ranks is None:
            return
        if notes.proof is None:
            self._ranks.cancel("proof", notes.step)
        else:
            seconds = distributed.SHORT_WAIT_SECONDS if notes.proof["at_end"] else distributed.LONG_WAIT_SECONDS
            proofs = self._ranks.exchange("proof", notes.step, notes.proof, seconds)
        notes.set_proofs(proofs)
