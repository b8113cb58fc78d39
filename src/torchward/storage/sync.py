"""Getting bytes, space and names onto the disk, as far as its file system allows."""

import errno
import os
from typing import BinaryIO

from torchward.storage import syscalls

COPY_CHUNK = 8 << 20


def write_all(fd: int, data: bytes | memoryview) -> None:
    """Write all of `data`. One write(2) takes at most 2 GiB, and less on a disk that is nearly full."""
    view = memoryview(data).cast("B")
    while view:
        view = view[syscalls.write(fd, view) :]


def copy_into(fd: int, source: BinaryIO) -> None:
    """Write the rest of `source` to `fd`."""
    while chunk := source.read(COPY_CHUNK):
        write_all(fd, chunk)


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


def sync_tree(folder: str) -> None:
    """Make `folder` and everything under it durable."""
    for parent, _, names in os.walk(folder):
        for name in names:
            fd = syscalls.open(os.path.join(parent, name), os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                sync_file(fd)
            finally:
                syscalls.close(fd)
        sync_folder(parent)
    sync_folder(os.path.dirname(folder))
