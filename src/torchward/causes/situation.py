"""What is known about one failure, and the means to write a fix from only that."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from string import Formatter
from typing import Literal

from torchward.findings import Fix
from torchward.findings.job import Job, current_job, unused_path
from torchward.findings.notes import is_saved_and_exiting
from torchward.findings.patterns import lazy_compile
from torchward.findings.shell import command_line, quote, shell_path

Platform = Literal[
    "docker",
    "compose",
    "kubernetes",
    "slurm",
    "lsf",
    "sagemaker",
    "vertex",
    "colab",
    "kaggle",
    "notebook",
    "windows",
    "macos",
    "vllm",
    "deepspeed",
    "ray",
]
"""Where a job runs, and the libraries that manage its memory for it."""

LIBRARIES: frozenset[Platform] = frozenset({"vllm", "deepspeed", "ray"})

# Each of these starts the job's container itself, so the settings of those that follow it are not the user's to change.
_HOSTS: tuple[set[Platform], ...] = (
    {"sagemaker", "vertex", "colab", "kaggle"},
    {"slurm", "lsf"},
    {"kubernetes"},
    {"docker", "compose"},
)
_STARTS_PYTHON_HERE = lazy_compile(r"(?:.*[/\\])?(?:python[\d.]*|torchrun|accelerate|deepspeed|.*\.py)(?:\.exe)?")

StopReason = Literal["time limit", "cancelled", "preempted", "requeued", "node failure", "terminal closed"]
STOP_REASONS: dict[StopReason, str] = {
    "time limit": "The job was stopped for its time limit.",
    "cancelled": "The job was cancelled.",
    "preempted": "The job was preempted, to make room for another.",
    "requeued": "The job was requeued.",
    "node failure": "The job was stopped because one of its nodes failed.",
    "terminal closed": "The job was stopped because the terminal was closed.",
}

_IN_A_CHECKPOINT = lazy_compile(
    r"(?:.*[/\\])?(?:checkpoint|global_step|step|iter)[-_]?\d+(?=[/\\])|.+(?=[/\\](?:\w+\.distcp|\.metadata)$)"
)


@dataclass(frozen=True)
class Situation:
    """The facts that a cause uses to write its fixes. Every one is optional.

    A fix says when it applies with a plain `if`, and what it needs by naming facts in `shell`. It never holds a
    placeholder: its text must make sense alone, because its command is left out when a fact is not known.
    """

    platforms: frozenset[Platform] = frozenset()
    path: str | None = None  # The file that failed. The path of a folder ends with a slash.
    mount: str | None = None
    needed: int | None = None  # How much of the resource is needed, in its own unit: bytes, inodes or descriptors.
    available: int | None = None  # How much of it there is.
    message: str = ""  # The text of the error.
    context: str = ""  # The log's other messages of the same cause.
    trace: str = ""  # Its traceback, as a line of `path:function source` for each frame.
    hard_limit_too_low: bool = False  # Whether raising the soft limit to the hard limit would not be enough.
    offer_upgrade: bool = True  # False if the caller gives its own command for upgrading the package.
    elsewhere: str | None = None  # A folder on another disk, which can be written and has room.
    capacity: int | None = None  # The size of the disk.
    kept: int | None = None  # How many checkpoints with names like the path's are on the disk.
    stop_reason: StopReason | None = None  # Why the job was told to stop, if `run` knows.
    job: Job = field(default_factory=current_job)

    def __post_init__(self) -> None:
        platforms = set(self.platforms)
        for inner in [hosts for hosts in _HOSTS if hosts & platforms][1:]:
            platforms -= inner
        object.__setattr__(self, "platforms", frozenset(platforms | ({"notebook"} if self.job.in_notebook else set())))

    def on(self, *platforms: Platform) -> bool:
        """Return whether the job runs on any of `platforms`."""
        return not self.platforms.isdisjoint(platforms)

    def says(self, *words: str) -> bool:
        """Return whether the error's text has any of `words`."""
        return any(word in self.message for word in words)

    def raised_in(self, *words: str) -> bool:
        """Return whether a path, a function or a source line of the traceback has any of `words`."""
        return any(word in self.trace for word in words)

    @property
    def is_here(self) -> bool:
        """Whether the failure is on this machine, so that a platform that was not detected is not there."""
        started_here = self.under_run and _STARTS_PYTHON_HERE.fullmatch(self.job.command[0])
        return bool(started_here) or self.job.in_notebook or self.available is not None

    def protects(self, protection: str) -> bool:
        """Return whether the job has one of the guard's protections, such as `shm`."""
        return self.under_run and not self.uses(f"--without {protection}")

    def find(self, pattern: str) -> str | None:
        """Return the first group of a regular expression, from the error's text or else from its context."""
        found = re.search(pattern, self.message) or re.search(pattern, self.context)
        return found[found.lastindex or 0] if found else None

    @property
    def under_run(self) -> bool:
        """Whether the job is one that `torchward run` is running now."""
        return bool(self.job.command)

    @property
    def state_folder(self) -> str:
        """A folder to suggest for `--resume`. Another job may have `state` already."""
        return unused_path("state") if self.under_run else "state"

    def uses(self, *options: str) -> bool:
        """Return whether `run` has any of these options, such as `--spill-dir`."""
        return any(option in self.job.options for option in options)

    def shell(self, template: str, **values: object) -> str | None:
        """Return a shell command, or None if it needs a fact that is not known. In a notebook it starts with `!`.

        Args:
            template: A literal such as `df -h {disk}`. It may name `values`, and the paths `file`, `folder`,
                `checkpoints`, `disk` and `elsewhere`.
            values: Further words. Like the paths, they are quoted here, and None means not known.
        """
        names = [name for _, name, _, _ in Formatter().parse(template) if name]
        facts = {name: values[name] if name in values else self.path_of(name) for name in names}
        if None in facts.values():
            return None
        return self._to_paste(template.format_map({name: self.quoted(str(fact)) for name, fact in facts.items()}))

    @property
    def path_in_python(self) -> str:
        """The file, for a line of Python: a string, or else the name `path`."""
        return repr(self.path) if self.path and not self.path.endswith("/") else "path"

    def export(self, **variables: str) -> str:
        """Return the line that sets environment variables: for the shell, for PowerShell, or in a notebook."""
        if self.on("notebook"):
            return f"import os; os.environ.update({', '.join(f'{k}={v!r}' for k, v in variables.items())})"
        if self.on("windows"):
            return "; ".join(f"$env:{name}={_as_string(value)}" for name, value in variables.items())
        return "export " + " ".join(f"{name}={quote(value, windows=False)}" for name, value in variables.items())

    def set_variables(self, text: str, **variables: str) -> Iterator[Fix]:
        """Yield the fix of setting environment variables, unless the job has them all already."""
        if any(self.job.environment.get(name) != value for name, value in variables.items()):
            yield Fix(text, self.export(**variables))

    def raise_limit(self, text: str, flag: str, name: str) -> Iterator[Fix]:
        """Yield the fix of raising a soft limit to the hard one, unless it is there. Pass, say, `n` and `NOFILE`."""
        soft, hard = self.job.limits.get(name, (0, None))
        if soft == hard or self.on("windows"):
            return
        limit = f"resource.RLIMIT_{name}"
        in_python = f"import resource; resource.setrlimit({limit}, [resource.getrlimit({limit})[1]] * 2)"
        yield Fix(text, in_python if self.on("notebook") else f'ulimit -{flag} "$(ulimit -H{flag})"')

    def rerun(self, *options: str, command: Sequence[str] = ()) -> str | None:
        """Return this run's own command line with more options or another `command`. None if it is not known."""
        words = ("torchward", "run", *self.job.arguments, *options, "--", *(command or self.job.command))
        return self._to_paste(command_line(words, windows=self.on("windows"))) if self.under_run else None

    def add_option(self, why: str, option: str, *values: str) -> Iterator[Fix]:
        """Yield the fix of giving `run` an option, unless it has it or the job is a notebook.

        `why` starts the sentence, as in "To see where the workers are stuck".
        """
        if self.uses(option) or (self.on("notebook") and not self.under_run):
            return
        words = command_line((option, *values), windows=self.on("windows"))
        how = (
            f"add {option}:" if self.under_run else f"start the job with `torchward run {words} --` before its command."
        )
        yield Fix(f"{why}, {how}", self.rerun(option, *values))

    def quoted(self, path: str) -> str:
        """Quote `path` for this platform's shell, which is PowerShell on Windows."""
        return shell_path(path, windows=self.on("windows"))

    def _to_paste(self, command: str) -> str:
        return f"!{command}" if self.on("notebook") else command

    def path_of(self, name: str) -> str | None:
        """Return one of the paths that `shell` knows, unquoted, or None if it is not known."""
        path = self.path
        if name == "checkpoints" and (inside := _IN_A_CHECKPOINT.match(path or "")):
            path = inside[0]
        cut = max(path.rfind("/"), path.rfind("\\") if self.on("windows") else -1) if path else -1
        folder = path and (path[: max(cut, 1)] if cut >= 0 else ".")
        paths = {"file": path, "folder": folder, "checkpoints": folder, "disk": self.mount or folder}
        return {**paths, "elsewhere": self.elsewhere}[name] or None


def _as_string(text: str) -> str:
    """PowerShell would run an unquoted value."""
    word = quote(text, windows=True)
    return f'"{word}"' if word == text else word


def resume_by_hand(situation: Situation) -> Iterator[Fix]:
    """Yield how to find the checkpoint to resume from. `run` instead names it, if there is one."""
    if not situation.under_run and not situation.job.in_notebook:
        yield Fix(
            "If the job saved checkpoints, resume from the newest that is intact, which `torchward latest` finds.",
            situation.shell("torchward latest {checkpoints}"),
        )


def use_resume(situation: Situation) -> Iterator[Fix]:
    """Yield the advice to use `--resume`, unless the job already saves when it is told to stop."""
    if not situation.job.saves_on_request and not is_saved_and_exiting(situation.message):
        why = "To lose no steps next time, and to continue with the same command"
        yield from situation.add_option(why, "--resume", situation.state_folder)
