"""File systems: which one holds a path, and how much room it has."""

import os
import shutil
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Space:
    """The room on one file system, for a user who is not root. Inodes are None where it has no fixed number."""

    mount: str
    total: int
    free: int
    total_inodes: int | None
    free_inodes: int | None


def nearest_existing(path: str) -> str:
    """The real path of `path` or, if it is not there yet, of its nearest parent that is."""
    path = os.path.realpath(path)
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def space_at(path: str) -> Space:
    """The room where `path` is, or would be."""
    mount = path = nearest_existing(path)
    while not os.path.ismount(mount) and mount != os.path.dirname(mount):
        mount = os.path.dirname(mount)
    if sys.platform == "win32":
        usage = shutil.disk_usage(path)
        return Space(mount, usage.total, usage.free, None, None)
    info = os.statvfs(path)
    inodes = (info.f_files, info.f_favail) if info.f_files else (None, None)
    return Space(mount, info.f_blocks * info.f_frsize, info.f_bavail * info.f_frsize, *inodes)
