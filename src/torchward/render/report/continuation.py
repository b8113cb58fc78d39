"""The one command that continues an unfinished job, from any folder and in a new shell."""

import os
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from torchward.findings import root_cause
from torchward.findings.job import unused_path
from torchward.findings.shell import MASK, command_line, quote, shell_path
from torchward.record.limits import is_shortened
from torchward.record.reading.history import Start
from torchward.record.reading.reader import RecordedRun
from torchward.render.report.job import Job
from torchward.render.report.work import Work
from torchward.storage.locations import is_url

_ACCEPT, _NOTIFY = "--accept-changes", "TORCHWARD_NOTIFY"
_START_SECONDS = 30  # The most that may lie between the start of a job's process and the entry for it.


class Continuation(NamedTuple):
    """There is one command, or one for each node that was started by hand. There is none while the job lives on."""

    text: str
    commands: list[str]


def continuation(job: Job, work: Work) -> Continuation | None:
    """Return None for a job that has finished or is running."""
    if job.has_finished or job.state == "running":
        return None
    if job.continued_in:
        return Continuation(f"It has been started again. See: torchward report {shell_path(job.continued_in)}", [])
    if pid := _surviving_process(job.last):
        return Continuation(f"The job itself is still running, as process {pid}, but is no longer recorded.", [])
    # After a refusal, the command that belongs to the snapshots is the one before.
    start = next((start for start in reversed(job.starts) if not _was_refused(start)), job.starts[-1])
    run, submitted = start[0], next((entry for node in start for entry in node.of_kind("submitted")), None)
    promise, added = _what_follows(job, work, start)
    sentences = [promise]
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
    if is_shortened(run.command):
        return Continuation("The command was too long to be recorded whole, so start it as you did before.", [])
    if run.scheduled:
        sentences.append("It ran under Slurm, so submit it as before.")
    if not run.invocation:
        sentences.append("The record does not have the options of `run`, so add any that you gave.")
    commands = [_run_line(run, added)]
    if start[1:] and not run.scheduled:
        commands = sorted(f"{_run_line(node, added)}  # on {node.node}" for node in start)
    if any(MASK in command for command in commands):
        sentences.append(f"Put the secret back in place of {MASK}.")
    if any(MASK in word for word in _notify_options(run).values()):
        sentences.append("--notify is left out, since it held a secret.")
    elif run.invocation.get("variables", {}).get(_NOTIFY) == MASK:
        sentences.append(f"Notifications need {_NOTIFY} to be set as before.")
    return Continuation(" ".join(sentences), commands)


def _what_follows(job: Job, work: Work, start: Start) -> tuple[str, list[str]]:
    """Return a sentence on what the command of `start` will do, and the options that it needs for that."""
    run, error = start[0], job.report["exception"] if job.report and not job.was_stopped else None
    is_bug = error is not None and error.get("in_program") is True  # Then the code has to change.
    has_cause = run.of_kind("not-started") or (root_cause(job.findings) and not job.was_stopped)
    subject = "Once the cause is fixed, this" if is_bug or has_cause else "This"
    if folder := run.invocation.get("resume"):
        if not is_url(folder) and run.host == socket.gethostname() and not os.path.isdir(folder):
            return f"{subject} starts over, since {folder} is gone.", []
        if not work.saved and not _was_refused(start):
            return f"{subject} starts over, since no snapshot had been taken.", []
        continues = f"continues from step {work.saved_step:,}" if work.saved_step else "continues"
        if is_bug or _was_refused(start):
            return f"{subject} {continues}, even if the code or the command has changed.", [_ACCEPT]
        return f"{'With the code as it was, this' if start is not job.starts[-1] else subject} {continues}.", []
    if work.saved and (work.saved_step or not work.step):  # A file from before the first step holds no training.
        save = job.relative(work.saved) + (", which you have to move back first" if work.rescued else "")
        return f"{subject} continues if the script loads {save}. If not, it starts over.", []
    if not work.step:
        return f"{subject} starts the job again.", []
    text = f"{subject} starts {'where this run did' if job.of_kind('loaded') else 'over'}, since nothing was saved."
    if not _can_add_resume(run):
        return text, []
    folder = os.path.basename(unused_path(os.path.join(run.directory or "", "state")))
    return f"{text} With --resume, it can continue the next time.", ["--resume", folder]


def _run_line(run: RecordedRun, added: list[str]) -> str:
    program = run.invocation.get("program", ["torchward"])
    options, variables = _settings(run)
    # The job may have run in a virtual environment that this shell has not activated.
    executable, folder = run.invocation.get("executable"), None
    if executable and not os.path.dirname(run.command[0]) and shutil.which(run.command[0]) != executable:
        folder = os.path.dirname(executable)
    if shutil.which("torchward", path=os.pathsep.join([*filter(None, [folder]), *os.get_exec_path()])) in program:
        program = ["torchward"]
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


def _settings(run: RecordedRun) -> tuple[list[str], dict[str, str]]:
    """Return the options and variables of `run`, without a masked `--notify`, so that the command runs as it stands."""
    options, variables = run.invocation.get("options", ["--"]), dict(run.invocation.get("variables", {}))
    notify = _notify_options(run)
    if variables.get(_NOTIFY) == MASK:
        del variables[_NOTIFY]
        if all(word.removeprefix("--notify-on=") in ("--notify-on", "end", "trouble") for word in notify.values()):
            # As an option it would be refused in a shell that lacks the variable.
            variables |= {f"{_NOTIFY}_ON": word.rpartition("=")[2] for word in notify.values()}
            return [word for index, word in enumerate(options) if index not in notify], variables
    is_masked = any(MASK in word for word in notify.values())
    return [word for index, word in enumerate(options) if not (is_masked and index in notify)], variables


def _notify_options(run: RecordedRun) -> dict[int, str]:
    """Return the words of `--notify` and `--notify-on`, by their places among the options."""
    options, names = run.invocation.get("options", []), ("--notify", "--notify-on")
    return {
        index: word
        for index, (before, word) in enumerate(pairwise(["", *options]))
        if before in names or word.partition("=")[0] in names
    }


def _can_add_resume(run: RecordedRun) -> bool:
    if (options := run.invocation.get("options")) is None or run.of_kind("submitted"):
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
