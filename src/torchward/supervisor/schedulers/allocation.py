"""When to stop a job ahead of its deadline, why it was stopped, and whether to requeue it. These are pure functions."""

import math
from dataclasses import dataclass

from torchward.causes.situation import StopReason
from torchward.supervisor.stopping import StopFacts

LAST_CALL_SECONDS = 3.0
"""With so little time left, a job is requeued even if it has not stopped: the limit would end it the same way."""

REQUEUED_FOR: tuple[StopReason, ...] = ("time limit", "preempted")

_FIXED_MARGIN_SECONDS = 30.0  # For the steps that prove a snapshot, for the job to exit, and for the requeue.
_SAVES_IN_MARGIN = 3  # One may be in progress, and other jobs make a shared disk slower.
_GUESSED_SAVE_SECONDS, _GUESSED_SAVE_SHARE = 100.0, 1 / 40
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 5.0, 30.0
_TASKS_THAT_POLL = 8
_EARLY_WARNING_SECONDS = 60.0  # sbatch(1): `--signal` may be sent so much earlier than asked.


@dataclass(frozen=True)
class Allocation:
    """What the scheduler says of this start of the job. Moments are Unix times.

    Attributes:
        is_running: False once the scheduler has begun to end it.
        reason: Why it is ending or about to. A preempted job runs on during its grace time.
        ends_at: Infinite without a time limit.
        no_requeue: Why the scheduler would refuse a requeue, if it would.
    """

    is_running: bool = True
    reason: StopReason | None = None
    started_at: float = 0.0
    ends_at: float = math.inf
    nodes: int = 1
    no_requeue: str | None = None

    @property
    def is_in_grace_time(self) -> bool:
        return self.is_running and self.reason is not None


def stop_margin(facts: StopFacts, available: float, stop_before: float | None) -> float:
    """Return how long before the deadline to ask for a stop. `available` is the time from the first step until then.

    The job always gets time to train first, or it would be requeued for ever and gain a step each time.
    """
    if stop_before is not None and stop_before < available:
        return stop_before
    save = facts.save_seconds
    if save is None:
        save = min(_GUESSED_SAVE_SECONDS, available * _GUESSED_SAVE_SHARE)
    return min(_FIXED_MARGIN_SECONDS + facts.wait_seconds + _SAVES_IN_MARGIN * save, available / 2)


def poll_interval(elapsed: float, left: float, task: int, tasks: int) -> float:
    """Return the time until the next question to the scheduler. A job of any size asks about as often as 8 tasks."""
    seconds = min(max(min(elapsed, left) / 10, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)
    return seconds * (max(tasks / _TASKS_THAT_POLL, 1) if task else 1)


def is_time_limit_warning(left: float, limit: float, asked_for: float | None) -> bool:
    """Tell a scheduler's advance signal from a person's. `asked_for` is the lead in the batch script, if it has one."""
    return math.isfinite(left) and left <= (limit / 10 if asked_for is None else asked_for + _EARLY_WARNING_SECONDS)


def stop_reason(allocation: Allocation, *, is_ahead_of_limit: bool) -> StopReason | None:
    """What the scheduler says comes first, except that a requeue may only be the answer to the time limit."""
    if is_ahead_of_limit and allocation.reason in (None, "requeued"):
        return "time limit"
    return allocation.reason


def reason_not_to_requeue(
    allocation: Allocation, reason: StopReason | None, *, can_save: bool, has_progressed: bool, has_failed: bool
) -> str | None:
    """Return why an unfinished job must not be requeued, or None if it should be."""
    if reason == "cancelled":
        return "the job was cancelled"
    if has_failed:
        return "the job or its last save failed"
    if reason not in REQUEUED_FOR:
        return "it was neither a time limit nor a preemption that stopped the job"
    if not can_save:
        return "the job cannot save on request, which takes --resume or torchward.Checkpoints"
    if not has_progressed:
        return "the job made no progress in this allocation: it saved no new step"
    return allocation.no_requeue
