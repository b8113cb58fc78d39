"""Slurm: saving a job ahead of its time limit, naming why it was stopped, and requeuing it.

`run` asks Slurm rather than wait for a signal, because a plain batch script gets none: Slurm signals only the shell,
and kills the rest as soon as that has died.
"""

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import psutil

from torchward import causes
from torchward.causes.situation import StopReason
from torchward.findings import root_cause
from torchward.findings.units import format_time
from torchward.host.scheduled_job import ScheduledJob, scheduled_job
from torchward.record import channel
from torchward.supervisor.context import RunContext
from torchward.supervisor.process import process_tree, signals
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.process.launch import shell_that_keeps_signals
from torchward.supervisor.schedulers import allocation
from torchward.supervisor.schedulers.allocation import LAST_CALL_SECONDS, Allocation
from torchward.supervisor.schedulers.scheduler import Scheduler
from torchward.supervisor.schedulers.slurm_client import ANSWER_SECONDS, SlurmClient
from torchward.supervisor.stopping import Stop, StopFacts

if TYPE_CHECKING:
    from torchward.supervisor.outcome import AttemptOutcome

_FOLLOWER_SECONDS = 60.0
_REPORT_SECONDS = 3.0  # For another `run` to write its report, once its job has ended.


class Slurm(Scheduler):
    """With several tasks, each has a `run` that stops its part of the job. The one above rank 0 requeues it."""

    kills_in_the_end = True
    _stop_signal: int = signal.SIGTERM

    def __init__(self, context: RunContext, job: ScheduledJob) -> None:
        super().__init__(context)
        self._job, self._facts = job, StopFacts()
        self._slurm = SlurmClient(context, job)
        self._announced: float | None = None
        self._has_progressed = self._has_asked = self._had_last_call = False
        self._signals_seen, self._parent = 0, os.getppid()

    def start(self) -> None:
        if self._job.task:
            return
        if os.path.basename(self._options.command[0]) == "srun":
            self._console.say(
                "warning: no signal can reach this job through srun, which answers SIGTERM by killing its tasks. "
                "Start it with `srun torchward run`"
            )
        elif shell := shell_that_keeps_signals(os.environ.get("SLURM_TASK_PID", "")):
            self._console.say(
                f"warning: no signal from Slurm can reach this job, because {shell} does not pass it on. "
                + ("The time limit needs none, but to save on " if self._options.resume else "For the job to hear of ")
                + "scancel or a sudden preemption, start it with `exec torchward run`"
                + (" or `srun torchward run`" if self._job.step is None else "")
            )

    def poll(self, attempt: Attempt) -> None:
        facts = self._take_facts(attempt)
        self._follow(attempt)
        if facts.ready and not self._has_asked and not (attempt.received and facts.is_stopping):
            self._announce_limit()
            if self._confirm(self._is_time_to_stop):
                self._ask_to_stop()
        if self._options.requeue and not self._had_last_call and self._confirm(self._is_last_call):
            self._last_call(attempt)
        if self._had_last_call and self._slurm.is_requeued and os.getppid() != self._parent and not attempt.seen.saves:
            # Without cgroups, Slurm loses track of an orphan, which would keep the folder locked at the next start.
            process_tree.send(self._context.processes.members(), None)

    def explain(self, attempt: Attempt, stop: Stop | None) -> Stop | None:
        self._take_facts(attempt)
        if stop is None or stop.number in signals.FROM_THE_KEYBOARD:
            return stop
        self._slurm.refresh()
        # A requeue's own SIGTERM may have come after the signal that the job answered.
        number, at = (self._facts.is_stopping and self._facts.signal) or (stop.number, stop.at)
        left = self._slurm.limit_at - time.time() + (time.monotonic() - at)
        is_ahead = self._has_asked or self._had_last_call
        if not is_ahead and number in signals.ADVANCE_WARNINGS:
            limit = self._slurm.limit_at - self._allocation.started_at
            is_ahead = allocation.is_time_limit_warning(left, limit, self._slurm.warning_seconds)
        elif not is_ahead and stop.seen_by != "run" and self._facts.world_size > len(self._facts.ranks) > 0:
            is_ahead = left <= 2 * self._margin()  # Another task's `run` has asked first, by its own measurements.
        if (reason := self._reason(is_ahead)) is None:
            return stop
        # A job that cannot save on request may have heard the warning, and finished all the same.
        is_cut_short = self._has_asked or not self._allocation.is_running or self._facts.signal is not None
        return replace(stop, reason=reason, is_unfinished=stop.is_unfinished or is_cut_short)

    def decide(self, attempt: Attempt, outcome: "AttemptOutcome") -> None:
        if not outcome.exit_code or self.requeues:
            return
        reason = outcome.stop.reason if outcome.stop else None
        root = root_cause(outcome.findings)
        has_crashed = outcome.ordinary_bug or bool(root and not causes.has(root.cause, causes.Trait.STOP_REQUEST))
        has_failed = _has_failed_to_save(attempt) or (has_crashed and not self._facts.has_saved_since_signal)
        if self._slurm.is_requeued:
            self.requeues = True
        elif self._options.requeue:
            self._decide(reason, has_failed=has_failed or outcome.stop is None)
        elif reason in allocation.REQUEUED_FOR and self._leads and not self._refusal(reason, has_failed):
            self.last_word = "to have Slurm start the job again by itself next time, add --requeue"

    def leave(self) -> None:
        if not self.requeues or self._slurm.is_requeued:
            return
        if not self._leads:  # With --kill-on-bad-exit, this task's exit would end the one that is about to requeue.
            self._wait(lambda: False, _FOLLOWER_SECONDS)
            return
        if not self._is_alone():
            self._wait(self._is_alone, self._left() - LAST_CALL_SECONDS)
            self._wait(lambda: False, min(_REPORT_SECONDS, self._left() - LAST_CALL_SECONDS))
        self._slurm.refresh()
        if self._allocation.reason == "cancelled":
            self._console.say("not requeuing after all: the job was cancelled")
        elif not self._slurm.is_requeued and self._slurm.requeue():
            self._await_end()

    # What Slurm says

    @property
    def _allocation(self) -> Allocation:
        return self._slurm.allocation

    def _follow(self, attempt: Attempt) -> None:
        """Ask often only for a job that may be stopped or requeued. For any other, task 0 asks once, for the record."""
        slurm = self._slurm
        is_followed = self._facts.ready_since is not None or self._options.requeue
        is_first = not (slurm.next_query or self._job.task)
        is_signalled = len(attempt.received) != self._signals_seen  # It may now requeue itself, as submitit does.
        self._signals_seen = len(attempt.received)
        if slurm.is_asking or is_first or (is_followed and (is_signalled or time.monotonic() >= slurm.next_query)):
            slurm.refresh(wait=0)

    def _confirm(self, condition: Callable[[], bool]) -> bool:
        """Whether it holds of a running job, also after asking again: the time limit may just have been raised."""
        if self._allocation.is_running and condition():
            self._slurm.refresh(wait=min(ANSWER_SECONDS, max(self._left() / 4, 1)))
        return self._allocation.is_running and condition()

    def _reason(self, is_ahead_of_limit: bool) -> StopReason | None:
        return allocation.stop_reason(self._allocation, is_ahead_of_limit=is_ahead_of_limit)

    # Stopping in time

    def _take_facts(self, attempt: Attempt) -> StopFacts:
        self._facts = attempt.seen.stopping
        self._has_progressed |= self._facts.newest_step is not None
        return self._facts

    @property
    def _leads(self) -> bool:
        return 0 in self._facts.ranks if self._facts.ranks else not self._job.task

    def _left(self) -> float:
        """Return the seconds until the job has to be saved."""
        return self._allocation.ends_at - time.time()

    def _margin(self) -> float:
        trained = time.monotonic() - (self._facts.ready_since or time.monotonic())
        return allocation.stop_margin(self._facts, max(trained + self._left(), 1), self._options.stop_before)

    def _is_time_to_stop(self) -> bool:
        return self._allocation.is_in_grace_time or (self._options.stop_before != 0 and self._left() <= self._margin())

    def _is_last_call(self) -> bool:
        return self._left() <= LAST_CALL_SECONDS

    def _announce_limit(self) -> None:
        now, ends_at = self._allocation, self._allocation.ends_at
        is_first = self._announced is None
        if self._slurm.is_asking or ends_at == self._announced or now.reason or not now.is_running or not self._leads:
            return
        self._announced = ends_at
        if is_first and self._options.requeue and now.no_requeue:
            self._console.say(f"warning: this job will not be requeued: {now.no_requeue}")
        if not self._slurm.has_answer and math.isinf(ends_at):
            self._console.say("warning: squeue does not answer here, so the job cannot be saved ahead of a time limit")
        elif math.isinf(ends_at):
            if not is_first:
                self._console.say("the time limit has been lifted")
        else:
            then = " and requeued" if self._options.requeue and not now.no_requeue else ""
            plan = f"; the job will be saved{then} before it" if self._margin() else ""
            self._console.say(f"the time limit is {'' if is_first else 'now '}in {_time_until(ends_at)}{plan}")
            if self._options.stop_before not in (None, self._margin()):
                self._console.say_once("warning: --stop-before would leave no time to train, so a shorter time is used")

    def _ask_to_stop(self) -> None:
        self._has_asked = True
        end = _time_until(self._allocation.ends_at)
        why = f"the job is preempted, and has {end} left" if self._allocation.reason else f"the time limit is in {end}"
        self._console.say(f"{why}: saving and stopping")
        # Under `run -- srun`, the ranks are Slurm's children. Their pids count only if they prove to be this job's.
        own, address = {process.pid for process in self._context.processes.members()}, self._channel()
        others = [peer.pid for peer in self._facts.ready if peer.pid not in own and _channel_of(peer.pid) == address]
        for pid in others:
            with suppress(OSError):
                os.kill(pid, self._stop_signal)
        if not others:
            self._context.signals.append(self._stop_signal)

    def _channel(self) -> str:
        return self._context.environment.get(channel.ADDRESS_VARIABLE, "")

    # Requeuing

    def _refusal(self, reason: StopReason | None, has_failed: bool) -> str | None:
        can_save = bool(self._options.resume or self._facts.ready_since or self._has_progressed)
        return allocation.reason_not_to_requeue(
            self._allocation, reason, can_save=can_save, has_progressed=self._has_progressed, has_failed=has_failed
        )

    def _decide(self, reason: StopReason | None, *, has_failed: bool) -> None:
        refusal = self._refusal(reason, has_failed)
        self.requeues = refusal is None
        if self._leads:
            self.last_word = f"not requeuing: {refusal}" if refusal else f"requeuing job {self._job.id}"
            if self.requeues:
                self._context.record.note("requeued", job=self._job.id, reason=reason)

    def _last_call(self, attempt: Attempt) -> None:
        self._had_last_call = True
        self._decide(self._reason(is_ahead_of_limit=True), has_failed=_has_failed_to_save(attempt))
        if self._leads:
            self._console.say(f"the time is up, and the job has not stopped; {self.last_word}")
            self.last_word = None
            if self.requeues:
                self._slurm.requeue()

    def _is_alone(self) -> bool:
        """Whether no other `run` of this allocation may still be saving a job of its own."""
        spans_step = self._facts.world_size > len(self._facts.ranks)
        if self._allocation.nodes > (self._job.nodes if spans_step else 1):
            return False  # What the other nodes run cannot be seen from here, so they get all the time there is.
        ours = (None, self._channel(), os.environ.get(channel.ADDRESS_VARIABLE))
        return all(_channel_of(pid, self._job) in ours for pid in psutil.pids())

    def _await_end(self) -> None:
        """Stay until Slurm's signal comes, or the batch script would go on to its next line."""
        self._wait(lambda: False, ANSWER_SECONDS)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait for `condition` or a signal, at most so long. A job that Slurm is ending has had its signal."""
        end = time.monotonic() + (seconds if self._allocation.is_running else 0)
        while not condition() and time.monotonic() < end and not self._context.pause(0.5):
            pass


def _has_failed_to_save(attempt: Attempt) -> bool:
    return any(not save.outlived for save in attempt.seen.failed_saves)


def _channel_of(pid: int, job: ScheduledJob | None = None) -> str | None:
    """Return what tells the `run` above a process from any other. With `job`, only if the process is part of that."""
    with suppress(psutil.Error, OSError):
        environment: dict[str, str] = psutil.Process(pid).environ()
        if job is None or ((its := scheduled_job(environment)) and its.key == job.key):
            return environment.get(channel.ADDRESS_VARIABLE)
    return None


def _time_until(moment: float) -> str:
    return format_time(max(moment - time.time(), 0))
