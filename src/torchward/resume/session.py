"""The life of one training process under `--resume`: catch up, replay, and then take snapshots.

A *driver* tells the session what the job is doing. `LoopDriver` does so for a script's own loops. It calls
`take_baseline` before training begins, `between_steps` wherever a snapshot can be taken, and `loop_ended` at the end.
To resume, it calls `saved_position` and then `restore`. It answers the questions of `StepDriver`.
"""

import atexit
import errno
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from torchward.checkpoint.distributed.ranks import world_size
from torchward.findings.debug import debug
from torchward.record import channel, events, messages
from torchward.resume import distributed, files, proof, steps
from torchward.resume.catch_up import CatchUp
from torchward.resume.loops import hooks, sources
from torchward.resume.loops.driver import LoopDriver
from torchward.resume.notes import SnapshotNotes
from torchward.resume.saving import SnapshotInProgress, automatic_interval
from torchward.resume.signals import StopSignals
from torchward.resume.snapshots import SnapshotFolder
from torchward.resume.startup import ResumeLaunch, inherited_seeds
from torchward.resume.state import capture, generators, loaders, rates
from torchward.resume.state.kinds import foreign, libraries, parallel
from torchward.resume.state.scan import Baseline, Roots

_FIRST_SNAPSHOT_STEP = 3  # Early, so that state which cannot be saved is named at once.
_SECONDS_FOR_PROOF = 10.0
# How long a signal waits for the next step, in an evaluation for example. The script's handler may want to save.
_SECONDS_FOR_OWN_HANDLER, _SECONDS_FOR_DEFAULT_ACTION = 10.0, 120.0
_STEPS_WITHOUT_LOOP = 50


class StepDriver(Protocol):
    def on_step(self) -> str | None:
        """Note a backward pass. Return `FILE:LINE` of the loop that it is in, or None if that is not known."""

    def roots(self) -> Roots:
        """Return the variables that lead to the job's state."""

    def position(self) -> Any:
        """Return built-in values, which a resumed job gets from `saved_position`."""

    def describe_position(self) -> str:
        """Return a phrase such as "epoch 7, batch 1,440"."""

    def training_sites(self) -> list[str]:
        """Return what a resumed job finds in `saved.loops`."""

    def close(self) -> None:
        """Stop calling the session."""


