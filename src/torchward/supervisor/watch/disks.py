"""Track the disks that a job writes to."""

import os
from collections.abc import Iterable
from contextlib import suppress

from torchward.host.disks.mounts import Space, nearest_existing, space_at
from torchward.record.gauges import DISK, INODES, Reading

_MAX_DISKS = 6
_REMEMBERED_FOLDERS = 1024


class Disks:
    """A disk that is mounted in several places is tracked once, under the first mount point seen."""

    def __init__(self) -> None:
        self._mounts: dict[str, str | None] = {}
        self._watched: dict[int, tuple[str, str]] = {}  # A device's mount point, and a folder on it.

    def watch(self, folder: str) -> str | None:
        """Start tracking the disk of `folder` and return its name. None for a URL or an untracked disk."""
        if folder not in self._mounts:
            if len(self._mounts) >= _REMEMBERED_FOLDERS:
                self._mounts.clear()
            self._mounts[folder] = None
            with suppress(OSError, ValueError):
                self._mounts[folder] = None if "://" in folder else self._add(folder)
        return self._mounts[folder]

    def read(self) -> dict[str, Space]:
        spaces = {}
        for mount, folder in self._watched.values():
            with suppress(OSError):
                if (space := space_at(folder)).total:  # Not the mount point: a folder may have a quota of its own.
                    spaces[mount] = space
        return spaces

    def _add(self, folder: str) -> str | None:
        device = os.stat(nearest_existing(folder)).st_dev
        if device not in self._watched and len(self._watched) < _MAX_DISKS:
            self._watched[device] = space_at(folder).mount, os.path.abspath(folder)
        return self._watched[device][0] if device in self._watched else None


def disk_gauges(spaces: Iterable[tuple[str, Space]]) -> dict[str, Reading]:
    gauges = {}
    for mount, space in spaces:
        gauges[f"{DISK}:{mount}"] = Reading(space.total - space.free, space.total)
        if space.total_inodes and space.free_inodes is not None:
            gauges[f"{INODES}:{mount}"] = Reading(space.total_inodes - space.free_inodes, space.total_inodes)
    return gauges
