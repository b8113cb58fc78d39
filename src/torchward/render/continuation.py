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
from torchward.record.history import Start
from torchward.record.reader import RecordedRun
from torchward.render.job import Job
from torchward.render.work import Work
from torchward.storage.locations import is_url

_ACCEPT = "--accept-changes"
_START_SECONDS = 30  # The most that may lie between the start of a job's process and the entry for it.


class Continuation(NamedTuple):
    """There is one command, or one for each node that was started by hand. There is none while the job lives on."""

    text: str
    commands: list[str]


def continuation(job: Job, work: Work) -> Continuation | None:
    """Return None for a job that has finished or is running."""
    if job.has_finished or job.state == "running":
        return None
    if pid := _surviving_process(job.last):
        return Continuation(f"The job itself is still running, as process {pid}, but is no longer recorded.", [])
    # After a refusal, the command that belongs to the snapshots is the one before.
    start = next((start for start in reversed(job.starts) if not _was_refused(start)), job.starts[-1])
    run, submitted = start[0], next((entry for node in start for entry in node.of_kind("submitted")), None)
    promise, added = _what_follows(job, work, start)
    sentences, options = [promise], run.invocation.get("options", [])
    if job.stopped.get("requeued") or any(node.of_kind("requeued") for node in job.starts[-1]):
        sentences.insert(
            0, f"Slurm has requeued job {run.scheduled.get('id')}, so you need this only if it has left the queue."
        )
    if submitted:
        variables = {"TORCHWARD_ACCEPT_CHANGES": "1"} if added == [_ACCEPT] else {}
        words, task = submitted["command"], run.scheduled.get("id", "").partition("_")[2]
        words = [*words[:1], f"--array={task}", *words[1:]] if task else words  # Not the array's other tasks.
        command = _shell_line(submitted["directory"], variables, words)
        return Continuation(" ".join([*sentences, "Add any options that you gave sbatch."]), [command])
    if run.scheduled:
        sentences.append("It ran under Slurm, so submit it as before.")
    if not run.invocation:
        sentences.append("The record does not have the options of `run`, so add any that you gave.")
    if any(MASK in word for word in (*_without_notify_secret(options), *run.command)):
        sentences.append(f"Put the secret back in place of {MASK}.")
    if _without_notify_secret(options) != options:
        sentences.append("--notify is left out, since it held a secret.")
    if run.scheduled or not start[1:]:
        return Continuation(" ".join(sentences), [_run_line(run, added)])
    return Continuation(" ".join(sentences), sorted(f"{_run_line(node, added)}  # on {node.node}" for node in start))


def _what_follows(job: Job, work: Work, start: Start) -> tuple[str, list[str]]:
    """Return a sentence on what the command of `start` will do, and the options that it needs for that."""
    run, error = start[0], job.report["exception"] if job.report and not job.was_stopped else None
    is_bug = error is not None and error.get("in_program") is True  # Then the code has to change.
    subject = (
        "Once the cause is fixed, this" if is_bug or (root_cause(job.findings) and not job.was_stopped) else "This"
    )
    if folder := run.invocation.get("resume"):
        if not is_url(folder) and run.host == socket.gethostname() and not os.path.isdir(folder):
            return f"{subject} starts over, since {folder} is gone.", []
        if not work.saved and not _was_refused(start):
            return f"{subject} starts over, since no snapshot had been taken.", []
        continues = f"continues from step {work.saved_step:,}" if work.saved_step else "continues"
        if is_bug or _was_refused(start):
            return f"{subject} {continues}, even if the code or the command has changed.", [_ACCEPT]
        return f"{'With the code as it was, this' if start is not job.starts[-1] else subject} {continues}.", []
    if work.saved:
        save = job.relative(work.saved) + (", which you have to move back first" if work.rescued else "")
        return f"{subject} continues if the script loads {save}. If not, it starts over.", []
    if work.step and _can_add_resume(run):
        text = f"{subject} starts over, since nothing was saved. With --resume, it can continue the next time."
        return text, ["--resume", "state"]
    return f"{subject} {'starts over, since nothing was saved' if work.step else 'starts the job again'}.", []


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
    if options is None or is_taken or run.of_kind("submitted"):
        return False
    return not any(word.startswith("--without") for word in options)


def _was_refused(start: Start) -> bool:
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
