"""Every call that changes a disk. All of torchward goes through these names, so tests can fail each in turn."""

import errno
import functools
import os
import sys
import time
from collections.abc import Callable
from os import close, ftruncate, makedirs, mkdir, open, rmdir, symlink, unlink, write
from shutil import rmtree

__all__ = [
    "REFUSED",
    "UNSUPPORTED",
    "close",
    "copy_times",
    "exchange",
    "fallocate",
    "fchmod",
    "fchown",
    "fsync",
    "ftruncate",
    "hard_link",
    "link",
    "makedirs",
    "mkdir",
    "open",
    "pwrite",
    "removexattr",
    "rename",
    "replace",
    "rmdir",
    "rmtree",
    "setxattr",
    "symlink",
    "unlink",
    "write",
]

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
"""How file systems say that they lack a feature."""

REFUSED = UNSUPPORTED | {errno.EPERM, errno.EACCES}
"""Some say that it is not permitted instead."""

_HELD_OPEN = (5, 32, 33)  # Windows: access denied, a sharing violation, a lock violation.
_PATIENCE_SECONDS = 5.0


def rename(source: str, path: str) -> None:
    _when_let_go(os.rename, source, path)


def replace(source: str, path: str) -> None:
    _when_let_go(os.replace, source, path)


def _when_let_go(move: Callable[[str, str], None], source: str, path: str) -> None:
    """Windows renames no file that is open, and a virus scanner or an indexer opens each new one for a moment."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return move(source, path)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _HELD_OPEN or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


if sys.platform == "win32":

    def _unsupported(*arguments: object) -> int:
        raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))

    pwrite = fchown = fchmod = _unsupported
else:
    from os import fchmod, fchown, pwrite


def setxattr(fd: int, name: str, value: bytes) -> None:
    if sys.platform == "linux":
        os.setxattr(fd, name, value)


def removexattr(fd: int, name: str) -> None:
    if sys.platform == "linux":
        os.removexattr(fd, name)


def copy_times(source: os.stat_result, path: str) -> None:
    os.utime(path, ns=(source.st_atime_ns, source.st_mtime_ns))


def hard_link(source: str, path: str) -> None:
    os.link(source, path, follow_symlinks=sys.platform == "win32")  # It has no other way.


def exchange(one: str, other: str) -> None:
    """Swap two paths atomically, with renameat2(2)."""
    import ctypes

    sys.audit("os.rename", one, other, -1, -1)
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None
    if call is None or call(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE):
        code = errno.ENOSYS if call is None else ctypes.get_errno()
        raise OSError(code, os.strerror(code), one, None, other)


def link(fd: int, path: str) -> None:
    """Give a name to a file that was opened with `O_TMPFILE`."""
    # Without a folder descriptor, Python before 3.13 calls link(2), which does not follow the link in /proc.
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd, follow_symlinks=True)


def fsync(fd: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # Plain fsync stops at the drive's cache.
        except OSError as error:
            if error.errno not in UNSUPPORTED | {errno.ENOTTY}:
                raise
        else:
            return
    os.fsync(fd)


def fallocate(fd: int, size: int) -> None:
    """fallocate(2). Where a file system lacks it, `os.posix_fallocate` would write to every block, not fail."""
    while (code := _libc_fallocate()(fd, size)) == errno.EINTR:
        pass
    if code:
        raise OSError(code, os.strerror(code))


@functools.cache
def _libc_fallocate() -> Callable[[int, int], int]:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return lambda fd, size: errno.ENOTSUP
    import ctypes

    call = ctypes.CDLL(None, use_errno=True).fallocate
    call.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    return lambda fd, size: ctypes.get_errno() if call(fd, 0, 0, size) else 0
