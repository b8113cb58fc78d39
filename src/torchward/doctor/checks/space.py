"""Do the checkpoints fit in the free bytes and inodes of the disk, and in the user's and the group's quota?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward import causes
from torchward.doctor.check import (
    AT_RISK,
    MAY_FAIL,
    WILL_FAIL,
    Check,
    Grade,
    grade_of,
    skipped,
    worst,
)
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings.units import count, format_size

if TYPE_CHECKING:
    from torchward.host.disks.quota import Quota

# When the checkpoint size is unknown, less free space gets a warning.
LOW_SPACE = 1_000_000_000

_MADE_UP_SIZE = 1 << 50  # A bucket has no size, so its mount claims a petabyte or more.
_OWN_QUOTA_TOOLS = frozenset({"lustre", "gpfs", "beegfs", "panfs", "wekafs"})


def check_space(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None) -> Check:
    space = folder.space
    system = folder.file_system
    if not space.total or (system.is_bucket and space.total >= _MADE_UP_SIZE):
        return skipped("space", f"{space.mount} does not report its size")
    check = Check("space", f"{format_size(space.free)} free on {space.mount}", "df")
    return _check_free_bytes(check, "disk-full", space.mount, job, folder, checkpoint, space.free)


def check_inodes(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None) -> Check:
    free, mount = folder.space.free_inodes, folder.space.mount
    if free is None:
        return Check("inodes", f"{mount} has no fixed number")
    check = Check("inodes", f"{free:,} free on {mount}", "df -i")
    return _check_free_files(check, "inodes-exhausted", mount, job, folder, checkpoint, free)


def check_quota(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, quotas: Sequence[Quota]) -> Check:
    """Report the worst limit. A soft limit can be exceeded for a grace period, so it is at most a warning."""
    checks = []
    for quota in quotas:
        for allowance, judge, show in (
            (quota.bytes, _check_free_bytes, format_size),
            (quota.files, _check_free_files, lambda files: count(files, "file")),
        ):
            for kind, limit in (("hard", allowance.hard), ("soft", allowance.soft)):
                if limit is None:
                    continue
                name = f"the {quota.owner}'s {kind} quota on {folder.space.mount}"
                check = Check("quota", f"{show(allowance.used)} of {show(limit)} used, {name}", "quota")
                check = judge(check, "disk-quota", name, job, folder, checkpoint, max(0, limit - allowance.used))
                checks.append(check.as_warning() if kind == "soft" else check)
    if checks:
        return worst(checks)
    system, mount = folder.file_system, folder.space.mount
    if system.is_nfs:
        return skipped("quota", f"none could be read on {mount}: NFS needs `quota` here, and rpc.rquotad on the server")
    if system.is_smb or system.is_bucket or system.type in _OWN_QUOTA_TOOLS:
        return skipped("quota", f"none could be read on {mount} ({system.name})")
    return Check("quota", f"none reported on {mount}")


def _check_free_bytes(
    check: Check, cause: str, place: str, job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, free: int
) -> Check:
    """Add a finding to `check` if the checkpoints do not fit in the `free` bytes of a disk or a quota."""
    if checkpoint is None:
        if free >= LOW_SPACE:
            return check
        situation = situation_at(job, folder)
        if not free:
            return check.with_finding(cause, WILL_FAIL, f"No room is left for checkpoints in {folder.path}.", situation)
        summary = f"Only {format_size(free)} is left for checkpoints in {folder.path}."
        hint = "Give --checkpoint-size to learn whether that is enough."
        return check.with_finding(cause, MAY_FAIL, summary, situation, details=[hint])
    needed = checkpoint.bytes_to_keep(job.keep or 1)
    size = format_size(checkpoint.size)
    check = replace(check, fact=f"{check.fact}: room for {count(free // checkpoint.size, 'more checkpoint')} of {size}")
    if (grade := _grade_free_room(job, free, one=checkpoint.size, kept=needed)) is None:
        return check
    calculation = f"{job.keep or 1} to keep and 1 being written, at {size} each"
    if present := min(job.keep or 1, len(checkpoint.present)):
        calculation += f"; {present} there already"
    return check.with_finding(
        cause,
        grade,
        f"The checkpoints in {folder.path} need {format_size(needed)}, and {place} has {format_size(free)} left.",
        situation_at(job, folder, needed, free),
        details=[calculation, *checkpoint.origin],
    )


def _check_free_files(
    check: Check, cause: str, place: str, job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, free: int
) -> Check:
    checkpoint = checkpoint or CheckpointSize(size=0, largest_file=0)
    new_folder = 0 if folder.exists else 1
    needed = checkpoint.files_to_keep(job.keep or 1) + new_folder
    if (grade := _grade_free_room(job, free, one=checkpoint.files + new_folder, kept=needed)) is None:
        return check
    summary = f"The checkpoints in {folder.path} need {count(needed, 'new file')}, and {place} has room for {free:,}."
    # A quota's fixes would read the amounts as bytes.
    amounts = (needed, free) if "inodes" in causes.get(cause).runs_out_of else ()
    return check.with_finding(cause, grade, summary, situation_at(job, folder, *amounts))


def _grade_free_room(job: Job, free: int, *, one: int, kept: int) -> Grade | None:
    """Without `--keep`, room for one checkpoint is only a warning, because the job may overwrite it."""
    grade = grade_of(free, required=one if job.keep is None else kept, recommended=kept)
    return AT_RISK if grade == MAY_FAIL else grade
