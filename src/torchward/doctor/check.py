"""One check's outcome: the fact that was measured, and the finding if the job will not get past it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from torchward import causes
from torchward.causes import Situation
from torchward.findings import Confidence, Evidence, Finding, Fix, Severity
from torchward.host.limits import Limit

Grade = tuple[Severity, Confidence]

FAILED: Grade = ("error", "certain")
"""It was tried, and it failed."""
WILL_FAIL: Grade = ("error", "likely")
"""The job, as the user described it, needs more than there is."""
AT_RISK: Grade = ("warning", "likely")
"""The danger is real, but it takes some further event, or it costs work without ending the job."""
MAY_FAIL: Grade = ("warning", "possible")
"""It depends on something that is not known of the job."""


@dataclass(frozen=True)
class Check:
    """`source` is the command or file in which the user can see `fact`. A `skipped` check's fact is the reason."""

    name: str
    fact: str
    source: str = "doctor"
    finding: Finding | None = None
    skipped: bool = False

    @property
    def status(self) -> Literal["ok", "skipped", "warning", "error"]:
        if self.finding is not None:
            return self.finding.severity
        return "skipped" if self.skipped else "ok"

    def finds(
        self,
        cause: str,
        grade: Grade,
        summary: str,
        situation: Situation,
        *,
        details: Iterable[str] = (),
        fixes: Iterable[Fix] = (),
        catalogue_fixes: bool = True,
    ) -> "Check":
        """This check, with a finding whose evidence is its fact."""
        finding = causes.finding(
            cause,
            summary,
            severity=grade[0],
            confidence=grade[1],
            situation=situation,
            details=details,
            evidence=[Evidence(self.source, self.fact)],
            fixes=fixes,
            catalogue_fixes=catalogue_fixes,
        )
        return replace(self, finding=finding)

    def as_warning(self) -> "Check":
        return self if self.finding is None else replace(self, finding=replace(self.finding, severity="warning"))


def skipped(name: str, reason: str) -> Check:
    return Check(name, reason, skipped=True)


def worst(checks: Iterable[Check]) -> Check:
    """The first error, else the first warning, else the first."""
    return max(checks, key=lambda check: (check.status == "error", check.status == "warning"))


def hard_limit_note(rlimit: Limit, needed: int) -> list[str]:
    """Why pasting a `ulimit` command may be refused. A plain `ulimit -n 64` lowers the hard limit too."""
    if rlimit.hard is None or rlimit.hard >= needed:
        return []
    return [
        "The hard limit is too low as well, and only root can raise it: change it where it was set, and start anew."
    ]


def grade_of(available: int, *, least: int, ample: int) -> Grade | None:
    """An error below what the job is sure to need, a warning below what it may need, else nothing."""
    if available < least:
        return WILL_FAIL
    return MAY_FAIL if available < ample else None
