"""`Finding`, the result of every diagnosis and check."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Confidence = Literal["certain", "likely", "possible"]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Evidence:
    """One line of evidence for a finding.

    Args:
        source: Where it comes from, such as the name of a log.
        text: The line itself, shortened if it is long.
        line: Its line number in `source`, counting from 1.
        rank: The rank that printed it, if known.

    Example:
        >>> torchward.explain("job.log")[0].evidence[0]
        Evidence(source='job.log', text='OSError: [Errno 28] No space left on device', line=212, rank=1)
    """

    source: str
    text: str
    line: int | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Fix:
    """One step that may fix a failure.

    Args:
        text: What to do.
        command: A shell command, line of code or setting to paste, if there is one.

    Example:
        >>> for fix in finding.fixes:
        ...     print(fix.text, fix.command or "")
    """

    text: str
    command: str | None = None


@dataclass(frozen=True)
class Finding:
    """A diagnosed failure or risk: what happened, the evidence, and what to do.

    Args:
        cause: An id such as `disk-full`. `torchward causes` lists them.
        confidence: `certain`, `likely` (the best of several candidates) or `possible` (not ruled out).
        severity: `error` if it ended the job or makes a file unusable, and otherwise `warning`.
        summary: One sentence that says what happened.
        evidence: The lines that show it.
        fixes: What to do, best first.
        details: Further facts, such as sizes and ranks.

    Example:
        >>> finding = torchward.explain("RuntimeError: CUDA out of memory.")[0]
        >>> finding.cause, finding.confidence, finding.severity
        ('gpu-oom', 'certain', 'error')
    """

    cause: str
    confidence: Confidence
    severity: Severity
    summary: str
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[Fix, ...] = ()
    details: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the finding as `--json` prints it."""
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        """Create a finding from the result of `to_dict`. Keys from later releases are ignored."""
        return cls(
            cause=data["cause"],
            confidence=data["confidence"],
            severity=data["severity"],
            summary=data["summary"],
            evidence=tuple(Evidence(e["source"], e["text"], e["line"], e["rank"]) for e in data["evidence"]),
            fixes=tuple(Fix(f["text"], f["command"]) for f in data["fixes"]),
            details=tuple(data.get("details", ())),
        )


def as_warning(finding: Finding) -> Finding:
    return replace(finding, severity="warning")


def root_cause(findings: Iterable[Finding]) -> Finding | None:
    """Return the first error in a ranked list that is likely or certain, or None."""
    return next((f for f in findings if f.severity == "error" and f.confidence != "possible"), None)
