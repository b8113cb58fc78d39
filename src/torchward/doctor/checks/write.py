"""Can the job create a file in the checkpoint folder?"""

import errno
import os

from torchward import causes
from torchward.doctor.check import FAILED, Check
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings import Fix


def check_write(job: Job, folder: FolderFacts) -> Check:
    where = f"{folder.type} on {folder.space.mount}" if folder.type else f"on {folder.space.mount}"
    if folder.blocking_file is not None:
        return Check("write", f"{folder.blocking_file} is a file, or a link that leads nowhere", "ls").with_finding(
            "missing-directory",
            FAILED,
            f"{folder.path} is not a folder, and cannot be made one.",
            situation_at(job, folder),
            fixes=[Fix(f"Move {folder.blocking_file} away, or mount the disk that it points to.")],
            catalogue_fixes=False,
        )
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
