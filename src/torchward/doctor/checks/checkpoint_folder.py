"""Can the job write its checkpoints in their folder? These checks run together, so that one fault gives one finding."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward import causes
from torchward.doctor.check import (
    AT_RISK,
    FAILED,
    MAY_FAIL,
    WILL_FAIL,
    Check,
    hard_limit_note,
)
from torchward.doctor.checks.saves import check_saves
from torchward.doctor.checks.space import check_inodes, check_quota, check_space
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings import Fix
from torchward.findings.units import format_size
from torchward.host.limits import Limit

if TYPE_CHECKING:
    from torchward.host.disks.quota import Quota

# When the checkpoint size is unknown, a lower limit gets a warning.
LOW_FILE_SIZE = 20_000_000_000


def check_folder(
    job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, file_size: Limit, quotas: Sequence[Quota] = ()
) -> list[Check]:
    """If the write fails, return only that check, with the numbers from the check that found the same cause."""
    write = check_write(job, folder)
    others = [
        check_saves(folder),
        check_space(job, folder, checkpoint),
        check_inodes(job, folder, checkpoint),
        check_quota(job, folder, checkpoint, quotas),
        check_file_size(job, folder, checkpoint, file_size),
    ]
    if (refused := write.finding) is None:
        return [write, *others]
    if with_numbers := next((c.finding for c in others if c.finding and c.finding.cause == refused.cause), None):
        refused = replace(refused, details=(with_numbers.summary, *with_numbers.details), fixes=with_numbers.fixes)
    return [replace(write, finding=refused)]


def check_write(job: Job, folder: FolderFacts) -> Check:
    where = f"{folder.type} on {folder.space.mount}" if folder.type else f"on {folder.space.mount}"
    if folder.blocking_file is not None:
        check = Check("write", f"{folder.blocking_file} is a file, or a link that leads nowhere", "ls")
        summary = f"{folder.path} is not a folder, and cannot be made one."
        fix = Fix(f"Move {folder.blocking_file} away, or mount the disk that it points to.")
        return check.with_own_fixes("missing-directory", FAILED, summary, [fix])
    if folder.write_errno is not None:
        reason = os.strerror(folder.write_errno)
        what = f"Nothing can be saved in {folder.path}" if folder.exists else f"{folder.path} cannot be made"
        check = Check("write", f"{reason} in {folder.path} ({where})", "write")
        cause = cause_of_write_error(folder, folder.write_errno)
        return check.with_finding(cause, FAILED, f"{what}: {reason}.", situation_at(job, folder))
    if folder.exists:
        return Check("write", f"{folder.path} is writable ({where})")
    return Check("write", f"{folder.path} can be made ({where}); torch.save will not make it")


def cause_of_write_error(folder: FolderFacts, write_errno: int) -> str:
    if write_errno == errno.ENOSPC and folder.space.free_inodes == 0:
        return "inodes-exhausted"
    return causes.for_errno(write_errno) or "storage-io-error"


def check_file_size(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, rlimit: Limit) -> Check:
    """Compare a checkpoint's largest file with `ulimit -f` and with the file system's limit."""
    by_rlimit = rlimit.soft is not None and (folder.largest_file is None or rlimit.soft <= folder.largest_file)
    limit = rlimit.soft if by_rlimit else folder.largest_file
    if limit is None:
        return Check("file-size", "no limit found")
    holder = "this shell" if by_rlimit else f"{folder.type or 'the file system'} on {folder.space.mount}"
    check = Check("file-size", f"{holder} allows files of {format_size(limit)}", "ulimit -f" if by_rlimit else "mount")
    needed = checkpoint.largest_file if checkpoint else LOW_FILE_SIZE
    if limit >= needed:
        return check
    grade, summary = MAY_FAIL, f"A checkpoint larger than {format_size(limit)} cannot be saved in {folder.path}."
    if checkpoint:
        grade, summary = WILL_FAIL, f"A file of {format_size(needed)} cannot be saved in {folder.path}."
    details = [*(checkpoint.origin if checkpoint else ()), *hard_limit_note(rlimit, needed)]
    if by_rlimit:
        situation = situation_at(job, folder, needed, limit)
        return check.with_finding("file-too-large", grade, summary, situation, details=details)
    another_disk = Fix("Save on a file system that takes larger files, such as ext4, XFS, APFS, NTFS or exFAT.")
    return check.with_own_fixes("file-too-large", grade, summary, [another_disk], details=details)


def warn_of_same_disk(job: Job, spill: FolderFacts) -> Check:
    check = Check("spill", f"{spill.path} and {job.checkpoint_dir} are both on {spill.space.mount}", "df")
    summary = "The spill folder is on the same disk as the checkpoints, so it will be full when they are."
    return check.with_own_fixes("disk-full", AT_RISK, summary, [Fix("Give --spill-dir a folder on another disk.")])
