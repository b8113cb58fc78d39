"""Are there enough free inodes for the checkpoints?"""

from torchward import causes
from torchward.doctor.check import Check
from torchward.doctor.checks.space import grade_free_room
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings.units import count


def check_inodes(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None) -> Check:
    free, mount = folder.space.free_inodes, folder.space.mount
    if free is None:
        return Check("inodes", f"{mount} has no fixed number")
    check = Check("inodes", f"{free:,} free on {mount}", "df -i")
    return check_free_files(check, "inodes-exhausted", mount, job, folder, checkpoint, free)


def check_free_files(
    check: Check, cause: str, place: str, job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, free: int
) -> Check:
    checkpoint = checkpoint or CheckpointSize(size=0, largest_file=0)
    new_folder = 0 if folder.exists else 1
    needed = checkpoint.files_to_keep(job.keep or 1) + new_folder
    if (grade := grade_free_room(job, free, one=checkpoint.files + new_folder, kept=needed)) is None:
        return check
    summary = f"The checkpoints in {folder.path} need {count(needed, 'new file')}, and {place} has room for {free:,}."
    # A quota's fixes would read the amounts as bytes.
    amounts = (needed, free) if "inodes" in causes.get(cause).runs_out_of else ()
    return check.with_finding(cause, grade, summary, situation_at(job, folder, *amounts))
