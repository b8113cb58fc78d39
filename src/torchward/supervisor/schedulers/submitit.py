"""submitit on Slurm. It ignores SIGTERM, and on a signal of its own it requeues the job and exits at once."""

import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

import psutil

from torchward.host.scheduled_job import ScheduledJob
from torchward.supervisor.context import RunContext
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.schedulers.slurm import Slurm

if TYPE_CHECKING:
    from torchward.supervisor.outcome import AttemptOutcome

_MODULE = "submitit.core._submit"
_USUAL_WARNING_SECONDS, _EARLY_WARNING_SECONDS = 90, 40  # Slurm looks every 30 seconds, and rounds toward early.
_KILL_SECONDS = 600


class AboveSubmitit(Slurm):
    """`run` has started submitit's process, whose handler runs after the save. So `run` asks with submitit's signal."""

    def __init__(self, context: RunContext, job: ScheduledJob) -> None:
        super().__init__(context, job)
        self._stop_signal = _signal()


class BelowSubmitit(Slurm):
    """A submitit job has started `run`, as `CommandFunction` does. The save has to end before submitit is warned."""

    def __init__(self, context: RunContext, job: ScheduledJob, submitit: psutil.Process) -> None:
        super().__init__(context, job)
        self._submitit = submitit

    def start(self) -> None:
        if not self._job.task:
            self._console.say(
                "warning: no signal from Slurm can reach this job, because submitit does not pass it on. The time "
                "limit needs none, but to save on a sudden preemption, start submitit's python with `torchward run`"
            )

    @property
    def _hands_over(self) -> bool:
        return self._has_asked and self._facts.has_saved_since_signal and not self._options.requeue

    def decide(self, attempt: Attempt, outcome: "AttemptOutcome") -> None:
        super().decide(attempt, outcome)
        if self._hands_over:
            self.last_word = "signalling submitit, which requeues the job if it is a Checkpointable"

    def leave(self) -> None:
        super().leave()
        if self._hands_over:
            with suppress(psutil.Error):  # Otherwise submitit would take the exit code for a failure.
                self._submitit.send_signal(_signal())

    def _left(self) -> float:
        if self._allocation.reason or self._facts.ready_since is None:
            return super()._left()
        return super()._left() - (self._slurm.warning_seconds or _USUAL_WARNING_SECONDS) - _EARLY_WARNING_SECONDS

    def _is_last_call(self) -> bool:
        return False  # submitit's warning comes first.

    def _await_end(self) -> None:
        """submitit would record the exit code as the job's result, so stay until Slurm kills both."""
        with suppress(psutil.Error):
            self._submitit.wait(_KILL_SECONDS)


def scheduler_for(context: RunContext, job: ScheduledJob) -> Slurm | None:
    """Return None unless this is a submitit job."""
    if os.environ.get("SUBMITIT_EXECUTOR") != "slurm":
        return None
    if _MODULE in context.options.command:
        return AboveSubmitit(context, job)
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            if _MODULE in process.cmdline():
                return BelowSubmitit(context, job, process)
    return None


def _signal() -> int:
    names = signal.Signals.__members__
    return int(names.get("SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")) or names["SIGUSR2"])
