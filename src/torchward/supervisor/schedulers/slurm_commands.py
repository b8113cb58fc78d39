"""Running Slurm's commands from inside a job, and reading their answers. Checked against Slurm 22.05 and 26.05."""

import math
import os
import re
import subprocess
import threading
from concurrent.futures import Future
from dataclasses import dataclass

from torchward.causes.situation import StopReason
from torchward.host.scheduled_job import ScheduledJob
from torchward.supervisor.process import signals
from torchward.supervisor.process.process_tree import ProcessTree
from torchward.supervisor.schedulers.allocation import Allocation

_TIMEOUT_SECONDS = 60
_FIELDS = "State Reason StartTime EndTime PreemptTime RestartCnt NumNodes BatchFlag Requeue Command WorkDir".split()  # noqa: SIM905
_SIGNAL_OPTION = re.compile(r"^#SBATCH(?:[ \t][^#\n]*?)?[ \t]--signal[= ]['\"]?[\w:]+(?:@(\d{1,5}))?", re.MULTILINE)
_USUAL_WARNING_SECONDS = 60


@dataclass(frozen=True)
class JobStatus:
    """squeue's line for a job. `script` is the path that was submitted, in `directory`."""

    allocation: Allocation
    is_requeued: bool
    script: str
    directory: str


def query(job: ScheduledJob) -> list[str]:
    """Return the command whose output `parse_status` reads."""
    fields = ",".join(f"{name}:|" for name in _FIELDS)
    return ["squeue", "--all", "--noheader", "--states=all", f"--jobs={job.id}", f"--Format={fields}"]


def parse_status(output: str, job: ScheduledJob) -> JobStatus:
    """Raises ValueError for anything but a job's line.

    A job that is being ended is only ever `COMPLETING`, so why has to be told from the other fields.
    """
    state, why, *numbers, script, directory = output.partition("\n")[0].split("|")[: len(_FIELDS)]
    start, end, preempted_at, restarts, nodes, is_batch, may_requeue = (
        int(word) if word.isdecimal() and len(word) < 20 else 0 for word in numbers
    )
    is_requeued = restarts > job.restarts
    is_running = state in ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING") and not is_requeued
    reason: StopReason | None = None
    if is_requeued:
        reason = "preempted" if preempted_at else "requeued"
    elif is_running:
        reason = "preempted" if preempted_at >= start > 0 else None
    elif state == "TIMEOUT" or why == "TimeLimit":
        reason = "time limit"
    elif state == "PREEMPTED" or (preempted_at and end <= preempted_at + 1):  # A later end is an scancel in the grace.
        reason = "preempted"
    elif state == "NODE_FAIL" or why == "NodeDown":
        reason = "node failure"
    elif state == "CANCELLED" or (state == "COMPLETING" and why == "None"):
        reason = "cancelled"
    no_requeue = None
    if not is_batch:
        no_requeue = "Slurm requeues only jobs from sbatch"
    elif not may_requeue:
        no_requeue = f"Slurm forbids it without `#SBATCH --requeue`, or now `scontrol update job={job.id} Requeue=1`"
    return JobStatus(
        Allocation(is_running, reason, start, end or math.inf, nodes, no_requeue), is_requeued, script, directory
    )


def warning_seconds(script: str) -> int | None:
    """Return how long before the time limit a batch script asks for a signal, if it does."""
    found = _SIGNAL_OPTION.findall(script)
    return int(found[-1] or _USUAL_WARNING_SECONDS) if found else None


def start(command: list[str], processes: ProcessTree) -> "Future[str]":
    """Run a command in the background, since a busy controller is slow. The result is its output, or an OSError."""
    result: Future[str] = Future()
    # The user's own defaults for these commands could hide the job, or change how times are written.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCONTROL_"))}
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment | {"SLURM_TIME_FORMAT": "%s"},
            errors="replace",
            start_new_session=True,
            preexec_fn=signals.child_setup(),
        )
    except OSError as error:
        result.set_exception(OSError(f"{command[0]}: {error.strerror}"))
        return result

    def wait() -> None:
        try:
            output, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            output, errors = "", f"{command[0]} did not answer"
        processes.forget(process.pid)
        if process.returncode:
            result.set_exception(OSError(errors.strip().rpartition("\n")[2] or f"{command[0]} failed"))
        else:
            result.set_result(output)

    processes.exclude(process.pid)
    threading.Thread(target=wait, name=command[0], daemon=True).start()
    return result
