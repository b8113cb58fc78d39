"""The file that a save is about to replace: where it really is, and whether a new file can take its place."""

import errno
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass

from torchward.host.disks.mappings import is_mapped
from torchward.storage import syscalls

_WINDOWS_DESCRIPTORS = 512
_ACL = "system.posix_acl_access"
_NO_ATTRIBUTES = syscalls.UNSUPPORTED | {errno.EPERM, errno.EACCES, getattr(errno, "ENODATA", errno.EINVAL)}


@dataclass(frozen=True)
class Target:
    """Where a file will be saved.

    Attributes:
        path: The absolute path, with a final symlink followed.
        old: The file that is there now, if any.
        template: Another file, whose owner and permissions a new file at `path` should get.
    """

    path: str
    old: os.stat_result | None
    template: "Target | None" = None

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)

    @property
    def is_special(self) -> bool:
        """Whether this is a device, a pipe, a folder, or a deleted file that is named through `/proc`."""
        return self.old is not None and (not stat.S_ISREG(self.old.st_mode) or self.old.st_nlink == 0)

    @property
    def is_shared(self) -> bool:
        """Whether a rename would disconnect a hard link, or a writable descriptor of this process.

        `NamedTemporaryFile` is the usual case of the second: the script saves to its name and reads the descriptor.
        """
        return self.old is not None and (self.old.st_nlink > 1 or _is_open_for_writing(self.old))

    @property
    def is_mapped(self) -> bool:
        """Whether this process has the file mapped, as it does for tensors loaded with `mmap=True`."""
        return self.old is not None and is_mapped(self.old)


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


def copy_attributes(source: Target, fd: int) -> bool:
    """Give a new file the owner, mode and ACL of `source`. Return False if they could not all be copied."""
    if source.old is None or sys.platform == "win32":
        return True
    exact = True
    new = os.fstat(fd)
    if (new.st_uid, new.st_gid) != (source.old.st_uid, source.old.st_gid):
        try:
            syscalls.fchown(fd, source.old.st_uid, source.old.st_gid)
        except OSError:
            exact = False
    try:
        if _ACL in _extended_attributes(fd):  # Inherited from the folder's default ACL.
            syscalls.removexattr(fd, _ACL)
        syscalls.fchmod(fd, stat.S_IMODE(source.old.st_mode))
    except OSError as error:
        if error.errno not in _NO_ATTRIBUTES:  # FAT and most object-store mounts have no modes.
            raise
    if sys.platform == "linux":
        for name in _extended_attributes(source.path):
            try:
                syscalls.setxattr(fd, name, os.getxattr(source.path, name))
            except OSError:
                exact = exact and name != _ACL
    return exact


def _extended_attributes(file: int | str) -> list[str]:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.listxattr(file)
    return []


def _is_open_for_writing(file: os.stat_result) -> bool:
    if sys.platform == "win32":  # There, even a descriptor for reading would make a rename wait in vain.
        for fd in range(_WINDOWS_DESCRIPTORS):
            with suppress(OSError):
                if os.path.samestat(os.fstat(fd), file):
                    return True
        return False
    import fcntl

    descriptors: list[str] = []
    with suppress(OSError):
        descriptors = os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    for fd in map(int, descriptors):
        with suppress(OSError):
            if os.path.samestat(os.fstat(fd), file) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                return True
    return False
