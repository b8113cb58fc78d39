"""The options of `run`, and the error for a job that cannot be started."""

from collections.abc import Iterable
from dataclasses import dataclass

from torchward.findings import Finding

OWN_FAILURE = 125


@dataclass(frozen=True)
class RunOptions:
    """The parsed command line. Times are in seconds.

    Attributes:
        arguments: All that followed `torchward run`, for commands that the user can paste.
        grace: Without it, a job that was asked to stop is never killed.
        drill_steps: Set only by `torchward drill`.
    """

    command: tuple[str, ...]
    arguments: tuple[str, ...]
    resume: str | None = None
    save_every: float | None = None
    accept_changes: bool = False
    drill_steps: int | None = None
    requeue: bool = False
    stop_before: float | None = None
    checkpoint_dir: str | None = None
    restarts: int = 0
    spill_dir: str | None = None
    wait_for_space: float = 0
    hang_timeout: float | None = None
    grace: float | None = None
    notify: str | None = None
    notify_on: str = "trouble"
    record: str | None = None
    without: frozenset[str] = frozenset()


class CannotStart(Exception):
    """The job was not started. The message is one line."""

    def __init__(self, message: str, exit_code: int = OWN_FAILURE, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.findings = list(findings)
