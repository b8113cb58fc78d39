"""Slurm: saving a job ahead of its time limit, naming why it was stopped, and requeuing it.

`run` asks Slurm rather than wait for a signal, because a plain batch script gets none: Slurm signals only the shell,
and kills the rest as soon as that has died.
"""

import math
import os
import signal
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import psutil

from torchward import causes
from torchward.causes.situation import StopReason
from torchward.findings import root_cause
from torchward.findings.debug import debug
from torchward.findings.units import format_time
from torchward.host.scheduled_job import ScheduledJob, scheduled_job
from torchward.record import channel
from torchward.supervisor.context import RunContext
from torchward.supervisor.process import process_tree, signals
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.process.launch import shell_that_keeps_signals
from torchward.supervisor.schedulers import allocation, slurm_commands
from torchward.supervisor.schedulers.allocation import LAST_CALL_SECONDS, Allocation
from torchward.supervisor.schedulers.scheduler import Scheduler
from torchward.supervisor.stopping import Stop, StopFacts

if TYPE_CHECKING:
    from torchward.supervisor.outcome import AttemptOutcome

_ANSWER_SECONDS = 10.0
_REQUEUE_TRIES = 3
_FOLLOWER_SECONDS = 60.0
_REPORT_SECONDS = 3.0  # For another `run` to write its report, once its job has ended.


