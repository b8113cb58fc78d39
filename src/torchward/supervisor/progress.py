"""Records how far each attempt has trained and how much of that is saved, so that `report` can say what was lost."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchward.record import events
from torchward.supervisor.listener import Peer

if TYPE_CHECKING:
    from torchward.supervisor.context import RunContext


class ProgressRecorder:
    """Follows one process of an attempt: the lowest rank that trains."""

    def __init__(self, context: "RunContext") -> None:
        self._context = context
        self.start_attempt(1)

    def start_attempt(self, number: int) -> None:
        self._attempt = number
        self._followed: Peer | None = None
        self._first: events.Steps | None = None
        self._last: events.Steps | None = None
        self._steps: dict[Peer, int] = {}
        self._step_of_save: dict[tuple[Peer, str], int | None] = {}
        self._earlier_seconds = self._saving_seconds = self._saving_since_last_step = 0.0

    @property
    def position(self) -> dict[str, Any]:
        """The last step and loss."""
        return {"step": self._last and self._last.step, "loss": self._last and self._last.loss}

    def on_event(self, peer: Peer, event: events.JobEvent) -> None:
        record, resume = self._context.record, self._context.resume
        step = self._steps.get(peer, self.position["step"])
        match event:
            case events.Steps():
                self._steps[peer] = event.step
                self._on_steps(peer, event)
            case events.StepsEnded() if peer is self._followed:
                self._note_progress(partial=False)
            case events.Disconnected():
                self._steps.pop(peer, None)
                self._followed = None if peer is self._followed else self._followed
            case events.SaveStarted(path):
                self._step_of_save[peer, path] = step
            case events.SaveFailed(path):
                from torchward.storage.full_disk.rescue import has_copy

                saved = self._step_of_save.pop((peer, path), step)
                record.note("save-failed", path=path, rank=peer.rank, step=saved, rescued=has_copy(path))
            case events.SaveFinished(path, size, seconds):
                saved = self._step_of_save.pop((peer, path), step)
                record.note("checkpoint", path=path, bytes=size, seconds=seconds, rank=peer.rank, step=saved)
                # If steps went on meanwhile, the save was in the background.
                if peer is self._followed and saved == step and not (resume and resume.holds(path)):
                    self._saving_since_last_step += seconds
            case events.SnapshotSaved():
                self._saving_since_last_step += event.paused_seconds
                record.note("snapshot", step=event.step, path=event.path)
            case events.Resumed() if self._first and self._first.step <= event.step:
                # A backward pass that was only part of catching up.
                self._first = replace(self._first, step=event.step + 1, time=time.time())
            case events.LoadFinished(path) if self._last is None:
                record.note("loaded", path=path)
            case events.EarlierCheckpointRead():
                record.note("loaded", path=None)

    def _on_steps(self, peer: Peer, event: events.Steps) -> None:
        if peer is not self._followed:
            rank, followed_rank = event.rank or 0, (self._last.rank or 0) if self._last else None
            if followed_rank is not None and (rank > followed_rank or (rank == followed_rank and self._followed)):
                return
            if rank == followed_rank:  # A shell script has gone on to its next program, or a launcher has restarted it.
                self._earlier_seconds += self._training_seconds()
            self._followed, self._first = peer, event
            self._saving_seconds = self._saving_since_last_step = 0.0
        self._last = event
        self._saving_seconds, self._saving_since_last_step = self._saving_seconds + self._saving_since_last_step, 0.0
        self._note_progress(partial=True)

    def _note_progress(self, *, partial: bool) -> None:
        event = self._last
        assert self._first is not None and event is not None
        self._context.record.note(
            "progress",
            attempt=self._attempt,
            rank=event.rank or 0,
            first_step=self._first.step,
            step=event.step,
            loss=event.loss,
            non_finite_since=event.non_finite_since,
            seconds=round(self._training_seconds(), 3),
            earlier_seconds=round(self._earlier_seconds, 3),
            partial=partial,
        )

    def _training_seconds(self) -> float:
        return max(0.0, self._last.time - self._first.time - self._saving_seconds) if self._first and self._last else 0
