"""The live job that a finding is about, so that its fixes can use the job's own command and skip what is done."""

import builtins
import itertools
import json
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

if sys.platform != "win32":
    import resource

VARIABLE = "_TORCHWARD_THIS_RUN"

_LONGEST_VALUE = 16_000  # Windows allows 32,767 characters, and Linux 128 KiB.


class Job(NamedTuple):
    """What is known of the job. For someone else's log, that is nothing.

    Attributes:
        command: The command that `run` started, with secrets masked. Empty outside `run`.
        arguments: The options of `run`, as they were typed.
        options: The options that are in force, typed or not, such as `--spill-dir` and `--without shm`.
        saves: The checkpoints that it has saved, the newest last. Only `run` itself knows them.
        saves_on_request: Whether a signal makes it save, as with `--resume` or `Checkpoints`.
        in_notebook: Whether this process is a notebook's kernel, which keeps its variables after an error.
        model: The name of the notebook's variable that holds its model.
        environment: Its environment variables.
        limits: The soft and hard limits that are not infinite, by names such as `NOFILE`. No hard limit is None.
    """

    command: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()
    saves_on_request: bool = False
    in_notebook: bool = False
    model: str | None = None
    environment: Mapping[str, str] = {}
    limits: Mapping[str, tuple[int, int | None]] = {}

    def to_environment(self) -> dict[str, str]:
        """Return the variable from which the job's own processes read this."""
        text = json.dumps(self[:3])
        return {VARIABLE: text if len(text) < _LONGEST_VALUE else ""}


def _this_process() -> Job:
    if hasattr(builtins, "__IPYTHON__"):
        return Job(in_notebook=True, model=_largest_model())
    with suppress(ValueError, TypeError):
        command, arguments, options = (tuple(map(str, words)) for words in json.loads(os.environ.get(VARIABLE, "")))
        return Job(command, arguments, options)
    return Job()


def _largest_model() -> str | None:
    """IPython makes the notebook's namespace `__main__`, and keeps the cells' results under names like `_3`."""
    with suppress(Exception):  # The user's modules can raise anything, and torch may not be imported.
        module = sys.modules["torch"].nn.Module
        variables = [item for item in vars(sys.modules["__main__"]).items() if not item[0].startswith("_")]
        sizes = {name: len(list(value.parameters())) for name, value in variables if issubclass(type(value), module)}
        return max(filter(sizes.get, sizes), key=sizes.__getitem__)
    return None


def _limits() -> dict[str, tuple[int, int | None]]:
    limits: dict[str, tuple[int, int | None]] = {}
    if sys.platform != "win32":
        for name in ("AS", "DATA", "FSIZE", "NOFILE", "NPROC"):
            soft, hard = resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))
            if soft != resource.RLIM_INFINITY:
                limits[name] = soft, None if hard == resource.RLIM_INFINITY else hard
    return limits


_describe: Callable[[], Job] = _this_process


def current_job() -> Job:
    """Return the job that this process belongs to or supervises."""
    job = _describe()
    return job._replace(environment=os.environ, limits=_limits()) if job.command or job.in_notebook else job


def unused_path(stem: str, extension: str = "") -> str:
    """Return the first of `stem`, `stem-2` and so on that does not exist, so that a fix overwrites nothing."""
    paths = (f"{stem}{f'-{number}' * (number > 1)}{extension}" for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def describe_job_with(describe: Callable[[], Job]) -> None:
    """Make `describe` the source of `current_job`. `run` calls this, as it knows more than the job does."""
    global _describe
    _describe = describe
