"""The one shape that every diagnosis ends in."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Confidence = Literal["certain", "likely", "possible"]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Evidence:
    """One line of proof. `line` counts from 1 in `source` as it was given."""

    source: str
    text: str
    line: int | None = None
    rank: int | None = None


@dataclass(frozen=True)
class Fix:
    """One thing to do. `command` is ready to paste."""

    text: str
    command: str | None = None


@dataclass(frozen=True)
class Finding:
    """What happened (`summary`, then `details`), the proof, and what to do, best first."""

    cause: str
    confidence: Confidence
    severity: Severity
    summary: str
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[Fix, ...] = ()
    details: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The finding as `--json` prints it."""
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Finding":
        """The inverse of `to_dict`. Keys from a later release are passed over."""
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
    """The answer that a ranked list gives: its first error that is better than a guess."""
    return next((f for f in findings if f.severity == "error" and f.confidence != "possible"), None)
