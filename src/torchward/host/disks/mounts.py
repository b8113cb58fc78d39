"""File systems: which one holds a path, its type, and its free space."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from torchward.host.procfs import read_text

SHM = "/dev/shm"

_IN_MEMORY = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs"})
_MOUNTINFO_LINE = re.compile(r"^(\d+) (\d+) (\S+) ([^ ]+) ([^ ]+) (\S+) (?:\S+ )*?- (\S+) ([^ ]*) (.*)$", re.M | re.A)
_OTHER_ROOT = re.compile(r"/proc/(\d+)/root(/.*)?", re.S)
_ESCAPE = re.compile(r"\\([0-7]{3})")


@dataclass(frozen=True)
class Mount:
    """A line of Linux's mountinfo. `root` is the folder of the file system that appears at `point`."""

    id: int
    parent_id: int
    root: str
    point: str
    type: str
    source: str
    options: frozenset[str]
    device: str = ""

    @property
    def in_memory(self) -> bool:
        return self.type in _IN_MEMORY


@dataclass(frozen=True)
class Space:
    """The space and inodes that an ordinary user can use on one file system.

    Inodes are None if their number is not fixed. If the file system reports no size (ramfs, an unlimited tmpfs, many
    FUSE mounts), `total` is 0 and `free` is meaningless.
    """

    mount: str
    total: int
    free: int
    total_inodes: int | None
    free_inodes: int | None


def read_mounts(root: str = "/", process: str = "self") -> list[Mount]:
    """List a process's mounts. The list is empty on systems other than Linux."""
    mounts = []
    for fields in _MOUNTINFO_LINE.findall(read_text(root, f"proc/{process}/mountinfo")):
        number, parent, device, folder, point, options, kind, source, shared_options = fields
        folder, point, source = map(_unescape, (folder, point, source))
        all_options = frozenset(f"{options},{shared_options}".split(","))
        mounts.append(Mount(int(number), int(parent), folder, point, kind, source, all_options, device))
    return mounts


def mount_holding(path: str, mounts: Iterable[Mount]) -> Mount | None:
    """Find the mount that holds the real `path`, ignoring mounts that a later mount hides."""
    ancestors = sorted((mount for mount in mounts if is_within(path, mount.point)), key=lambda m: len(m.point))
    ids = {mount.id for mount in ancestors}
    # Start at the outermost mount, and go down through the mounts that sit on one another.
    found = next((m for m in ancestors if m.parent_id not in ids - {m.id}), None)
    while found and (inner := next((m for m in ancestors if m.parent_id == found.id != m.id), None)):
        found = inner
    return found


def mount_at(path: str, device: int | None = None) -> Mount | None:
    """Find the mount that holds `path`, which need not exist. None on systems other than Linux.

    Its `device`, if known, also finds the mount of a deleted file.
    """
    if sys.platform != "linux":
        return None
    if other := _OTHER_ROOT.fullmatch(path := nearest_existing(path)):
        return mount_holding(other[2] or "/", read_mounts(process=other[1]))
    mounts, number = read_mounts(), device and f"{os.major(device)}:{os.minor(device)}"
    return next((mount for mount in mounts if mount.device == number), None) or mount_holding(path, mounts)


def in_memory(path: str) -> bool:
    """Whether a file at `path` would use memory and be lost on reboot."""
    mount = mount_at(path)
    return mount is not None and mount.in_memory


def is_within(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or is inside it. Both are absolute. /data2 is not inside /data."""
    path, folder = (os.path.normcase(name).replace(os.sep, "/") for name in (path, folder))
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def real_path(path: str) -> str:
    """`os.path.realpath`, except through links such as `/proc/PID/root`, whose text names a different place."""
    with suppress(OSError):
        existing = _nearest(os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path)
        if os.path.samefile(existing, os.path.realpath(existing)):
            return os.path.realpath(path)
    return os.path.abspath(path)


def nearest_existing(path: str) -> str:
    """Return the real path of `path` or, if it does not exist, of its nearest existing parent."""
    return _nearest(real_path(path))


def _nearest(path: str) -> str:
    while not os.path.exists(path) and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return path


def space_at(path: str) -> Space:
    """Measure the file system that holds `path`, which need not exist."""
    mount = path = nearest_existing(path)
    while not _is_mount_point(mount) and mount != os.path.dirname(mount):
        mount = os.path.dirname(mount)
    if sys.platform == "win32":
        import shutil

        usage = shutil.disk_usage(path)
        return Space(mount, usage.total, usage.free, None, None)
    info = os.statvfs(path)
    inodes = (info.f_files, info.f_favail) if info.f_files > 0 and info.f_favail >= 0 else (None, None)
    return Space(mount, info.f_blocks * info.f_frsize, info.f_bavail * info.f_frsize, *inodes)


def _is_mount_point(path: str) -> bool:
    if _OTHER_ROOT.fullmatch(path):  # `ismount` would resolve the parent's path in this process's root.
        return os.stat(path).st_dev != os.stat(os.path.dirname(path)).st_dev
    return os.path.ismount(path)


def _unescape(field: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 8)), field)
