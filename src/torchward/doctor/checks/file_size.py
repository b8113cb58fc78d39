"""Is a checkpoint's largest file within `ulimit -f` and the file system's limit?"""

from torchward.doctor.check import MAY_FAIL, WILL_FAIL, Check, hard_limit_note
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings import Fix
from torchward.findings.units import format_size
from torchward.host.limits import Limit

# When the checkpoint size is unknown, a lower limit gets a warning.
LOW_FILE_SIZE = 20_000_000_000


def check_file_size(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, rlimit: Limit) -> Check:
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
    another_disk = Fix("Save on a file system that takes larger files, such as ext4, XFS, APFS, NTFS or exFAT.")
    return check.with_finding(
        "file-too-large",
        grade,
        summary,
        situation_at(job, folder, needed, limit),
        details=[*(checkpoint.origin if checkpoint else ()), *hard_limit_note(rlimit, needed)],
        fixes=[] if by_rlimit else [another_disk],
        catalogue_fixes=by_rlimit,
    )
