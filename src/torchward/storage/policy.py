"""What the user asked of saves. `run` passes it to the job in the same `TORCHWARD_*` variables that it reads."""

import functools
import os
from dataclasses import dataclass

from torchward.findings.units import parse_time
from torchward.host.disks.mounts import is_within


@dataclass(frozen=True)
class SavePolicy:
    """The values of `--checkpoint-dir`, `--spill-dir` and `--wait-for-space` (in seconds)."""

    checkpoint_dir: str | None = None
    spill_dir: str | None = None
    wait_for_space: float = 0.0

    def to_environment(self) -> dict[str, str]:
        """Return every variable, empty where it is not set. Paths are absolute, since a job may change its folder."""
        return {
            "TORCHWARD_CHECKPOINT_DIR": _absolute(self.checkpoint_dir) or "",
            "TORCHWARD_SPILL_DIR": _absolute(self.spill_dir) or "",
            "TORCHWARD_WAIT_FOR_SPACE": f"{self.wait_for_space:f}s" if self.wait_for_space else "",
        }

    def is_in_checkpoint_dir(self, path: str) -> bool:
        folder = self.checkpoint_dir
        return folder is not None and is_within(os.path.realpath(os.path.dirname(path)), folder)


def current() -> SavePolicy:
    """Read the policy from the environment.

    Raises:
        ValueError: A variable has a value that makes no sense.
    """
    get = os.environ.get
    return _parse(get("TORCHWARD_CHECKPOINT_DIR"), get("TORCHWARD_SPILL_DIR"), get("TORCHWARD_WAIT_FOR_SPACE"))


@functools.cache
def _parse(checkpoint_dir: str | None, spill_dir: str | None, wait_for_space: str | None) -> SavePolicy:
    try:
        wait = parse_time(wait_for_space or "0")
    except ValueError as error:
        raise ValueError(f"TORCHWARD_WAIT_FOR_SPACE: {error}") from None
    if spill_dir and "://" in spill_dir:
        raise ValueError(f"TORCHWARD_SPILL_DIR: {spill_dir} is a URL, and this has to be a folder on a disk")
    return SavePolicy(_absolute(checkpoint_dir), _absolute(spill_dir), wait)


def _absolute(path: str | None) -> str | None:
    if not path:
        return None
    return os.fspath(path) if "://" in os.fspath(path) else os.path.realpath(os.path.expanduser(path))
