"""A fault as a result: what is wrong, which tensors it costs, and what to do."""

import os
from collections.abc import Sequence

from torchward.findings import Finding, Fix
from torchward.findings.text import shell_path
from torchward.findings.units import count
from torchward.formats.errors import Fault, Incomplete, Truncated
from torchward.formats.result import CheckResult, Format, Verified, listing
from torchward.storage.locations import is_url

IS_MISSING = "is missing"


def damaged(
    path: str,
    format: Format,
    fault: Fault,
    *,
    verified: Verified = "structure",
    tensors: Sequence[str] = (),
    repair: Fix | None = None,
) -> CheckResult:
    details = [f"{count(len(tensors), 'tensor')} affected: {listing(tensors)}"] if tensors else []
    fixes = [
        _fetch_again(fault),
        Fix("If a job wrote it, resume from an earlier checkpoint: `torchward latest` finds it."),
    ]
    if repair is not None:
        fixes.append(repair)
    finding = certain(fault.cause, f"{path} {fault}.", details=details, fixes=fixes)
    return CheckResult(path, format, "damaged", verified, str(fault), tuple(tensors), findings=(finding,))


def missing(path: str, tensors: Sequence[str] = ()) -> CheckResult:
    return damaged(path, "unknown", Incomplete(IS_MISSING), tensors=tensors)


def _fetch_again(fault: Fault) -> Fix:
    again = "download or copy it again"
    if isinstance(fault, Truncated):
        return Fix(f"If it is a download or a copy, {again}: the transfer stopped early.")
    return Fix(f"If it is a download or a copy, {again}.")


def repair_fix(path: str, *, partial: bool) -> Fix | None:
    if is_url(path):
        return None
    stem, suffix = os.path.splitext(path)
    # Not beside the original, where a script that resumes from its newest file would take it for a whole checkpoint.
    command = f"torchward repair {shell_path(path)} -o {shell_path(f'{os.path.basename(stem)}-repaired{suffix}')}"
    if partial:
        return Fix("Keep the tensors that are whole.", f"{command} --partial")
    return Fix("Rebuild it: no tensor is lost.", command)


def certain(cause: str, summary: str, *, details: Sequence[str] = (), fixes: Sequence[Fix] = ()) -> Finding:
    """The catalogue's own fixes are left out, since they start with checking the file."""
    return Finding(cause, "certain", "error", summary, fixes=tuple(fixes), details=tuple(details))


def warning(cause: str, summary: str, *, details: Sequence[str] = (), fixes: Sequence[Fix] = ()) -> Finding:
    return Finding(cause, "certain", "warning", summary, fixes=tuple(fixes), details=tuple(details))
