"""Build the results and findings that say what is wrong with a checkpoint, and what to do about it."""

import os
from collections.abc import Sequence
from contextlib import suppress

from torchward.causes import Situation
from torchward.causes.checkpoint import resume_from_older
from torchward.findings import Finding, Fix
from torchward.findings.text import shell_path
from torchward.findings.units import count
from torchward.formats.discovery.names import may_be_checkpoint
from torchward.formats.errors import FormatFault, Incomplete, Truncated
from torchward.formats.result import CheckResult, Format, Verified, listing
from torchward.host.platforms import current_platforms
from torchward.storage.locations import is_url

LOST_TENSORS_KEY = "torchward_lost_tensors"
"""The zip record, or the safetensors metadata key, in which a partial copy lists its lost tensors as JSON."""


def damaged(
    path: str,
    format: Format,
    fault: FormatFault,
    *,
    verified: Verified = "structure",
    tensors: Sequence[str] = (),
    repair: Fix | None = None,
) -> CheckResult:
    """Return the result for a checkpoint with `fault`, which affects `tensors`."""
    details = [f"{count(len(tensors), 'tensor')} affected: {listing(tensors)}"] if tensors else []
    reason = ": the transfer stopped early" if isinstance(fault, Truncated) else ""
    fixes = [Fix(f"If it is a download or a copy, download or copy it again{reason}."), *_resume_earlier(path)]
    finding = error(fault.cause, f"{path} {fault}.", details=details, fixes=[*fixes, repair] if repair else fixes)
    return CheckResult(path, format, "damaged", verified, str(fault), tuple(tensors), findings=(finding,))


def missing_file(folder: str, name: str, tensors: Sequence[str] = ()) -> CheckResult:
    return damaged(folder, "folder", Incomplete(f"lacks {name}"), tensors=tensors)


def partial_copy(path: str, format: Format, verified: Verified, loader: str, lost: Sequence[str]) -> CheckResult:
    """Return the result for an intact file that `repair --partial` wrote without the tensors `lost`."""
    summary = f"is a partial copy from `torchward repair`: it lost {count(len(lost), 'tensor')}"
    fixes = [Fix("To use the tensors that are left, call load_state_dict(strict=False)."), *_resume_earlier(path)]
    finding = warning(Incomplete.cause, f"{path} {summary}.", details=[f"lost: {listing(lost)}"], fixes=fixes)
    return CheckResult(path, format, "partial", verified, summary, tuple(lost), loader, (finding,))


def _resume_earlier(path: str) -> list[Fix]:
    """Return the advice to go back to an earlier checkpoint, unless the folder holds no other."""
    if is_url(path) or not os.path.isfile(path):
        return list(resume_from_older(Situation()))
    situation = Situation(current_platforms(), path)
    if situation.path_of("checkpoints") == situation.path_of("folder"):  # It is not one file of a checkpoint folder.
        folder, name = os.path.split(path)
        with suppress(OSError), os.scandir(folder or os.curdir) as entries:
            if not any(entry.name != name and (entry.is_dir() or may_be_checkpoint(entry.name)) for entry in entries):
                return []
    return list(resume_from_older(situation))


def repair_fix(path: str, *, partial: bool) -> Fix | None:
    """Return the `repair` command for a local file."""
    if is_url(path):
        return None
    stem, suffix = os.path.splitext(path)
    # The copy goes to the working folder. Beside the original, a script's own glob could resume from it.
    command = f"torchward repair {shell_path(path)} -o {shell_path(f'{os.path.basename(stem)}-repaired{suffix}')}"
    if partial:
        return Fix("Keep the tensors that are whole.", f"{command} --partial")
    return Fix("Rebuild it: no tensor is lost.", command)


def error(cause: str, summary: str, *, details: Sequence[str] = (), fixes: Sequence[Fix] = ()) -> Finding:
    """Return a finding without the cause's usual fixes, which start with checking the file."""
    return Finding(cause, "certain", "error", summary, fixes=tuple(fixes), details=tuple(details))


def warning(cause: str, summary: str, *, details: Sequence[str] = (), fixes: Sequence[Fix] = ()) -> Finding:
    return Finding(cause, "certain", "warning", summary, fixes=tuple(fixes), details=tuple(details))
