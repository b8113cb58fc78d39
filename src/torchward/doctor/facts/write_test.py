"""Write a few kilobytes the way a save does, to a temporary file that is then discarded."""

import errno
import os
import sys
from contextlib import suppress
from dataclasses import replace

import psutil

from torchward.doctor.facts.folder import FolderFacts, read_folder
from torchward.host.limits import rlimit
from torchward.host.mounts import nearest_existing
from torchward.storage import tempfiles
from torchward.storage.files.commit import commit
from torchward.storage.sync import sync_file

# More than a file system keeps inside an inode, so that real blocks are needed.
TEST_WRITE_BYTES = 16 << 10

_FAT = frozenset({"vfat", "msdos", "fat", "fat32"})
_FAT_LARGEST_FILE = (4 << 30) - 1
_BEYOND_ANY_FILE = 1 << 62


class _DiscardFile(Exception):
    """Exits `commit` without publishing the file."""


def try_writing_in(path: str) -> FolderFacts:
    """Gather the facts of `path` with a real write. If it does not exist, write in its nearest parent."""
    folder = read_folder(path)
    kind = folder.type or _type_by_psutil(folder.space.mount)
    folder = replace(folder, type=kind, write_errno=None, largest_file=_FAT_LARGEST_FILE if kind in _FAT else None)
    try:
        with commit(tempfiles.temporary_path(nearest_existing(path))) as file:
            file.write(os.urandom(TEST_WRITE_BYTES)[: rlimit("FSIZE").soft])  # That limit has its own check.
            sync_file(file.fd)  # NFS reports a full disk or an exceeded quota only now.
            folder = replace(folder, largest_file=folder.largest_file or _largest_seekable_offset(file.fd))
            raise _DiscardFile
    except _DiscardFile:
        if folder.space.free_inodes == 0:  # The write worked, so this is a FUSE mount that counts no inodes.
            return replace(folder, space=replace(folder.space, total_inodes=None, free_inodes=None))
        return folder
    except OSError as error:
        return replace(folder, write_errno=error.errno or errno.EIO)


def _largest_seekable_offset(fd: int) -> int | None:
    """Find the file system's size limit. Linux refuses a seek past it, and a seek allocates nothing."""

    def can_seek(offset: int) -> bool:
        with suppress(OSError):
            return os.lseek(fd, offset, os.SEEK_SET) == offset
        return False

    reached, refused = 2 * TEST_WRITE_BYTES, _BEYOND_ANY_FILE
    if sys.platform != "linux" or can_seek(refused) or not can_seek(reached):
        return None
    while refused - reached > 1:
        middle = (reached + refused) // 2
        reached, refused = (middle, refused) if can_seek(middle) else (reached, middle)
    return reached


def _type_by_psutil(mount_point: str) -> str | None:
    return next((p.fstype.lower() for p in psutil.disk_partitions(all=True) if p.mountpoint == mount_point), None)
