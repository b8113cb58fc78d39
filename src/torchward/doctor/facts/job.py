"""The job as the user describes it, and the defaults that fill the gaps."""

from dataclasses import dataclass

from torchward.causes import Platform
from torchward.findings.shell import command_line

TORCH_MEMORY = 150_000_000  # A little less than `import torch` takes with the CPU build of 2.13.

ASSUMED_MEMORY = 1_000_000_000  # The main process of a small job.
ASSUMED_LOADERS = 2  # One for training and one for validation.
ASSUMED_TENSORS_PER_BATCH = 4
ASSUMED_WORKERS = 4
ASSUMED_BATCH_BYTES = 40_000_000  # 64 images of 3 x 224 x 224 floats.


@dataclass(frozen=True)
class LoaderSettings:
    """The DataLoader workers on this machine, over all ranks."""

    workers: int
    prefetch: int
    batch_bytes: int

    @property
    def batches(self) -> int:
        """The number of batches that exist at once: every worker's prefetched ones, and the one in use."""
        return self.workers * self.prefetch + 1

    @property
    def bytes(self) -> int:
        return self.batches * self.batch_bytes


@dataclass(frozen=True)
class Job:
    """The options of `doctor`. None means not given. Only given values can lead to an error."""

    platforms: frozenset[Platform] = frozenset()
    checkpoint_dir: str | None = None
    checkpoint_size: int | None = None
    keep: int | None = None
    workers: int | None = None
    prefetch: int = 2
    batch_bytes: int | None = None

    def program(self, path: str) -> str:
        """Quote the path of a program for the start of a command."""
        return command_line([path], windows="windows" in self.platforms)

    @property
    def stated_loader(self) -> LoaderSettings:
        """The smallest loader that matches the options. A batch size implies at least one worker."""
        workers = (1 if self.batch_bytes else 0) if self.workers is None else self.workers
        return LoaderSettings(workers, self.prefetch, self.batch_bytes or 0)

    @property
    def assumed_loader(self) -> LoaderSettings:
        """The loader from the options, with a typical job's values for the missing ones."""
        return LoaderSettings(
            ASSUMED_WORKERS if self.workers is None else self.workers,
            self.prefetch,
            ASSUMED_BATCH_BYTES if self.batch_bytes is None else self.batch_bytes,
        )
