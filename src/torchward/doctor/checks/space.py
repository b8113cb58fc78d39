"""Is there disk space for the checkpoints to keep, plus the one being written?"""

from dataclasses import replace

from torchward.doctor.check import AT_RISK, MAY_FAIL, WILL_FAIL, Check, Grade, grade_of, skipped
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings.units import count, format_size

# When the checkpoint size is unknown, less free space gets a warning.
LOW_SPACE = 1_000_000_000


def check_space(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None) -> Check:
    space = folder.space
    if not space.total:
        return skipped("space", f"{space.mount} does not report its size")
    check = Check("space", f"{format_size(space.free)} free on {space.mount}", "df")
    return check_free_bytes(check, "disk-full", space.mount, job, folder, checkpoint, space.free)


def check_free_bytes(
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
    if (grade := grade_free_room(job, free, one=checkpoint.size, kept=needed)) is None:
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


def grade_free_room(job: Job, free: int, *, one: int, kept: int) -> Grade | None:
    """Without `--keep`, room for one checkpoint is only a warning, because the job may overwrite it."""
    grade = grade_of(free, required=one if job.keep is None else kept, recommended=kept)
    return AT_RISK if grade == MAY_FAIL else grade
