"""The size of a job's checkpoints, as given by the user or measured from existing ones."""

import os
from contextlib import suppress
from dataclasses import dataclass

from torchward import formats
from torchward.doctor.facts.job import Job
from torchward.storage.locations import Entry

# The newest checkpoint may be truncated, so use the largest of the last few.
_MEASURED = 3


@dataclass(frozen=True)
class CheckpointSize:
    """The room that one checkpoint takes."""

    size: int
    largest_file: int
    files: int = 1  # Folders count too.
    measured_from: str | None = None  # None if the user gave the size.
    present: tuple[int, ...] = ()  # The sizes of the existing checkpoints, newest first.

    @property
    def origin(self) -> list[str]:
        """A sentence that names the measured checkpoint, if there is one."""
        return [f"The size is that of {self.measured_from}."] if self.measured_from else []

    def bytes_to_keep(self, keep: int) -> int:
        """Return the additional space needed for `keep` checkpoints and the one being written."""
        return (keep + 1) * self.size - sum(min(size, self.size) for size in self.present[:keep])

    def files_to_keep(self, keep: int) -> int:
        return (keep + 1 - len(self.present[:keep])) * self.files


def measure_checkpoints(job: Job) -> CheckpointSize | None:
    """Return None if no size was given and no checkpoint exists."""
    found = []
    if job.checkpoint_dir is not None and os.path.isdir(job.checkpoint_dir):
        with suppress(OSError):  # A folder may be writable and not readable.
            found = [
                _measure(entry) for entry in formats.newest_first(job.checkpoint_dir)[: max(_MEASURED, job.keep or 0)]
            ]
    present = tuple(each.size for each in found)
    largest = max(found[:_MEASURED], key=lambda each: each.size, default=None)
    if largest is None or not largest.size:
        return CheckpointSize(job.checkpoint_size, job.checkpoint_size) if job.checkpoint_size else None
    size = job.checkpoint_size or largest.size
    measured_from = None if job.checkpoint_size else largest.measured_from
    return CheckpointSize(size, size * largest.largest_file // largest.size, largest.files, measured_from, present)


def _measure(entry: Entry) -> CheckpointSize:
    if not entry.is_folder:
        return CheckpointSize(entry.size, entry.size, measured_from=entry.path)
    sizes = []
    for folder, _, names in os.walk(entry.path):
        sizes.append(0)
        for name in names:
            with suppress(OSError):  # A running job may prune it meanwhile.
                sizes.append(os.path.getsize(os.path.join(folder, name)))
    return CheckpointSize(sum(sizes), max(sizes, default=0), len(sizes), entry.path)
