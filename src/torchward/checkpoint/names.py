"""The names of checkpoints, and torchward's own entry in each. This is stored data: old ones must open for ever."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

from torchward.storage import locations

KEY = "torchward"
VERSION = 1
INDEX = ".metadata"

_TRAILER = b"\ntorchward-crc32 %08x\n"
_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(\.pt)?")


@dataclass(frozen=True)
class Saved:
    """A file or folder with a checkpoint's name. It may be damaged, or not torchward's."""

    step: int
    entry: locations.Entry

    @property
    def path(self) -> str:
        return self.entry.path


def path_of(folder: str, step: int, *, sharded: bool) -> str:
    return locations.join(folder, f"step-{step:08d}{'' if sharded else '.pt'}")


def record_of(rank: int) -> str:
    """The item of a folder that holds a rank's state, but for its tensors."""
    return f"{KEY}.rank_{rank}"


def own_copy_of(name: str, rank: int) -> str:
    """The item that holds a rank's tensor where it differs from the one under `name`."""
    return f"{record_of(rank)}.{name}"


def with_trailer(index: bytes) -> bytes:
    """torch gives a folder's index no checksum, and its reader stops at the end of the pickle."""
    return index + _TRAILER % zlib.crc32(index)


def matches_trailer(index: bytes) -> bool:
    return index == with_trailer(index[: -len(_TRAILER % 0)])


def newest_first(folder: str) -> list[Saved]:
    try:
        entries = locations.entries(folder)
    except FileNotFoundError:
        return []
    found = [
        Saved(int(match[1]), entry)
        for entry in entries
        if (match := _NAME.fullmatch(entry.name)) and entry.is_folder != bool(match[2])
    ]
    return sorted(found, key=lambda saved: (saved.step, saved.entry.modified), reverse=True)


def is_header(value: Any) -> bool:
    """Whether this release can read `value` as torchward's entry."""
    return isinstance(value, dict) and value.get("version") == VERSION


def require_known_version(header: Any, path: str) -> None:
    if not is_header(header):
        raise ValueError(f"{path} is not in a layout that this release of torchward knows. Upgrade torchward.")
