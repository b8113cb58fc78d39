"""Will the checkpoints fit where they are to go?"""

import errno
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.causes import Situation
from torchward.doctor.check import (
    AT_RISK,
    FAILED,
    MAY_FAIL,
    WILL_FAIL,
    Check,
    Grade,
    grade_of,
    hard_limit_note,
    skipped,
    worst,
)
from torchward.doctor.folder import Folder
from torchward.doctor.footprint import Footprint
from torchward.doctor.job import Job
from torchward.findings import Fix
from torchward.findings.units import count, format_size
from torchward.host.limits import Limit

if TYPE_CHECKING:
    from torchward.host.quota import Quota

# Where the size of a checkpoint is not known, less than these is worth a warning.
LOW_SPACE = 1_000_000_000
LOW_FILE_SIZE = 20_000_000_000

_REFUSALS = {
    errno.EROFS: "read-only-filesystem",
    errno.EACCES: "permission-denied",
    errno.EPERM: "permission-denied",
    errno.ENOSPC: "disk-full",
    errno.EDQUOT: "disk-quota",
    errno.EFBIG: "file-too-large",
    errno.ENOENT: "missing-directory",
    errno.EMFILE: "fd-exhausted",
}


def situation_at(job: Job, folder: Folder, needed: int | None = None, available: int | None = None) -> Situation:
    """The catalogue takes `path` for a file's, so a folder's ends in a separator."""
    path = os.path.join(folder.path, "")
    return Situation(job.platforms, path=path, mount=folder.space.mount, needed=needed, available=available)


def cause_of_refusal(folder: Folder, refusal: int) -> str:
    if refusal == errno.ENOSPC and folder.space.free_inodes == 0:
        return "inodes-exhausted"
    return _REFUSALS.get(refusal, "storage-io-error")


def check_folder(
    job: Job, folder: Folder, footprint: Footprint | None, file_size: Limit, quotas: Sequence["Quota"] = ()
) -> list[Check]:
    """A folder that takes no file at all gets one finding, with the numbers of the check that explains it."""
    write = check_write(job, folder)
    others = [
        check_space(job, folder, footprint),
        check_inodes(job, folder, footprint),
        check_quota(job, folder, footprint, quotas),
        check_file_size(job, folder, footprint, file_size),
    ]
    if (refused := write.finding) is None:
        return [write, *others]
    if twin := next((c.finding for c in others if c.finding and c.finding.cause == refused.cause), None):
        refused = replace(refused, details=(twin.summary, *twin.details), fixes=twin.fixes)
    return [replace(write, finding=refused)]


def check_write(job: Job, folder: Folder) -> Check:
    where = f"{folder.type} on {folder.space.mount}" if folder.type else f"on {folder.space.mount}"
    if folder.obstacle is not None:
        return Check("write", f"{folder.obstacle} is a file, or a link that leads nowhere", "ls").finds(
            "missing-directory",
            FAILED,
            f"{folder.path} is not a folder, and cannot be made one.",
            situation_at(job, folder),
            fixes=[Fix(f"Move {folder.obstacle} away, or mount the disk that it points to.")],
            catalogue_fixes=False,
        )
    if folder.refusal is not None:
        reason = os.strerror(folder.refusal)
        return Check("write", f"{reason} in {folder.path} ({where})", "write").finds(
            cause_of_refusal(folder, folder.refusal),
            FAILED,
            f"Nothing can be saved in {folder.path}: {reason}."
            if folder.exists
            else f"{folder.path} cannot be made: {reason}.",
            situation_at(job, folder),
        )
    if folder.exists:
        return Check("write", f"{folder.path} is writable ({where})")
    return Check("write", f"{folder.path} can be made ({where}); torch.save will not make it")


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


def check_file_size(job: Job, folder: Folder, footprint: Footprint | None, rlimit: Limit) -> Check:
    by_rlimit = rlimit.soft is not None and (folder.largest_file is None or rlimit.soft <= folder.largest_file)
    limit = rlimit.soft if by_rlimit else folder.largest_file
    if limit is None:
        return Check("file-size", "no limit found")
    holder = "this shell" if by_rlimit else f"{folder.type or 'the file system'} on {folder.space.mount}"
    check = Check("file-size", f"{holder} allows files of {format_size(limit)}", "ulimit -f" if by_rlimit else "mount")
    needed = footprint.largest_file if footprint else LOW_FILE_SIZE
    if limit >= needed:
        return check
    grade, summary = MAY_FAIL, f"A checkpoint larger than {format_size(limit)} cannot be saved in {folder.path}."
    if footprint:
        grade, summary = WILL_FAIL, f"A file of {format_size(needed)} cannot be saved in {folder.path}."
    another_disk = Fix("Save on a file system that takes larger files, such as ext4, XFS, APFS, NTFS or exFAT.")
    return check.finds(
        "file-too-large",
        grade,
        summary,
        situation_at(job, folder, needed, limit),
        details=[*_origin(footprint), *hard_limit_note(rlimit, needed)],
        fixes=[] if by_rlimit else [another_disk],
        catalogue_fixes=by_rlimit,
    )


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
        return check.finds(
            cause, MAY_FAIL, summary, situation, details=["Give --checkpoint-size to learn if it will do."]
        )
    needed = footprint.bytes_to_keep(job.keep or 1)
    size = format_size(footprint.size)
    check = replace(check, fact=f"{check.fact}: room for {count(free // footprint.size, 'more checkpoint')} of {size}")
    if (grade := _grade(job, free, one=footprint.size, kept=needed)) is None:
        return check
    kept = min(job.keep or 1, len(footprint.present))
    reckoning = f"{job.keep or 1} to keep and 1 being written, at {size} each" + (
        f"; {kept} there already" if kept else ""
    )
    return check.finds(
        cause,
        grade,
        f"The checkpoints in {folder.path} need {format_size(needed)}, and {place} has {format_size(free)} left.",
        situation_at(job, folder, needed, free),
        details=[reckoning, *_origin(footprint)],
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


def _origin(footprint: Footprint | None) -> list[str]:
    return [f"The size is that of {footprint.taken_from}."] if footprint and footprint.taken_from else []
