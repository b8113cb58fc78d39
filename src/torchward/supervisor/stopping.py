"""How a job answers a request to stop, and which request ended it."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from torchward.record import events
from torchward.supervisor.listener import Peer
from torchward.supervisor.process import signals

if TYPE_CHECKING:
    from torchward.causes.situation import StopReason
    from torchward.supervisor.process.attempt import Attempt


@dataclass
class StopFacts:
    """Gathered from the events of `--resume` and `Checkpoints`. Moments are on the monotonic clock.

    Attributes:
        ready: The processes that would save on a signal now.
        ready_since: When the first process became ready, or None if the job has never been able to save on request.
        ranks: The ranks of those processes, out of the `world_size` that save together.
        wait_seconds: The longest that a signal would have waited for the end of a step.
        save_seconds: The longest save, or None before the first.
        newest_step: The last step that is durable, if it is beyond what earlier starts had saved.
        signal: The last stop signal that the job has held, which another rank may have received, and when.
        has_saved_since_signal: Whether a save has ended since then.
        has_gone_on: Whether the job has gone on training since then.
        overdue: The ranks that torchrun would have killed, and when.
    """

    ready: set[Peer] = field(default_factory=set)
    ready_since: float | None = None
    ranks: set[int] = field(default_factory=set)
    world_size: int = 1
    wait_seconds: float = 0.0
    save_seconds: float | None = None
    newest_step: int | None = None
    signal: tuple[int, float] | None = None
    has_saved_since_signal: bool = False
    has_gone_on: bool = False
    overdue: dict[int, float] = field(default_factory=dict)

    @property
    def is_stopping(self) -> bool:
        return self.signal is not None and not self.has_gone_on

    def take(self, peer: Peer, event: events.JobEvent) -> None:
        match event:
            case events.SavesOnRequest(True, seconds, rank, ranks):
                self.ready.add(peer)
                self.ready_since = self.ready_since or time.monotonic()
                self.ranks.add(rank)
                self.world_size, self.wait_seconds = ranks, max(self.wait_seconds, seconds)
            case events.SavesOnRequest() | events.Disconnected():
                self.ready.discard(peer)
            case events.StepSaved(step, seconds, is_progress):
                self.save_seconds = max(self.save_seconds or 0.0, seconds)
                self.newest_step = step if is_progress else self.newest_step
                self.has_saved_since_signal = self.signal is not None
            case events.StopSignalSeen(number):
                self.signal = number, time.monotonic()
                self.has_saved_since_signal = self.has_gone_on = False
            case events.StopSignalOutlived():
                self.has_gone_on = True
            case events.LauncherWaiting(pids, seconds):
                self.overdue = dict.fromkeys(pids, time.monotonic() + seconds) | self.overdue


@dataclass(frozen=True)
class Stop:
    """The request that ended an attempt.

    Attributes:
        at: When it came, on the monotonic clock.
        seen_by: Whether `run` got the signal, only the job did, or the job merely exited with 128+N.
        is_unfinished: Whether the job had training left to do, even if it exited 0.
    """

    number: int
    at: float
    seen_by: Literal["run", "job", "exit-code"]
    reason: "StopReason | None" = None
    is_unfinished: bool = False


def stop_of(attempt: "Attempt") -> Stop | None:
    """Return the request that ended an attempt, if one did."""
    facts, died_of = attempt.seen.stopping, attempt.exit_code - 128
    seen_by: Literal["run", "job", "exit-code"]
    if received := attempt.stopped_by:
        number, at, seen_by = received.number, received.at, "run"
    elif attempt.stacks is not None:  # `run` has ended the job as hung.
        return None
    elif facts.signal and facts.is_stopping:
        (number, at), seen_by = facts.signal, "job"
    elif died_of in signals.STOP_REQUESTS:
        number, at, seen_by = died_of, time.monotonic(), "job" if attempt.died_of else "exit-code"
    else:
        return None
    # A script may set a flag and leave at the end of the epoch. Only after SIGUSR1 and its like is going on usual.
    is_ignored = number in signals.FROM_THE_KEYBOARD or (facts.has_gone_on and number in signals.ADVANCE_WARNINGS)
    is_hang_up = signals.name_of(number) == "SIGHUP" and seen_by != "exit-code"
    return Stop(number, at, seen_by, "terminal closed" if is_hang_up else None, bool(facts.signal) and not is_ignored)
