"""Following one job in Slurm's controller, and requeuing it."""

import math
import os
import time
from concurrent import futures
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from torchward.findings.debug import debug
from torchward.host.scheduled_job import ScheduledJob
from torchward.supervisor.context import RunContext
from torchward.supervisor.schedulers import slurm_commands
from torchward.supervisor.schedulers.allocation import Allocation, poll_interval

ANSWER_SECONDS = 10.0

_REQUEUE_TRIES = 3
_STALE_SECONDS = 300.0  # A shell in tmux keeps the variables of a job that ended long ago.


class SlurmClient:
    """The attributes hold the controller's last answer.

    Attributes:
        limit_at: When the time limit is. Unlike `allocation.ends_at`, it stays when the job is ended.
        next_query: When to ask again, on the monotonic clock. It is 0 before the first question.
        is_requeued: Whether anyone has requeued this start of the job.
    """

    def __init__(self, context: RunContext, job: ScheduledJob) -> None:
        self._context, self._job, self._began = context, job, time.time()
        end = os.environ.get("SLURM_JOB_END_TIME", "")  # Since Slurm 23.02. It serves in a container without squeue.
        self.limit_at = float(end) if end.isdecimal() and not self._is_stale(float(end)) else math.inf
        self.allocation = Allocation(ends_at=self.limit_at)
        self.next_query = 0.0
        self.has_answer = self.is_requeued = False
        self._query: futures.Future[str] | None = None

    @property
    def is_asking(self) -> bool:
        return self._query is not None

    def refresh(self, wait: float = ANSWER_SECONDS) -> None:
        """Take in squeue's answer if it comes within `wait` seconds. With any wait, the question is a new one."""
        if self._query is None or wait:
            self._query = slurm_commands.start(slurm_commands.query(self._job), self._context.processes)
            elapsed, left = time.time() - self._began, self.allocation.ends_at - time.time()
            self.next_query = time.monotonic() + poll_interval(elapsed, left, self._job.task, self._job.tasks)
        if futures.wait([query := self._query], wait).not_done:
            return
        self._query = None
        try:
            self._take(slurm_commands.parse_status(query.result(), self._job))
        except (OSError, ValueError) as error:
            debug("no answer from squeue: %s", error)
            if not self.has_answer:
                self.allocation = replace(self.allocation, no_requeue=f"Slurm cannot be reached from here ({error})")

    @cached_property
    def warning_seconds(self) -> int | None:
        """How long before the time limit the batch script has asked for a signal, if it has."""
        with suppress(OSError):
            job = os.environ["SLURM_JOB_ID"]  # This command does not take an array's notation.
            return slurm_commands.warning_seconds(self._run("scontrol", "write", "batch_script", job, "-"))
        return None

    def requeue(self) -> bool:
        """Return whether the job is now requeued. If not, say why."""
        # With `Incomplete`, Slurm leaves alone a job that has been cancelled or requeued since it was last asked.
        only_if_running = ["Incomplete"] if self.allocation.is_running else []
        for _ in range(_REQUEUE_TRIES):
            try:
                self._run("scontrol", "requeue", *only_if_running, self._job.id)
                self.is_requeued = True
            except OSError as error:
                failure = error
                self.refresh()  # The requeue's own SIGTERM can reach scontrol.
            if self.is_requeued:
                return True
        self._context.console.say(f"warning: the requeue failed: {failure}")
        return False

    def _take(self, status: slurm_commands.JobStatus) -> None:
        now, is_first, self.has_answer = status.allocation, not self.has_answer, True
        if not now.is_running and self._is_stale(now.ends_at):
            self.allocation = Allocation(no_requeue="that job has ended")
            return
        self.allocation = now
        self.is_requeued |= status.is_requeued
        if now.is_running and now.reason is None:
            if (is_first or now.ends_at != self.limit_at) and math.isfinite(now.ends_at):
                self._context.record.note("time-limit", at=now.ends_at)
            self.limit_at = now.ends_at
        if is_first and os.path.isfile(status.script):
            self._context.record.note("submitted", command=["sbatch", status.script], directory=status.directory)

    def _is_stale(self, ends_at: float) -> bool:
        return ends_at < self._began - _STALE_SECONDS

    def _run(self, *command: str) -> str:
        return slurm_commands.start(list(command), self._context.processes).result()
