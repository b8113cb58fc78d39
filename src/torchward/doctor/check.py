"""The result of one check, and the grading that the checks share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from torchward import causes
from torchward.causes import Situation
from torchward.findings import Confidence, Evidence, Finding, Fix, Severity
from torchward.host.limits import Limit

Grade = tuple[Severity, Confidence]

FAILED: Grade = ("error", "certain")
"""The operation was tried and failed."""
WILL_FAIL: Grade = ("error", "likely")
"""The job, as the user described it, needs more than there is."""
AT_RISK: Grade = ("warning", "likely")
"""The job is harmed only after a further event, or it loses work without failing."""
MAY_FAIL: Grade = ("warning", "possible")
"""The outcome depends on something that the user did not say about the job."""


@dataclass(frozen=True)
class Check:
    """What one check measured, with a finding if that is a problem.

    `fact` is the measurement as a phrase, or the reason for skipping the check. `source` is the command or file that
    shows the user the same measurement.
    """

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

    def with_finding(
        self,
        cause: str,
        grade: Grade,
        summary: str,
        situation: Situation,
        *,
        details: Iterable[str] = (),
        fixes: Iterable[Fix] = (),
    ) -> "Check":
        """Return a copy with a finding. The fact becomes its evidence, and the cause's usual fixes follow `fixes`."""
        finding = causes.finding(cause, summary, situation=situation, fixes=fixes)
        return self.with_own_fixes(cause, grade, summary, finding.fixes, details=details)

    def with_own_fixes(
        self, cause: str, grade: Grade, summary: str, fixes: Iterable[Fix], *, details: Iterable[str] = ()
    ) -> "Check":
        """Return a copy with a finding that has only the given `fixes`."""
        (severity, confidence), evidence = grade, (Evidence(self.source, self.fact),)
        fixes = (fix for fix in fixes if not (fix.command or "").endswith("torchward doctor"))  # The user just ran it.
        finding = Finding(cause, confidence, severity, summary, evidence, tuple(fixes), tuple(details))
        return replace(self, finding=finding)

    def as_warning(self) -> "Check":
        return self if self.finding is None else replace(self, finding=replace(self.finding, severity="warning"))


def skipped(name: str, reason: str) -> Check:
    return Check(name, reason, skipped=True)


def worst(checks: Iterable[Check]) -> Check:
    """Return the first error, else the first warning, else the first check."""
    return max(checks, key=lambda check: (check.status == "error", check.status == "warning"))


def hard_limit_note(rlimit: Limit, needed: int) -> list[str]:
    """Warn if the suggested `ulimit` command will be refused. A plain `ulimit -n 64` also lowers the hard limit."""
    if rlimit.hard is None or rlimit.hard >= needed:
        return []
    return [
        "The hard limit is too low as well, and only root can raise it: change it where it was set, and start anew."
    ]


def grade_of(available: int, *, required: int, recommended: int) -> Grade | None:
    """Grade `available` as an error below `required`, and as a warning below `recommended`."""
    if available < required:
        return WILL_FAIL
    return MAY_FAIL if available < recommended else None
