"""What the guard is asked to do. It travels in the same `TORCHWARD_*` variables that `run` reads."""

import os
from collections.abc import Collection
from dataclasses import dataclass

from torchward.storage.policy import SavePolicy

PROTECTIONS = ("saves", "verify", "shm", "workers", "stacks", "frameworks", "output", "steps")


@dataclass(frozen=True)
class Settings(SavePolicy):
    """The policy for saves, and the names from `PROTECTIONS` that are turned off."""

    without: Collection[str] = frozenset()

    def to_environment(self) -> dict[str, str]:
        return {**super().to_environment(), "TORCHWARD_WITHOUT": " ".join(sorted(self.without))}


def turned_off() -> frozenset[str]:
    """Read `TORCHWARD_WITHOUT`. Raises `ValueError` for an unknown name."""
    without = frozenset(os.environ.get("TORCHWARD_WITHOUT", "").replace(",", " ").split())
    if unknown := without.difference(PROTECTIONS):
        raise ValueError(f"TORCHWARD_WITHOUT: {min(unknown)!r} is not one of {', '.join(PROTECTIONS)}")
    return without
