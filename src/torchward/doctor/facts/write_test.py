"""Try the steps of a save, on temporary files that are then discarded."""

import errno
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import psutil

from torchward.doctor.facts.folder import Abilities, FolderFacts, read_folder
from torchward.host.disks.mounts import nearest_existing
from torchward.host.limits import rlimit
from torchward.storage import buckets, syscalls, tempfiles
from torchward.storage.claims import claim
from torchward.storage.files.commit import scratch_file
from torchward.storage.sync import sync_file

# More than a file system keeps inside an inode, so that real blocks are needed.
TEST_WRITE_BYTES = 16 << 10

_FAT = frozenset({"vfat", "msdos", "fat", "fat32"})
_FAT_LARGEST_FILE = (4 << 30) - 1
_BEYOND_ANY_FILE = 1 << 62


def try_writing_in(path: str) -> FolderFacts:
    """Gather the facts of `path` with a real write. If it does not exist, write in its nearest parent."""
    folder, nearest = read_folder(path), nearest_existing(path)
    kind = folder.type or _type_by_psutil(folder.space.mount)
    folder = replace(folder, type=kind, write_errno=None, largest_file=_FAT_LARGEST_FILE if kind in _FAT else None)
    try:
        if buckets.lacks_rename(nearest):  # A temporary file might stay there for ever.
            buckets.rights_in(nearest)
        else:
            with scratch_file(nearest) as file:
                file.write(os.urandom(TEST_WRITE_BYTES)[: rlimit("FSIZE").soft])  # That limit has its own check.
                sync_file(file.fd)  # NFS reports a full disk or an exceeded quota only now.
                folder = replace(folder, largest_file=folder.largest_file or _largest_seekable_offset(file.fd))
    except OSError as error:
        return replace(folder, write_errno=error.errno or errno.EIO)
    if folder.space.free_inodes == 0:  # The write worked, so this is a FUSE mount that counts no inodes.
        return replace(folder, space=replace(folder.space, total_inodes=None, free_inodes=None))
    return folder


def try_saving_in(path: str) -> Abilities:
    """Try the other steps of a save, on empty files, in a folder that can be written."""
    if buckets.lacks_rename(folder := nearest_existing(path)):
        return Abilities(False, *buckets.rights_in(folder))
    old, new = tempfiles.temporary_path(folder), tempfiles.temporary_path(folder)
    try:
        for name in (old, new):
            _open(name, os.O_CREAT)
        return Abilities(
            lock=_works(_open, old, os.O_TRUNC, claim),
            overwrite=_works(_open, old, os.O_TRUNC),
            rename=_works(syscalls.replace, new, old),
            delete=_works(syscalls.unlink, old),
        )
    finally:
        for name in (old, new):
            with suppress(OSError):
                syscalls.unlink(name)


def _open(path: str, flag: int, use: Callable[[int], object] = bool) -> None:
    fd = syscalls.open(path, os.O_WRONLY | flag, 0o600)
    try:
        use(fd)
    finally:
        syscalls.close(fd)


def _works(step: Callable[..., object], *arguments: object) -> bool:
    try:
        step(*arguments)
    except OSError as error:
        if error.errno not in syscalls.REFUSED | {errno.ENOLCK}:
            raise
        return False
    return True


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
    with suppress(Exception):  # It asks every drive, and one that is not ready can make it raise.
        return next((p.fstype.lower() for p in psutil.disk_partitions(all=True) if p.mountpoint == mount_point), None)
    return None
