"""Getting bytes, space and names onto the disk, as far as its file system allows."""

import errno
import os

from torchward.storage import syscalls


def write_all(fd: int, data: bytes | memoryview) -> None:
    """Write all of `data`. One write(2) takes at most 2 GiB, and less on a disk that is nearly full."""
    view = memoryview(data).cast("B")
    while view:
        view = view[syscalls.write(fd, view) :]


def reserve(fd: int, size: int) -> bool:
    """Grow the file to `size` allocated bytes, or raise. False where the file system cannot reserve space."""
    try:
        syscalls.fallocate(fd, size)
    except OSError as error:
        if error.errno in syscalls.UNSUPPORTED | {errno.ENODEV, errno.EPERM}:
            return False
        raise
    return True


def sync_file(fd: int) -> None:
    """Never retried: after a failed fsync the kernel has dropped the data, and a second one reports success."""
    try:
        syscalls.fsync(fd)
    except OSError as error:
        if error.errno not in syscalls.UNSUPPORTED:
            raise


def sync_folder(folder: str) -> None:
    """Make the names in `folder` durable."""
    try:
        fd = syscalls.open(folder or ".", os.O_RDONLY)
    except PermissionError:  # Windows opens no folder, and elsewhere one may be writable but not readable.
        return
    try:
        sync_file(fd)
    finally:
        syscalls.close(fd)
