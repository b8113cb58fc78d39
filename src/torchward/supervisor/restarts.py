"""Decide whether to restart a failed job, and how long to wait first."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchward.findings import Finding

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0


@dataclass(frozen=True)
class FailedAttempt:
    """A failed attempt. `stopped` means that a person or a scheduler ended it; `saved`, that it saved a checkpoint."""

    findings: Sequence[Finding]
    stopped: bool
    saved: bool
    ordinary_bug: bool

    @property
    def cause(self) -> str | None:
        """The ranker's first error, even if it is only possible: a bare SIGKILL leaves nothing better."""
        return None if self.ordinary_bug else next((f.cause for f in self.findings if f.severity == "error"), None)


def reason_not_to_restart(failures: Sequence[FailedAttempt]) -> str | None:
    """Return why the last of `failures` should not be retried, or None if a restart can help."""
    from torchward import causes

    last = failures[-1]
    if last.stopped:
        return "the job was told to stop"
    if last.cause is None:
        return "nothing shows a failure of the machine"
    if not causes.get(last.cause).restart_helps:
        return f"a restart does not cure {last.cause}"
    if len(failures) > 1 and failures[-2].cause == last.cause and not last.saved:
        return f"{last.cause} again, with no new checkpoint"
    return None


def pause_before_restart(failures: Sequence[FailedAttempt]) -> float:
    """The pause doubles while attempts save nothing. A job that fails once an hour is not failing in a loop."""
    fruitless = next((n for n, failure in enumerate(reversed(failures)) if failure.saved), len(failures) - 1)
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(fruitless, 16), LONGEST_PAUSE_SECONDS)
