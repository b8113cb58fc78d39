"""Facts about a folder that a job will write in. The folder need not exist yet."""

import errno
import os
import sys
from contextlib import suppress
from dataclasses import dataclass

from torchward.causes import Situation
from torchward.doctor.facts.job import Job
from torchward.host.disks.file_systems import FileSystem
from torchward.host.disks.mounts import Mount, Space, mount_at, nearest_existing, space_at


@dataclass(frozen=True)
class Abilities:
    """Which of the steps of a save work in a folder."""

    rename: bool = True
    overwrite: bool = True
    delete: bool = True
    lock: bool = True


@dataclass(frozen=True)
class FolderFacts:
    """A folder or, if it does not exist, its nearest existing parent. `path` is as the user gave it."""

    path: str
    real_path: str
    space: Space
    mount: Mount | None = None
    type: str | None = None  # Of the file system.
    exists: bool = True
    blocking_file: str | None = None  # A file or broken link that stands where a folder has to be.
    write_errno: int | None = None  # The error from creating a file, or None if that works.
    largest_file: int | None = None  # The file system's limit on the size of one file.
    abilities: Abilities | None = None  # None if they were not tried.

    @property
    def file_system(self) -> FileSystem:
        return FileSystem(self.type or "", self.mount.source if self.mount else "")


def read_folder(path: str) -> FolderFacts:
    """Gather the facts that need no write."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        os.lstat(path)  # Raises for a name that is too long, and for a mount that has disappeared.
    nearest = nearest_existing(path)
    mount = mount_at(nearest)
    write_errno = None
    if not os.access(nearest, os.W_OK | os.X_OK):
        write_errno = (
            errno.EROFS if sys.platform != "win32" and os.statvfs(nearest).f_flag & os.ST_RDONLY else errno.EACCES
        )
    return FolderFacts(
        path,
        os.path.realpath(path),
        space_at(nearest),
        mount,
        type=mount.type if mount else None,
        exists=os.path.isdir(path),
        blocking_file=_blocking_file(path),
        write_errno=write_errno,
    )


def situation_at(job: Job, folder: FolderFacts, needed: int | None = None, available: int | None = None) -> Situation:
    """Describe `folder` to the catalogue of causes, where a folder's path ends in a separator."""
    path = os.path.join(folder.path, "")
    return Situation(job.platforms, path, folder.space.mount, needed, available, capacity=folder.space.total or None)


def _blocking_file(path: str) -> str | None:
    while path and not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path if path and not os.path.isdir(path) else None
