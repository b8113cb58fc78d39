"""The file that a save is about to replace: where it really is, and whether a new file can stand in for it."""

import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`path` is absolute, with a final symlink followed. `old` describes the file that is there, if any."""

    path: str
    old: os.stat_result | None

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def is_special(self) -> bool:
        """A device, a pipe, a folder, or a deleted file that is named through `/proc`: nothing to replace."""
        return self.old is not None and (not stat.S_ISREG(self.old.st_mode) or self.old.st_nlink == 0)

    @property
    def is_shared(self) -> bool:
        """Whether a hard link, or a descriptor of this process, would be left with the old bytes after a rename."""
        return self.old is not None and (self.old.st_nlink > 1 or _held_open(self.old))


def find_target(path: str) -> Target:
    if not os.path.isabs(path):
        path = os.path.join(os.getcwd(), path)  # Not abspath: `link/..` is not the folder that holds `link`.
    try:
        old = os.lstat(path)
    except FileNotFoundError:
        return Target(path, None)
    if not stat.S_ISLNK(old.st_mode):
        return Target(path, old)
    try:
        target = Target(path, os.stat(path))
    except FileNotFoundError:
        return Target(os.path.realpath(path), None)
    return target if target.is_special else Target(os.path.realpath(path), target.old)


def copy_attributes(target: Target, fd: int) -> bool:
    """Give a new file the old one's owner, mode and access list. False if the owner cannot be kept."""
    if target.old is None or sys.platform == "win32":
        return True
    new = os.fstat(fd)
    if (new.st_uid, new.st_gid) != (target.old.st_uid, target.old.st_gid):
        try:
            os.fchown(fd, target.old.st_uid, target.old.st_gid)
        except OSError:
            return False
    with suppress(OSError):  # FAT and most object-store mounts have no modes.
        os.fchmod(fd, stat.S_IMODE(target.old.st_mode))
    if sys.platform == "linux":
        with suppress(OSError):
            for name in os.listxattr(target.path):
                with suppress(OSError):
                    os.setxattr(fd, name, os.getxattr(target.path, name))
    return True


def _held_open(file: os.stat_result) -> bool:
    try:
        descriptors = os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    except OSError:  # Windows, where renaming over an open file fails and so leads to the same choice.
        return False
    for name in descriptors:
        try:
            if os.path.samestat(os.fstat(int(name)), file):
                return True
        except OSError:
            continue
    return False
