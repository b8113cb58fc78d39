"""The facts of a folder that a job will write in, which need not exist yet."""

import errno
import os
import sys
from contextlib import suppress
from dataclasses import dataclass

from torchward.causes import Situation
from torchward.doctor.job import Job
from torchward.host.mounts import Mount, Space, mount_at, nearest_existing, space_at


@dataclass(frozen=True)
class Folder:
    """`path` is as the user gave it. If it is not there, the facts are those of its nearest parent that is.

    `refusal` is the errno that a new file meets. `obstacle` is a file or a broken link where a folder has to be.
    """

    path: str
    real_path: str
    space: Space
    mount: Mount | None = None
    type: str | None = None
    exists: bool = True
    obstacle: str | None = None
    refusal: int | None = None
    largest_file: int | None = None


def look_at(path: str) -> Folder:
    """What can be learnt without writing."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        os.lstat(path)  # Raises for a name that is too long, and for a mount that has gone.
    nearest = nearest_existing(path)
    mount = mount_at(nearest)
    refusal = None
    if not os.access(nearest, os.W_OK | os.X_OK):
        refusal = errno.EROFS if sys.platform != "win32" and os.statvfs(nearest).f_flag & os.ST_RDONLY else errno.EACCES
    return Folder(
        path,
        os.path.realpath(path),
        space_at(nearest),
        mount,
        type=mount.type if mount else None,
        exists=os.path.isdir(path),
        obstacle=_obstacle(path),
        refusal=refusal,
    )


def situation_at(job: Job, folder: Folder, needed: int | None = None, available: int | None = None) -> Situation:
    """The catalogue takes `path` for a file's, so a folder's ends in a separator."""
    path = os.path.join(folder.path, "")
    return Situation(job.platforms, path=path, mount=folder.space.mount, needed=needed, available=available)


def _obstacle(path: str) -> str | None:
    while path and not os.path.lexists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path if path and not os.path.isdir(path) else None
