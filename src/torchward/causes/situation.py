"""What is known of one failure, from a log or from the machine: all that a cause needs to word its fixes."""

from dataclasses import dataclass
from typing import Literal

Platform = Literal["docker", "compose", "kubernetes", "slurm", "lsf", "colab", "kaggle", "notebook", "windows", "macos"]


@dataclass(frozen=True)
class Situation:
    """Every field is optional. `needed` and `available` are in the resource's own unit: bytes, inodes, descriptors."""

    platforms: frozenset[Platform] = frozenset()
    path: str | None = None
    mount: str | None = None
    needed: int | None = None
    available: int | None = None
