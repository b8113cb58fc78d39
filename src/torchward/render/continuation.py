"""The one command that continues an unfinished job, from any folder and in a new shell."""

import os
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from torchward.findings import root_cause
from torchward.findings.shell import MASK, command_line, quote, shell_path
from torchward.record.reader import RecordedRun
from torchward.render.job import Job
from torchward.render.work import Work
from torchward.storage.locations import is_url

_START_SECONDS = 30  # The most that may lie between the start of a job's process and the entry for it.


class Continuation(NamedTuple):
    """`command` has a line for each node that needs one. It is None if it would start a second copy of the job."""

    text: str
    command: str | None


def continuation(job: Job, work: Work) -> Continuation | None:
    """Return None for a job that has finished or is running."""
    if job.has_finished or job.state == "running":
        return None
    if pid := _surviving_process(job.last):
        return Continuation(f"The job itself is still running, as process {pid}, but is no longer recorded.", None)
    # After a refusal, the command that belongs to the snapshots is the one before.
    start = next((start for start in reversed(job.starts) if not _was_refused(start)), job.starts[-1])
    run, is_bug = start[0], bool(job.report and job.report["exception"]) and not job.was_stopped
    resume = run.invocation.get("resume") or ""
    is_gone = bool(resume) and not is_url(resume) and run.host == socket.gethostname() and not os.path.isdir(resume)
    submitted = next((entry for node in start for entry in node.of_kind("submitted")), None)
    added: list[str] = []
    if resume and work.saved and not is_gone:
        outcome = f"continues from step {work.saved_step:,}"
        if is_bug or (_was_refused(job.starts[-1]) and start is job.starts[-1]):
            added, outcome = ["--accept-changes"], f"{outcome}, although the code or the command has changed"
    elif resume:
        outcome = f"starts over, since {'its folder is gone' if is_gone else 'no snapshot had been taken'}"
    elif work.saved:
        outcome = f"continues if the script loads {job.relative(work.saved)}. If it does not, it starts over"
    else:
        outcome = "starts over, since nothing was saved" if work.step else "starts the job again"
        if work.step and not submitted and _can_add_resume(run):
            added, outcome = ["--resume", "state"], f"{outcome}. With --resume, it can continue the next time"
    needs_fix = not job.was_stopped and (is_bug or root_cause(job.findings))
    sentences = [f"{'Once the cause is fixed, this' if needs_fix else 'This'} {outcome}."]
    if job.stopped.get("requeued") or any(node.of_kind("requeued") for node in job.starts[-1]):
        sentences.insert(0, f"Slurm has requeued job {run.scheduled.get('id')}: go on only if it has left the queue.")
    if submitted:
        command = _shell_line(
            submitted["directory"], {"TORCHWARD_ACCEPT_CHANGES": "1"} if added else {}, submitted["command"]
        )
        sentences.append("Add any options that you gave sbatch.")
    elif run.scheduled:
        command = _run_line(run, added)
        sentences.append("It ran under Slurm, so submit it as before.")
    else:
        command = "\n".join(_run_line(node, added) + (f"  # on {node.node}" if start[1:] else "") for node in start)
    if not run.invocation:
        sentences.append("The record does not have the options of `run`, so add any that you gave.")
    if any(MASK in word for word in _without_notify_secret(run.invocation.get("options", [])) + list(run.command)):
        sentences.append(f"Put the secret back in place of {MASK}.")
    if not submitted and _without_notify_secret(options := run.invocation.get("options", [])) != options:
        sentences.append("--notify is left out, since it held a secret.")
    return Continuation(" ".join(sentences), command)


def _run_line(run: RecordedRun, added: list[str]) -> str:
    program = run.invocation.get("program", ["torchward"])
    variables = dict(run.invocation.get("variables", {}))
    # The job may have run in a virtual environment that this shell has not activated.
    executable, folder = run.invocation.get("executable"), None
    if executable and not os.path.dirname(run.command[0]) and shutil.which(run.command[0]) != executable:
        folder = os.path.dirname(executable)
    if shutil.which("torchward", path=os.pathsep.join([*filter(None, [folder]), *os.get_exec_path()])) in program:
        program = ["torchward"]
    options = _without_notify_secret(run.invocation.get("options", ["--"]))
    added = [] if added[:1] and added[0] in options else added
    return _shell_line(run.directory, variables, [*program, "run", *added, *options, *run.command], folder)


def _shell_line(
    directory: str | None, variables: dict[str, str], words: Sequence[str], on_path: str | None = None
) -> str:
    if sys.platform == "win32":
        parts = [f"$env:{name}='{value.replace(chr(39), chr(39) * 2)}'" for name, value in variables.items()]
        parts += [f"$env:PATH={quote(on_path + ';')}+$env:PATH"] if on_path else []
        return "; ".join([*([f"cd {shell_path(directory)}"] if directory else []), *parts, command_line(words)])
    parts = [f"{name}={quote(value)}" for name, value in variables.items() if name.isidentifier()]
    parts += [f'PATH={quote(on_path)}:"$PATH"'] if on_path else []
    return (f"cd {shell_path(directory)} && " if directory else "") + " ".join([*parts, command_line(words)])


def _without_notify_secret(options: list[str]) -> list[str]:
    """Leave out `--notify` and `--notify-on` if the first is masked, so that the command runs as it stands."""
    dropped: set[int] = set()
    for index, word in enumerate(options):
        if word.partition("=")[0] in ("--notify", "--notify-on"):
            dropped |= {index} if "=" in word else {index, index + 1}
    kept = [word for index, word in enumerate(options) if index not in dropped]
    return kept if any(MASK in word for index, word in enumerate(options) if index in dropped) else options


def _can_add_resume(run: RecordedRun) -> bool:
    options, is_taken = run.invocation.get("options"), os.path.lexists(os.path.join(run.directory or "", "state"))
    return options is not None and not is_taken and not any(word.startswith("--without") for word in options)


def _was_refused(start: list[RecordedRun]) -> bool:
    return any(entry["verdict"] == "refused" for run in start for entry in run.of_kind("resume"))


def _surviving_process(run: RecordedRun) -> int | None:
    """Return the job's process if only `run` was killed."""
    if run.state == "abandoned" and run.host == socket.gethostname():
        import psutil

        for entry in run.of_kind("attempt-started")[-1:]:
            with suppress(psutil.Error, LookupError, TypeError, ValueError, OverflowError):
                process = psutil.Process(entry["pid"])
                if -2 < entry["time"] - process.create_time() < _START_SECONDS and process.status() != "zombie":
                    return process.pid
    return None
