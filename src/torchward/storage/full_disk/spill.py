"""Saving on another disk, and leaving a symlink where the file was meant to be.

Each spill gets a new folder. A script may rename its link (`last.tmp` to `step_5.pt`), so a name is never used twice.
"""

import os
import re
from contextlib import suppress

from torchward.storage import policy, syscalls, tempfiles
from torchward.storage.sync import sync_folder

# Short, because a full disk only takes a symlink that fits in its inode: 59 bytes on ext4, 127 on tmpfs.
_FOLDER = re.compile(r"tw-[0-9a-f]{6}")


def new_folder(spill_dir: str) -> str:
    syscalls.makedirs(spill_dir, 0o777, True)
    while True:
        with suppress(FileExistsError):
            syscalls.mkdir(folder := os.path.join(spill_dir, f"tw-{os.urandom(3).hex()}"))
            return folder


def link(copy: str, path: str) -> None:
    """Atomically make `path` a symlink to `copy`. A spilled copy that it led to before is deleted."""
    earlier = copy_behind(path)
    try:
        syscalls.symlink(copy, path)
    except FileExistsError:
        syscalls.symlink(copy, temporary := tempfiles.temporary_path(os.path.dirname(path)))
        try:
            syscalls.replace(temporary, path)
        except BaseException:
            with suppress(OSError):
                syscalls.unlink(temporary)
            raise
    sync_folder(os.path.dirname(path))
    release(earlier)


def copy_behind(path: str) -> str | None:
    """Return the spilled file that `path` is a link to, unless the link has another name that still needs it."""
    try:
        if (spill_dir := policy.current().spill_dir) is None or os.lstat(path).st_nlink > 1:
            return None
        copy = os.readlink(path)
    except OSError:
        return None
    parent, name = os.path.split(os.path.dirname(copy))
    return copy if parent == spill_dir and _FOLDER.fullmatch(name) and os.path.isfile(copy) else None


def release(copy: str | None) -> None:
    """Delete a result of `copy_behind`, once its link has been replaced or removed."""
    if copy is not None:
        with suppress(OSError):
            syscalls.unlink(copy)
            syscalls.rmdir(os.path.dirname(copy))
