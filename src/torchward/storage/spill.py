"""Saving on another disk, and leaving a symlink where the file was meant to be.

Each spill gets a new folder. A script may rename its link (`last.tmp` to `step_5.pt`), so a name is never used twice.
"""

import os
import re
from contextlib import suppress

from torchward.storage import syscalls, tempfiles
from torchward.storage.sync import sync_file, sync_folder

# Short, because a full disk only takes a symlink that fits in its inode: 59 bytes on ext4, 127 on tmpfs.
_FOLDER = re.compile(r"tw-[0-9a-f]{6}")


def new_folder(spill_dir: str) -> str:
    os.makedirs(spill_dir, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            syscalls.mkdir(folder := os.path.join(spill_dir, f"tw-{os.urandom(3).hex()}"))
            return folder


def make_durable(folder: str) -> None:
    """The copies are about to take the place of older files."""
    for parent, _, names in os.walk(folder):
        for name in names:
            fd = syscalls.open(os.path.join(parent, name), os.O_RDWR)
            try:
                sync_file(fd)
            finally:
                syscalls.close(fd)
        sync_folder(parent)
    sync_folder(os.path.dirname(folder))


def link(copy: str, path: str) -> None:
    """Make `path` a symlink to `copy`, in one step. A copy that it led to before is deleted."""
    earlier = copy_behind(path, os.path.dirname(os.path.dirname(copy)))
    try:
        os.symlink(copy, path)
    except FileExistsError:
        os.symlink(copy, temporary := tempfiles.temporary_path(os.path.dirname(path)))
        try:
            syscalls.replace(temporary, path)
        except BaseException:
            with suppress(OSError):
                syscalls.unlink(temporary)
            raise
    sync_folder(os.path.dirname(path))
    if earlier is not None:
        release(earlier)


def copy_behind(path: str, spill_dir: str) -> str | None:
    """The spilled file that `path` is a link to, if it is one and the link has no other name that needs it."""
    try:
        if os.lstat(path).st_nlink > 1:
            return None
        copy = os.readlink(path)
    except OSError:
        return None
    parent, name = os.path.split(os.path.dirname(copy))
    return copy if parent == spill_dir and _FOLDER.fullmatch(name) and os.path.isfile(copy) else None


def release(copy: str) -> None:
    """Delete a spilled file whose link has been overwritten by a newer save."""
    with suppress(OSError):
        syscalls.unlink(copy)
        syscalls.rmdir(os.path.dirname(copy))
