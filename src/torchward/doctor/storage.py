"""Can the checkpoints be written where they are to go?"""

import errno
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.doctor.check import AT_RISK, FAILED, MAY_FAIL, WILL_FAIL, Check, hard_limit_note
from torchward.doctor.folder import Folder, situation_at
from torchward.doctor.footprint import Footprint
from torchward.doctor.job import Job
from torchward.doctor.room import check_inodes, check_quota, check_space
from torchward.findings import Fix
from torchward.findings.units import format_size
from torchward.host.limits import Limit
from torchward.storage.failure import CAUSES_OF_ERRNO

if TYPE_CHECKING:
    from torchward.host.quota import Quota

# Where the size of a checkpoint is not known, a limit below this is worth a warning.
LOW_FILE_SIZE = 20_000_000_000


def cause_of_refusal(folder: Folder, refusal: int) -> str:
    if refusal == errno.ENOSPC and folder.space.free_inodes == 0:
        return "inodes-exhausted"
    return CAUSES_OF_ERRNO.get(refusal, "storage-io-error")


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
        what = f"Nothing can be saved in {folder.path}" if folder.exists else f"{folder.path} cannot be made"
        check = Check("write", f"{reason} in {folder.path} ({where})", "write")
        cause = cause_of_refusal(folder, folder.refusal)
        return check.finds(cause, FAILED, f"{what}: {reason}.", situation_at(job, folder))
    if folder.exists:
        return Check("write", f"{folder.path} is writable ({where})")
    return Check("write", f"{folder.path} can be made ({where}); torch.save will not make it")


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
        details=[*(footprint.origin if footprint else ()), *hard_limit_note(rlimit, needed)],
        fixes=[] if by_rlimit else [another_disk],
        catalogue_fixes=by_rlimit,
    )


def same_disk(job: Job, spill: Folder) -> Check:
    return Check("spill", f"{spill.path} and {job.checkpoint_dir} are both on {spill.space.mount}", "df").finds(
        "disk-full",
        AT_RISK,
        "The spill folder is on the same disk as the checkpoints, so it will be full when they are.",
        situation_at(job, spill),
        fixes=[Fix("Give --spill-dir a folder on another disk.")],
        catalogue_fixes=False,
    )
