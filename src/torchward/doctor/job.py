"""The job that a machine is checked for, and what is assumed where the user says nothing."""

from dataclasses import dataclass

from torchward.causes import Platform

ASSUMED_WORKERS = 4
ASSUMED_BATCH_BYTES = 40_000_000  # 64 images of 3 x 224 x 224 floats.


@dataclass(frozen=True)
class Loader:
    """The DataLoader workers on this machine, over all ranks."""

    workers: int
    prefetch: int
    batch_bytes: int

    @property
    def batches(self) -> int:
        """How many exist at once: those that each worker has ready, and the one being trained on."""
        return self.workers * self.prefetch + 1

    @property
    def bytes(self) -> int:
        return self.batches * self.batch_bytes


@dataclass(frozen=True)
class Job:
    """None is what the user did not say. Only what they did say can lead to an error."""

    platforms: frozenset[Platform] = frozenset()
    checkpoint_dir: str | None = None
    checkpoint_size: int | None = None
    keep: int | None = None
    workers: int | None = None
    prefetch: int = 2
    batch_bytes: int | None = None

    @property
    def stated_loader(self) -> Loader:
        """The least that fits what the user said. The size of a batch is worth giving only for a worker."""
        workers = (1 if self.batch_bytes else 0) if self.workers is None else self.workers
        return Loader(workers, self.prefetch, self.batch_bytes or 0)

    @property
    def assumed_loader(self) -> Loader:
        """What the user said, and an ordinary job's numbers for the rest."""
        return Loader(
            ASSUMED_WORKERS if self.workers is None else self.workers,
            self.prefetch,
            ASSUMED_BATCH_BYTES if self.batch_bytes is None else self.batch_bytes,
        )
