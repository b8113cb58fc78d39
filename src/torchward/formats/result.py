"""The result of checking one checkpoint."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from torchward.findings import Finding

Format = Literal[
    "torch-zip", "torch-legacy", "torchscript", "safetensors", "pickle", "joblib", "npy", "npz", "zip", "dcp", "folder",
    "unknown",
]  # fmt: skip
Verdict = Literal["ok", "partial", "damaged", "foreign", "in-progress", "unknown"]
Verified = Literal["contents", "structure", "none"]
Holds = Literal["model+optimizer", "model", "optimizer", "data"]


@dataclass(frozen=True)
class CheckResult:
    """The verdict on one checkpoint, a file or a folder, as `torchward.check` returns it.

    Attributes:
        path: The checkpoint's path or URL.
        format: Its format, such as `torch-zip`, `safetensors` or `folder`.
        verdict: `ok`, `partial` (written by `repair --partial`), `damaged`, `foreign`, `in-progress` or `unknown`.
        verified: How deep the check went: `contents` (checksums), `structure` or `none`.
        summary: The rest of a sentence that starts with the path, such as "is cut short at byte 100".
        damaged_tensors: The names of the tensors that are damaged or lost.
        load_with: The name of the function that loads it, if that is known.
        findings: What is wrong and what to do. For an `ok` checkpoint, warnings about how to load it.
        holds: `model+optimizer`, `model`, `optimizer` or `data` (such as a bare tensor). `None` if it is not clear.
        step: The training step, from the name or else from the contents. `None` if neither has one.
        epoch: The epoch, likewise.
        size: The size in bytes.
        modified: When it was last written, in seconds since 1970.

    Example:
        >>> [result] = torchward.check("model.pt")
        >>> result.verdict, result.step
        ('ok', 2000)
    """

    path: str
    format: Format
    verdict: Verdict
    verified: Verified
    summary: str
    damaged_tensors: tuple[str, ...] = ()
    load_with: str | None = None
    findings: tuple[Finding, ...] = ()
    holds: Holds | None = None
    step: int | None = None
    epoch: int | None = None
    size: int | None = None
    modified: float | None = None

    @property
    def is_bad(self) -> bool:
        """Whether it is known to be unfit to load: `damaged` or `foreign`."""
        return self.verdict in ("damaged", "foreign")

    @property
    def holds_model(self) -> bool | None:
        """Whether it holds a model's state, or `None` if its contents do not tell."""
        return None if self.holds is None else self.holds in ("model+optimizer", "model")

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `--json` prints it."""
        return {
            **vars(self),
            "damaged_tensors": list(self.damaged_tensors),
            "findings": [finding.to_dict() for finding in self.findings],
        }


def unknown(path: str, reason: object, format: Format = "unknown") -> CheckResult:
    return CheckResult(path, format, "unknown", "none", str(reason))


def in_progress(path: str, format: Format, summary: str = "is still being written") -> CheckResult:
    return CheckResult(path, format, "in-progress", "none", summary)


def listing(names: Iterable[str], most: int = 5) -> str:
    """Join the first few names: `a, b, c and 17 more`."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
