"""Whether to start a failed job again, and how soon."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchward.findings import Finding, root_cause

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 60.0


@dataclass(frozen=True)
class Failure:
    """A failed attempt. `stopped` means that a person or a scheduler ended it, and `saved` that it got further."""

    findings: Sequence[Finding]
    stopped: bool
    saved: bool
    ordinary_bug: bool

    @property
    def cause(self) -> str | None:
        """A guess is enough here, where no bug explains the failure: a bare SIGKILL leaves nothing better."""
        guess = None if self.ordinary_bug else next((f for f in self.findings if f.severity == "error"), None)
        best = root_cause(self.findings) or guess
        return best.cause if best else None


def reason_not_to_restart(failures: Sequence[Failure]) -> str | None:
    """Why the last of `failures` should be the end; None if a restart can help."""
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


def pause_before_restart(failures: Sequence[Failure]) -> float:
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(len(failures) - 1, 16), LONGEST_PAUSE_SECONDS)