class ResumeSession:
    """The state of `--resume` in a process that has imported torch.

    Attributes:
        steps: The number of backward passes so far, with those of earlier launches.
        saved: The notes of the snapshot that this process resumes from, until it has a verdict.
        is_catching_up: Whether it has yet to reach that snapshot's position.
    """

    def __init__(self, launch: ResumeLaunch, when_imported: Callable[..., None]) -> None:
        self.settings, self.saved = launch.settings, launch.saved
        self.is_catching_up = launch.saved is not None
        self.steps = 0
        self.baseline: Baseline | None = None
        self.folder = SnapshotFolder(launch.folder)
        self._launch = launch
        self._catch_up = CatchUp(launch, self.folder) if launch.saved else None
        self._signals = StopSignals(self._on_signal, self.folder.store.unlock)
        self._recorder: proof.ProofRecorder | None = None
        self._snapshot: SnapshotInProgress | None = None
        self._has_loop, self._is_on, self._has_snapshot = False, True, self.is_catching_up
        self._due_at, self._started_at = 0.0, time.monotonic()
        self._pause = self._step_seconds = self._previous_seconds = 0.0
        self._last_step_at: float | None = None
        self._named: set[str] = set()
        self._ranks: distributed.RankAgreement | None = None
        self._ranks_at_baseline = 1
        self._reason_of_other_rank: str | None = None
        self.driver: StepDriver = LoopDriver(self)
        hooks.is_compiling = torch.compiler.is_compiling
        loaders.install()
        parallel.install(when_imported)
        foreign.count_messages()
        steps.watch(self._on_step, when_imported, lambda frame: frame.f_code.co_filename in sources.files)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._at_exit)

    # What a driver calls

    def take_baseline(self, roots: Roots, *, is_late: bool = False) -> bool:
        """Remember the job's objects as they are before training. Return whether that worked."""
        if self._catch_up is not None:
            self._catch_up.ranks = self._join_ranks()
            files.loop_started(self._catch_up.load().notes.files)
        self._ranks_at_baseline = world_size()
        with self.containing_errors("looking at the script's variables"):
            parallel.reshard()
            libraries.GLOBALS.find()
            self.baseline = Baseline(roots, for_restore=self.is_catching_up, is_late=is_late)
        return self.baseline is not None

    def between_steps(self, can_snapshot: Callable[[], bool] = lambda: True) -> None:
        """Take a snapshot if one is due, or finish a proof. After a signal, this may raise or end the process."""
        now = time.monotonic()
        seconds, self._last_step_at = now - (self._last_step_at or now), now
        # The shorter of the last two, since one of them may have included an evaluation.
        self._step_seconds, self._previous_seconds = min(seconds, self._previous_seconds or seconds), seconds
        self._signals.note_step(_SECONDS_FOR_DEFAULT_ACTION + 2 * self._step_seconds)
        if self._recorder is not None:
            if len(self._recorder.proof.steps) < (self._catch_up.steps_to_replay if self._catch_up else proof.STEPS):
                return
            self._finish_proof()
        if not (self._is_on and self._signals.hold()):
            return
        is_due = now >= self._due_at and self.steps >= (self.settings.drill_steps or _FIRST_SNAPSHOT_STEP)
        is_due = is_due and not (self._snapshot and self._snapshot.is_busy)
        number, is_due = self._agree(is_due, lambda: can_snapshot() and not parallel.has_unreduced_gradients())
        if number and self._snapshot and self._snapshot.is_final(self.steps):
            self._stop()
        elif is_due:
            self._take_snapshot()

    def loop_ended(self) -> None:
        """No step is expected soon. This may run in a finalizer."""
        if self._ranks is not None and self._catch_up is None:
            self._ranks.pause()
        with self.containing_errors("finishing a snapshot"):
            if self._recorder is not None and (self._catch_up or self._signals.received or self.settings.drill_steps):
                self._finish_proof(at_end=True)
            self._cancel_proof()
            if self._snapshot is not None and not self._signals.is_cancelled:
                self._snapshot.finish(None, self._signals.received).wait()
        if self._ranks is not None:
            self._ranks.pause()
        self._signals.release(can_raise=False)

    def saved_position(self) -> Any:
        assert self._catch_up is not None
        return self._catch_up.position()

    def start_skipping(self) -> None:
        """What the script prints from now until the position is reached is about a model that is not yet restored."""
        assert self._catch_up is not None
        self._catch_up.mute()

    def restore(self, roots: Callable[[], Roots], *, is_final: bool) -> None:
        """Put the saved state into the job. If it is final, the next steps are the replay."""
        assert self._catch_up is not None
        assert self.baseline is not None
        if (recorder := self._catch_up.restore(roots, self.baseline, is_final=is_final)) is not None:
            self.is_catching_up, self._recorder, self.steps = False, recorder, self._catch_up.load().notes.step
            steps.count = self.steps
            self._start_training(self.driver.on_step() or "")
            if not self._catch_up.steps_to_replay:
                self._finish_proof()

    def missed_position(self, reason: str) -> None:
        assert self._catch_up is not None
        self._catch_up.miss(reason)

    def is_as_at_baseline(self, root: tuple[Any, ...], name: str, value: Any) -> bool:
        return self.baseline is not None and self.baseline.has_scalar(root, name, value)

    def give_up(self, reason: str) -> None:
        """Let the job go on without snapshots, or refuse if it was to resume."""
        if self._catch_up is not None:
            self._catch_up.refuse(reason, [], can_accept=False)
        if self._is_on:
            if self._ranks is not None:
                self._ranks.end({"reason": reason})
                self._ranks.pause()
            if self._snapshot is not None:
                self._snapshot.finish(None, None)
            self._switch_off()
            channel.send(events.SnapshotsUnavailable(reason))
            self._signals.release(can_raise=False)

    @contextmanager
    def containing_errors(self, doing: str) -> Iterator[None]:
        """torchward's own failure never stops a job that is not resuming."""
        try:
            yield
        except Exception as error:
            debug("failure while %s:\n%s", doing, traceback.format_exc())
            self.give_up(f"torchward failed while {doing}: {error!r}")

    def module_imported(self, namespace: dict[str, Any]) -> None:
        if self.baseline is not None and threading.current_thread() is threading.main_thread():
            roots: Roots = {("module", *names): each for names, each in sources.namespaces.items() if each is namespace}
            with self.containing_errors("looking at a module's variables"):
                self.baseline.add({key: each for key, each in roots.items() if key not in self.baseline.roots})

    # Steps

    def _on_step(self, loss: Any) -> None:
        if not self._is_on:
            return
        self.steps += 1
        where = self.driver.on_step() if threading.current_thread() is threading.main_thread() else None
        if self._recorder is not None:
            with self.containing_errors("recording a step"):
                self._recorder.on_step(loss)
        elif self._catch_up is not None:
            self._catch_up.check_progress(self.steps)
        elif where is not None and not self._has_loop:
            self._start_training(where)
        elif where is not None:
            self._signals.hold()
        elif not self._has_loop and self.steps == _STEPS_WITHOUT_LOOP:
            channel.send(events.SnapshotsUnavailable(_no_loop_reason()))

    def _start_training(self, where: str) -> None:
        self._has_loop = True
        if "torchward.checkpoint.checkpoints" in sys.modules:
            self.give_up("the script uses torchward.Checkpoints, which resumes by itself")
        elif self.baseline is not None and self._ranks_at_baseline != world_size():
            self.give_up("the process group is created inside the loop around the training")
        elif reason := parallel.unsupported():
            self.give_up(reason)
        elif self._join_ranks() or self._lock():  # Ranks take the lock together, at their first snapshot.
            if self.baseline is None:
                self.take_baseline(self.driver.roots(), is_late=True)
            files.loop_started()
            if self._is_on and self._signals.hold():
                channel.send(events.LoopFound(where))

    def _lock(self) -> bool:
        try:
            self.folder.store.lock()
        except OSError as error:
            is_busy = error.errno == errno.EBUSY
            self.give_up(
                "another process is training with the same folder" if is_busy else f"{error}".partition("\n")[0]
            )
        return self._is_on

    # Ranks

    def _join_ranks(self) -> distributed.RankAgreement | None:
        if self._ranks is not None and not self._ranks.is_current:
            self._ranks.pause()
            self.folder.store.close()
            self._ranks = None
        if self._ranks is None and world_size() > 1:
            self._ranks = distributed.RankAgreement(lambda: self._signals.received, self._signals.adopt, self._on_end)
            self._ranks.start()
        return self._ranks

    def _agree(self, is_due: bool, can_snapshot: Callable[[], bool]) -> tuple[int | None, bool]:
        """Return the signal that all ranks know of, and whether they all take a snapshot here."""
        if self._ranks is None or (ranks := self._join_ranks()) is None:
            return self._signals.received, bool(is_due or self._signals.received) and can_snapshot()

        def prepare() -> bool:
            files.flush()  # The ranks of a node share the record of their files.
            return can_snapshot()

        try:
            if self._reason_of_other_rank is None:
                return ranks.meet(self.steps, is_due, self._step_seconds, prepare)
        except distributed.RanksDoNotMeet:
            debug("rank %d has taken %d steps", ranks.rank, self.steps)
        self.give_up(self._reason_of_other_rank or "the ranks do not take their steps together")
        return None, False

    def _on_end(self, ending: dict[str, Any]) -> None:
        if (catch_up := self._catch_up) is not None:
            catch_up.refuse(ending["reason"], ending.get("differences", []), can_accept=ending.get("can_accept", False))
        self._reason_of_other_rank = ending["reason"]

    # Snapshots

    def _take_snapshot(self) -> None:
        self._signals.set_deadline(None)
        if self._snapshot is not None:
            self._snapshot.wait()
        began, self._snapshot = time.monotonic(), None
        with self.containing_errors("taking a snapshot"):
            if self._lock():
                captured, notes = self.folder.store.ranks.on_all(self._capture)
                self._snapshot = SnapshotInProgress(
                    self.folder, notes, captured, began, self._has_snapshot, self._ranks
                )
                self._recorder, self._has_snapshot = proof.ProofRecorder(captured.watched), True
        self._pause = time.monotonic() - began
        self._last_step_at = time.monotonic()
        self._schedule()  # The loop may end before the proof does.
        if self._signals.received:
            self._limit_time_for_proof()

    def _capture(self) -> tuple[capture.CapturedObjects, SnapshotNotes]:
        assert self.baseline is not None
        parallel.reshard()
        captured = capture.capture(self.driver.roots(), self.baseline)
        captured.graph |= {
            "position": self.driver.position(),
            "generators": generators.capture_globals(),
            "rates": rates.capture(captured.watched, self.baseline),
            "is_late": self.baseline.is_late,
            "buckets": parallel.capture_buckets(),
        }
        self._name_unsaved_state(captured)
        return captured, self._notes(captured)

    def _notes(self, captured: capture.CapturedObjects) -> SnapshotNotes:
        return SnapshotNotes(
            step=self.steps,
            position=self.driver.describe_position(),
            attempt=self._launch.attempt,
            ranks=world_size(),
            node=files.node_name(),
            seeds=inherited_seeds() | self._launch.seeds,
            sources={each.name: each.digest for each in sources.files.values() if sources.is_lasting(each)},
            loops=self.driver.training_sites(),
            weights=list(captured.weights),
            files=files.capture(),
        )

    def _name_unsaved_state(self, captured: capture.CapturedObjects) -> None:
        if new := [name for name in captured.unsaved if name not in self._named]:
            channel.send(events.UnsavedState(new))
        for name in (name for name in captured.unchecked[:5] if name not in self._named):
            messages.notice(f"Snapshots leave out {name}, which does not show its state. If it has any, that is lost.")
        left_out = [*captured.left_out, *libraries.GLOBALS.changed()]
        for name in (name for name in left_out[:5] if name not in self._named):
            messages.notice(f"Snapshots leave out {name}. After a resume it lacks what the loop had put into it.")
        self._named.update(captured.unsaved, captured.unchecked, left_out)

    def _schedule(self) -> None:
        now = time.monotonic()
        automatic = automatic_interval(self._pause, now - self._started_at if self._launch.saved else None)
        self._due_at = now + (self.settings.save_every or automatic)

    def _cancel_proof(self) -> None:
        if self._recorder is not None:
            self._recorder.cancel()
            self._recorder = None

    def _finish_proof(self, *, at_end: bool = False) -> None:
        recorder, self._recorder, began = self._recorder, None, time.monotonic()
        assert recorder is not None
        with self.containing_errors("recording the steps after a snapshot"):
            parallel.reshard()
            recorded = recorder.finish(at_end=at_end)
            if self._catch_up is not None:
                verdict = self._catch_up.judge(recorded)
                is_changed = self._catch_up.conclude(verdict, len(recorded.steps))
                self._catch_up = self.saved = None
                self._schedule()
                self._due_at *= not is_changed  # The snapshot on record belongs to other code or to no proof.
            elif self._snapshot is not None:
                self._snapshot.finish(recorded, self._signals.received, steps=self.steps)
                self._pause += time.monotonic() - began
                self._schedule()
                if self.settings.drill_steps:
                    self._snapshot.end_drill()

    # Signals

    def _on_signal(self) -> None:
        if self._recorder is not None and self._catch_up is None:
            self._limit_time_for_proof()
        else:
            patience = _SECONDS_FOR_OWN_HANDLER if self._signals.is_handler_urgent else _SECONDS_FOR_DEFAULT_ACTION
            self._signals.set_deadline(patience + 2 * self._step_seconds)

    def _limit_time_for_proof(self) -> None:
        snapshot, recorder, number = self._snapshot, self._recorder, self._signals.received

        def stop_unverified() -> None:
            if snapshot is not None and recorder is not None:
                snapshot.finish(proof.Proof(list(recorder.proof.steps)), number).wait()

        self._signals.set_deadline(
            0 if self._step_seconds > _SECONDS_FOR_PROOF else _SECONDS_FOR_PROOF, stop_unverified
        )

    def _stop(self) -> None:
        assert self._snapshot is not None
        self._signals.set_deadline(None)
        self._snapshot.wait()
        self._signals.release()

    # The end

    def _switch_off(self) -> None:
        self._is_on, self.baseline = False, None
        self._cancel_proof()
        self.driver.close()

    def _after_fork(self) -> None:
        """A child of a process that trains is a helper. A child of one that has not begun may be a rank."""
        if self._has_loop or (self._catch_up is not None and self._catch_up.has_begun):
            self._catch_up = self._ranks = None
            self._switch_off()
        else:
            self.driver, self.baseline = LoopDriver(self), None

    def _at_exit(self) -> None:
        if self._catch_up is not None and self._catch_up.has_begun:
            self._catch_up.refuse_at_exit()
        if self._is_on and not self._has_loop and 0 < self.steps < _STEPS_WITHOUT_LOOP and not self.is_catching_up:
            channel.send(events.SnapshotsUnavailable(_no_loop_reason()))
        if self._ranks is not None:
            self._ranks.pause()
        if self._has_loop and self._is_on:
            self.folder.store.close()


def _no_loop_reason() -> str:
    return (
        "the backward pass is in no loop that can be followed: a `for` or `while` statement in your own source files, "
        "in the main thread and not in a generator function"
    )
