"""The options of `run`, and the error for a job that cannot be started."""

from collections.abc import Iterable
from dataclasses import dataclass

from torchward.findings import Finding

OWN_FAILURE = 125


@dataclass(frozen=True)
class RunOptions:
    """The parsed command line. Times are in seconds. Without `grace`, a job that was asked to stop is never killed."""

    command: tuple[str, ...]
    checkpoint_dir: str | None
    restarts: int
    spill_dir: str | None
    wait_for_space: float
    hang_timeout: float | None
    grace: float | None
    notify: str | None
    record: str | None
    without: frozenset[str]


class CannotStart(Exception):
    """The job was not started. The message is one line."""

    def __init__(self, message: str, exit_code: int = OWN_FAILURE, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.findings = list(findings)
