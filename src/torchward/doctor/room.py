"""Is there room for the checkpoints to be kept and the one being written: in bytes, in inodes, and under quota?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.doctor.check import AT_RISK, MAY_FAIL, WILL_FAIL, Check, Grade, grade_of, skipped, worst
from torchward.doctor.folder import Folder, situation_at
from torchward.doctor.footprint import Footprint
from torchward.doctor.job import Job
from torchward.findings.units import count, format_size

if TYPE_CHECKING:
    from torchward.host.quota import Quota

# Where the size of a checkpoint is not known, less than this is worth a warning.
LOW_SPACE = 1_000_000_000


def check_space(job: Job, folder: Folder, footprint: Footprint | None) -> Check:
    space = folder.space
    if not space.total:
        return skipped("space", f"{space.mount} does not report its size")
    check = Check("space", f"{format_size(space.free)} free on {space.mount}", "df")
    return _check_room(check, "disk-full", space.mount, job, folder, footprint, space.free)


def check_inodes(job: Job, folder: Folder, footprint: Footprint | None) -> Check:
    free, mount = folder.space.free_inodes, folder.space.mount
    if free is None:
        return Check("inodes", f"{mount} has no fixed number")
    check = Check("inodes", f"{free:,} free on {mount}", "df -i")
    return _check_file_count(check, "inodes-exhausted", mount, job, folder, footprint, free)


def check_quota(job: Job, folder: Folder, footprint: Footprint | None, quotas: Sequence["Quota"]) -> Check:
    """The worst of the quotas' limits. One that may be passed for a grace period is never more than a warning."""
    checks = []
    for quota in quotas:
        for allowance, judge, show in (
            (quota.bytes, _check_room, format_size),
            (quota.files, _check_file_count, lambda files: count(files, "file")),
        ):
            for kind, limit in (("hard", allowance.hard), ("soft", allowance.soft)):
                if limit is None:
                    continue
                name = f"the {quota.owner}'s {kind} quota on {folder.space.mount}"
                check = Check("quota", f"{show(allowance.used)} of {show(limit)} used, {name}", "quota")
                check = judge(check, "disk-quota", name, job, folder, footprint, max(0, limit - allowance.used))
                checks.append(check.as_warning() if kind == "soft" else check)
    return worst(checks) if checks else Check("quota", f"none reported on {folder.space.mount}")


def _check_room(
    check: Check, cause: str, place: str, job: Job, folder: Folder, footprint: Footprint | None, free: int
) -> Check:
    if footprint is None:
        if free >= LOW_SPACE:
            return check
        situation = situation_at(job, folder)
        if not free:
            return check.finds(cause, WILL_FAIL, f"No room is left for checkpoints in {folder.path}.", situation)
        summary = f"Only {format_size(free)} is left for checkpoints in {folder.path}."
        hint = "Give --checkpoint-size to learn whether that is enough."
        return check.finds(cause, MAY_FAIL, summary, situation, details=[hint])
    needed = footprint.bytes_to_keep(job.keep or 1)
    size = format_size(footprint.size)
    check = replace(check, fact=f"{check.fact}: room for {count(free // footprint.size, 'more checkpoint')} of {size}")
    if (grade := _grade(job, free, one=footprint.size, kept=needed)) is None:
        return check
    reckoning = f"{job.keep or 1} to keep and 1 being written, at {size} each"
    if present := min(job.keep or 1, len(footprint.present)):
        reckoning += f"; {present} there already"
    return check.finds(
        cause,
        grade,
        f"The checkpoints in {folder.path} need {format_size(needed)}, and {place} has {format_size(free)} left.",
        situation_at(job, folder, needed, free),
        details=[reckoning, *footprint.origin],
    )


def _check_file_count(
    check: Check, cause: str, place: str, job: Job, folder: Folder, footprint: Footprint | None, free: int
) -> Check:
    footprint = footprint or Footprint(size=0, largest_file=0)
    new_folder = 0 if folder.exists else 1
    needed = footprint.files_to_keep(job.keep or 1) + new_folder
    if (grade := _grade(job, free, one=footprint.files + new_folder, kept=needed)) is None:
        return check
    summary = f"The checkpoints in {folder.path} need {count(needed, 'new file')}, and {place} has room for {free:,}."
    amounts = (needed, free) if cause == "inodes-exhausted" else ()  # A quota's amounts would be taken for bytes.
    return check.finds(cause, grade, summary, situation_at(job, folder, *amounts))


def _grade(job: Job, free: int, *, one: int, kept: int) -> Grade | None:
    """Without `--keep`, the job may overwrite its one checkpoint: a risk, but it works."""
    grade = grade_of(free, least=one if job.keep is None else kept, ample=kept)
    return AT_RISK if grade == MAY_FAIL else grade
