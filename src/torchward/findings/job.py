"""The live job that a finding is about, so that its fixes can use the job's own command and skip what is done."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

VARIABLE = "TORCHWARD_THIS_RUN"


class Job(NamedTuple):
    """What is known of the job. For someone else's log, that is nothing.

    Attributes:
        command: The command that `run` started, with secrets masked. Empty outside `run`.
        arguments: The options of `run`, as they were typed.
        options: The options that are in force, typed or not, such as `--spill-dir`.
        saves: The checkpoints that it has saved, the newest last. Only `run` itself knows them.
        saves_on_request: Whether a signal makes it save, as with `--resume` or `Checkpoints`.
        in_notebook: Whether this process is a notebook's kernel, which keeps its variables after an error.
    """

    command: tuple[str, ...] = ()
    arguments: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    saves: tuple[str, ...] = ()
    saves_on_request: bool = False
    in_notebook: bool = False

    def to_environment(self) -> dict[str, str]:
        """Return the variable from which the job's own processes read this."""
        text = json.dumps(self[:3])
        return {VARIABLE: text if len(text) < _LONGEST_VALUE else ""}


_LONGEST_VALUE = 16_000  # Windows allows 32,767 characters, and Linux 128 KiB.


def _from_environment() -> Job:
    with suppress(ValueError, TypeError):
        command, arguments, options = (tuple(map(str, words)) for words in json.loads(os.environ.get(VARIABLE, "")))
        return Job(command, arguments, options)
    return Job()


_describe: Callable[[], Job] = _from_environment


def current_job() -> Job:
    """Return the job that this process belongs to or supervises."""
    return _describe()


def describe_job_with(describe: Callable[[], Job] = _from_environment) -> None:
    """Make `describe` the source of `current_job`. `run` and the notebook extension call this once."""
    global _describe
    _describe = describe
