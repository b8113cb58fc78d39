"""What the guard is asked to do. It travels in the same `TORCHWARD_*` variables that `run` reads."""

import functools
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from torchward.findings.units import parse_time

PROTECTIONS = ("saves", "verify", "shm", "stacks", "frameworks")


@dataclass(frozen=True)
class Settings:
    """`wait_for_space` is in seconds, and `without` holds names from `PROTECTIONS`."""

    checkpoint_dir: str | None = None
    spill_dir: str | None = None
    wait_for_space: float = 0.0
    without: Collection[str] = frozenset()

    def to_environment(self) -> dict[str, str]:
        """Every variable, empty where it is not set. Paths are made absolute, since a job may change its folder."""
        return {
            "TORCHWARD_CHECKPOINT_DIR": _absolute(self.checkpoint_dir) or "",
            "TORCHWARD_SPILL_DIR": _absolute(self.spill_dir) or "",
            "TORCHWARD_WAIT_FOR_SPACE": f"{self.wait_for_space:f}s" if self.wait_for_space else "",
            "TORCHWARD_WITHOUT": " ".join(sorted(self.without)),
        }

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> "Settings":
        """Raises `ValueError` for a value that makes no sense."""
        without = frozenset(environ.get("TORCHWARD_WITHOUT", "").replace(",", " ").split())
        if unknown := without.difference(PROTECTIONS):
            raise ValueError(f"TORCHWARD_WITHOUT: {min(unknown)!r} is not one of {', '.join(PROTECTIONS)}")
        try:
            wait = parse_time(environ.get("TORCHWARD_WAIT_FOR_SPACE") or "0")
        except ValueError as error:
            raise ValueError(f"TORCHWARD_WAIT_FOR_SPACE: {error}") from None
        checkpoint_dir, spill_dir = environ.get("TORCHWARD_CHECKPOINT_DIR"), environ.get("TORCHWARD_SPILL_DIR")
        if spill_dir and "://" in spill_dir:
            raise ValueError(f"TORCHWARD_SPILL_DIR: {spill_dir} is a URL, and this has to be a folder on a disk")
        return cls(_absolute(checkpoint_dir), _absolute(spill_dir), wait, without)


@functools.cache
def current() -> Settings:
    """This process's settings, as they were when the guard started."""
    return Settings.from_environment(os.environ)


def _absolute(path: str | None) -> str | None:
    if not path:
        return None
    return os.fspath(path) if "://" in os.fspath(path) else os.path.realpath(os.path.expanduser(path))
