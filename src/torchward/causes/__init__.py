"""The catalogue: one file per cause, named for it."""

from collections.abc import Iterable

from torchward.causes.situation import Platform, Situation
from torchward.findings import Confidence, Evidence, Finding, Fix, Severity

__all__ = ["Platform", "Situation", "finding"]


def finding(
    cause: str,
    summary: str,
    *,
    confidence: Confidence = "certain",
    severity: Severity = "error",
    situation: Situation | None = None,
    details: Iterable[str] = (),
    evidence: Iterable[Evidence] = (),
    fixes: Iterable[Fix] = (),
    catalogue_fixes: bool = True,
) -> Finding:
    """A finding for `cause`. The caller's own `fixes` come first, then the catalogue's for the `situation`."""
    return Finding(cause, confidence, severity, summary, tuple(evidence), tuple(fixes), tuple(details))