class Slurm(Scheduler):
    """With several tasks, each has a `run` that stops its part of the job. The one above rank 0 requeues it."""

    kills_in_the_end = True
    _stop_signal: int = signal.SIGTERM

    def __init__(self, context: RunContext, job: ScheduledJob) -> None:
        super().__init__(context)
        self._job, self._facts = job, StopFacts()
        end = os.environ.get("SLURM_JOB_END_TIME", "")  # Since Slurm 23.02. It serves in a container without squeue.
        self._allocation = Allocation(ends_at=int(end) if end.isdecimal() else math.inf)
        self._limit_at = self._allocation.ends_at  # Unlike `ends_at`, it stays when the job is ended.
        self._query: futures.Future[str] | None = None
        self._began, self._next_query = time.monotonic(), 0.0
        self._announced: float | None = None
        self._has_answer = self._is_requeued = self._has_progressed = False
        self._has_asked = self._had_last_call = False
        self._signals_seen, self._parent = 0, os.getppid()

    def start(self) -> None:
        if self._job.task:
            return
        if os.path.basename(self._options.command[0]) == "srun":
            self._console.say(
                "warning: no signal can reach this job through srun, which answers SIGTERM by killing its tasks. "
                "Start it with `srun torchward run`"
            )
        elif shell := shell_that_keeps_signals(_is_task):
            self._console.say(
                f"warning: no signal from Slurm can reach this job, because {shell} does not pass it on. "
                + ("The time limit needs none, but to save on " if self._options.resume else "To be told of ")
                + "scancel or a sudden preemption, start it with `exec torchward run`"
                + (" or `srun torchward run`" if self._job.step is None else "")
            )

    def poll(self, attempt: Attempt) -> None:
        facts = self._take_facts(attempt)
        is_followed = facts.ready_since is not None or self._options.requeue
        is_first = not (self._next_query or self._job.task)  # For the record.
        if len(attempt.received) != self._signals_seen:  # The job may answer it by requeuing itself, as submitit does.
            self._signals_seen, self._next_query = len(attempt.received), time.monotonic()
        if self._query is not None or is_first or (is_followed and time.monotonic() >= self._next_query):
            self._refresh(wait=0)
        if facts.ready and not self._has_asked and not (attempt.received and facts.is_stopping):
            self._announce_limit()
            if self._confirm(self._is_time_to_stop):
                self._ask_to_stop()
        if self._options.requeue and not self._had_last_call and self._confirm(self._is_last_call):
            self._had_last_call = True
            self._decide(self._reason(True), has_failed=_has_failed_to_save(attempt))
            if self._leads and self.last_word:
                self._console.say(f"the time is up, and the job has not stopped; {self.last_word}")
                self.last_word = None
                if self.requeues:
                    self._requeue()
        if self._had_last_call and self._is_requeued and os.getppid() != self._parent and not attempt.seen.saves:
            # Without cgroups, Slurm loses track of an orphan, which would keep the folder locked at the next start.
            process_tree.send(self._context.processes.members(), None)

    def explain(self, attempt: Attempt, stop: Stop | None) -> Stop | None:
        self._take_facts(attempt)
        if stop is None:
            return None
        self._refresh(wait=_ANSWER_SECONDS)
        # A requeue's own SIGTERM may have come after the signal that the job answered.
        number, at = (self._facts.is_stopping and self._facts.signal) or (stop.number, stop.at)
        left = self._limit_at - time.time() + (time.monotonic() - at)
        is_ahead = self._has_asked or self._had_last_call
        if not is_ahead and number in signals.ADVANCE_WARNINGS:
            limit = self._limit_at - self._allocation.started_at
            is_ahead = allocation.is_time_limit_warning(left, limit, self._warning_seconds)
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
        if self._is_requeued:
            self.requeues = True
        elif self._options.requeue:
            self._decide(reason, has_failed=has_failed or outcome.stop is None)
        elif reason in ("time limit", "preempted") and self._leads and not self._refusal(reason, has_failed):
            self.last_word = "to have Slurm start the job again by itself next time, add --requeue"

    def leave(self) -> None:
        if not self.requeues or self._is_requeued:
            return
        if not self._leads:  # With --kill-on-bad-exit, this task's exit would end the one that is about to requeue.
            self._wait(lambda: False, _FOLLOWER_SECONDS)
            return
        if not self._is_alone():
            self._wait(self._is_alone, self._left() - LAST_CALL_SECONDS)
            self._wait(lambda: False, min(_REPORT_SECONDS, self._left() - LAST_CALL_SECONDS))
        self._refresh(wait=_ANSWER_SECONDS)
        if self._allocation.reason == "cancelled":
            self._console.say("not requeuing after all: the job was cancelled")
        elif not self._is_requeued and self._requeue():
            self._await_end()

    # What Slurm says

    def _run(self, *command: str) -> str:
        return slurm_commands.start(list(command), self._context.processes).result()

    def _refresh(self, *, wait: float) -> None:
        """Take in squeue's answer if it comes within `wait` seconds. With any wait, the question is a new one."""
        if self._query is None or wait:
            self._query = slurm_commands.start(slurm_commands.query(self._job), self._context.processes)
            elapsed = time.monotonic() - self._began
            pause = allocation.poll_interval(elapsed, self._left(), self._job.task, self._job.tasks)
            self._next_query = time.monotonic() + pause
        if futures.wait([query := self._query], wait).not_done:
            return
        self._query = None
        try:
            status = slurm_commands.parse_status(query.result(), self._job)
        except (OSError, ValueError) as error:
            debug("no answer from squeue: %s", error)
            if not self._has_answer:
                self._allocation = replace(self._allocation, no_requeue=f"Slurm cannot be reached from here ({error})")
            return
        self._is_requeued |= status.is_requeued
        is_first, self._has_answer, self._allocation = not self._has_answer, True, status.allocation
        if status.allocation.is_running and status.allocation.reason is None:
            if (is_first or status.allocation.ends_at != self._limit_at) and math.isfinite(status.allocation.ends_at):
                self._context.record.note("time-limit", at=status.allocation.ends_at)
            self._limit_at = status.allocation.ends_at
        if is_first and os.path.isfile(status.script):
            self._context.record.note("submitted", command=["sbatch", status.script], directory=status.directory)

    def _confirm(self, condition: Callable[[], bool]) -> bool:
        """Whether it holds of a running job, also after asking again: the time limit may just have been raised."""
        if self._allocation.is_running and condition():
            self._refresh(wait=min(_ANSWER_SECONDS, max(self._left() / 4, 1)))
        return self._allocation.is_running and condition()

    @cached_property
    def _warning_seconds(self) -> int | None:
        with suppress(OSError):
            job = os.environ["SLURM_JOB_ID"]  # This command does not take an array's notation.
            return slurm_commands.warning_seconds(self._run("scontrol", "write", "batch_script", job, "-"))
        return None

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
        return self._allocation.reason == "preempted" or (
            self._options.stop_before != 0 and self._left() <= self._margin()
        )

    def _is_last_call(self) -> bool:
        return self._left() <= LAST_CALL_SECONDS

    def _announce_limit(self) -> None:
        now, ends_at = self._allocation, self._allocation.ends_at
        is_first = self._announced is None
        if self._query or ends_at == self._announced or now.reason or not now.is_running or not self._leads:
            return
        self._announced = ends_at
        if is_first and self._options.requeue and now.no_requeue:
            self._console.say(f"warning: this job will not be requeued: {now.no_requeue}")
        if not self._has_answer and math.isinf(ends_at):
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

    def _is_alone(self) -> bool:
        """Whether no other `run` of this allocation may still be saving a job of its own."""
        spans_step = self._facts.world_size > len(self._facts.ranks)
        if self._allocation.nodes > (self._job.nodes if spans_step else 1):
            return False  # What the other nodes run cannot be seen from here, so they get all the time there is.
        ours = (None, self._channel(), os.environ.get(channel.ADDRESS_VARIABLE))
        return all(_channel_of(pid, self._job) in ours for pid in psutil.pids())

    def _requeue(self) -> bool:
        # With `Incomplete`, Slurm leaves alone a job that has been cancelled or requeued since it was last asked.
        only_if_running = ["Incomplete"] if self._allocation.is_running else []
        for _ in range(_REQUEUE_TRIES):
            try:
                self._run("scontrol", "requeue", *only_if_running, self._job.id)
            except OSError as error:
                failure = error
                self._refresh(wait=_ANSWER_SECONDS)  # The requeue's own SIGTERM can reach scontrol.
            else:
                self._is_requeued = True
            if self._is_requeued:
                return True
        self._console.say(f"warning: the requeue failed: {failure}")
        return False

    def _await_end(self) -> None:
        """Stay until Slurm's signal comes, or the batch script would go on to its next line."""
        self._wait(lambda: False, _ANSWER_SECONDS)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> None:
        """Wait for `condition` or a signal, at most so long. A job that Slurm is ending has had its signal."""
        end = time.monotonic() + (seconds if self._allocation.is_running else 0)
        while not condition() and time.monotonic() < end and not self._context.pause(0.5):
            pass


def _has_failed_to_save(attempt: Attempt) -> bool:
    return any(not save.outlived for save in attempt.seen.failed_saves)


def _is_task(process: psutil.Process) -> bool:
    """Slurm signals the processes that slurmstepd has started itself."""
    parent = process.parent()
    return parent is not None and parent.name().startswith("slurmstepd")


def _channel_of(pid: int, job: ScheduledJob | None = None) -> str | None:
    """Return what tells the `run` above a process from any other. With `job`, only if the process is part of that."""
    with suppress(psutil.Error, OSError):
        environment: dict[str, str] = psutil.Process(pid).environ()
        if job is None or ((its := scheduled_job(environment)) and its.key == job.key):
            return environment.get(channel.ADDRESS_VARIABLE)
    return None


def _time_until(moment: float) -> str:
    return format_time(max(moment - time.time(), 0))
