"""What checking one checkpoint ends in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torchward.findings import Finding

Format = Literal["torch-zip", "torch-legacy", "torchscript", "safetensors", "dcp", "folder", "unknown"]
Verdict = Literal["ok", "damaged", "foreign", "in-progress", "unknown"]
Verified = Literal["contents", "structure", "none"]


@dataclass(frozen=True)
class CheckResult:
    """The verdict on one checkpoint, a file or a folder.

    `summary` completes a sentence that starts with the path. The findings of an `ok` checkpoint are warnings that tell
    how to load it.
    """

    path: str
    format: Format
    verdict: Verdict
    verified: Verified
    summary: str
    damaged_tensors: tuple[str, ...] = ()
    load_with: str | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def is_bad(self) -> bool:
        """Whether it is known to be unfit to load: `damaged` or `foreign`."""
        return self.verdict in ("damaged", "foreign")

    def to_dict(self) -> dict[str, Any]:
        """The result as `--json` prints it."""
        return {
            **vars(self),
            "damaged_tensors": list(self.damaged_tensors),
            "findings": [finding.to_dict() for finding in self.findings],
        }


def unknown(path: str, reason: object, format: Format = "unknown") -> CheckResult:
    return CheckResult(path, format, "unknown", "none", str(reason))


def in_progress(path: str, format: Format) -> CheckResult:
    return CheckResult(path, format, "in-progress", "none", "is still being written")


def listing(names: Iterable[str], most: int = 5) -> str:
    """`a, b, c and 17 more`."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
