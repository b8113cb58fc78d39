"""How much a job's checkpoints take: as the user says, or as those that are there show."""

import os
from contextlib import suppress
from dataclasses import dataclass

from torchward import formats
from torchward.doctor.job import Job
from torchward.storage.locations import Entry

# The newest may have been cut short, so the size is the largest of a few.
_MEASURED = 3


@dataclass(frozen=True)
class Footprint:
    """One checkpoint: `size` bytes in `files` files and folders. `taken_from` is None if the user gave the size.

    `present` holds the sizes of the checkpoints that are there already and count toward those to be kept.
    """

    size: int
    largest_file: int
    files: int = 1
    taken_from: str | None = None
    present: tuple[int, ...] = ()

    @property
    def origin(self) -> list[str]:
        """The line that tells a user where a size that they did not give came from."""
        return [f"The size is that of {self.taken_from}."] if self.taken_from else []

    def bytes_to_keep(self, keep: int) -> int:
        """The further room for `keep` checkpoints and the one being written."""
        return (keep + 1) * self.size - sum(min(size, self.size) for size in self.present[:keep])

    def files_to_keep(self, keep: int) -> int:
        return (keep + 1 - len(self.present[:keep])) * self.files


def footprint_of(job: Job) -> Footprint | None:
    """None if no size was given and no checkpoint is there."""
    found = []
    if job.checkpoint_dir is not None and os.path.isdir(job.checkpoint_dir):
        with suppress(OSError):  # A folder may be writable and not readable.
            found = [
                _measure(entry) for entry in formats.newest_first(job.checkpoint_dir)[: max(_MEASURED, job.keep or 0)]
            ]
    present = tuple(footprint.size for footprint in found)
    largest = max(found[:_MEASURED], key=lambda footprint: footprint.size, default=None)
    if largest is None or not largest.size:
        return Footprint(job.checkpoint_size, job.checkpoint_size) if job.checkpoint_size else None
    size = job.checkpoint_size or largest.size
    taken_from = None if job.checkpoint_size else largest.taken_from
    return Footprint(size, size * largest.largest_file // largest.size, largest.files, taken_from, present)


def _measure(entry: Entry) -> Footprint:
    if not entry.is_folder:
        return Footprint(entry.size, entry.size, taken_from=entry.path)
    sizes = []
    for folder, _, names in os.walk(entry.path):
        sizes.append(0)
        for name in names:
            with suppress(OSError):  # A running job may prune it as we look.
                sizes.append(os.path.getsize(os.path.join(folder, name)))
    return Footprint(sum(sizes), max(sizes, default=0), len(sizes), entry.path)
