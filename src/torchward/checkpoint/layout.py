"""The names of checkpoints, and torchward's own entry in each. This is a stored format: old files must always open."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

from torchward.storage import locations

HEADER = "torchward"
VERSION = 1
METADATA_FILE = ".metadata"
GRADIENTS = (HEADER, "gradients")

_TRAILER = b"\ntorchward-crc32 %08x\n"
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.pt)?")


@dataclass(frozen=True)
class StoredStep:
    """A file or folder that is named like a checkpoint. It may be damaged, or written by another program."""

    step: int
    entry: locations.Entry

    @property
    def path(self) -> str:
        return self.entry.path


def step_path(folder: str, step: int, *, sharded: bool) -> str:
    return locations.join(folder, f"step-{step:08d}{'' if sharded else '.pt'}")


def list_steps(folder: str) -> list[StoredStep]:
    """Return the checkpoints in `folder`, newest first and unverified."""
    try:
        entries = locations.entries(folder)
    except FileNotFoundError:
        return []
    found = [
        StoredStep(int(match[1]), entry)
        for entry in entries
        if (match := _NAME.fullmatch(entry.name)) and entry.is_folder != bool(match[2])
    ]
    return sorted(found, key=lambda stored: (stored.step, stored.entry.modified), reverse=True)


def rank_record_name(rank: int) -> str:
    """Return the name of the item in a sharded checkpoint that holds a rank's state, apart from its tensors."""
    return f"{HEADER}.rank_{rank}"


def rank_tensor_name(name: str, rank: int) -> str:
    """Return the name of the item that holds a rank's own tensor, where that differs from the item `name`."""
    return f"{rank_record_name(rank)}.{name}"


def with_checksum(metadata: bytes) -> bytes:
    """Append a checksum to the pickle in `.metadata`. torch writes none, and ignores what follows the pickle."""
    return metadata + _TRAILER % zlib.crc32(metadata)


def has_valid_checksum(metadata: bytes) -> bool:
    return metadata == with_checksum(metadata[: -len(_TRAILER % 0)])


def is_known_header(header: Any) -> bool:
    return isinstance(header, dict) and header.get("version") == VERSION


def require_known_header(header: Any, path: str) -> None:
    if not is_known_header(header):
        raise ValueError(f"{path} is not in a layout that this release of torchward knows. Upgrade torchward.")
