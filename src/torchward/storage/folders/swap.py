"""Replacing an existing folder in one step, with `renameat2(RENAME_EXCHANGE)`, and keeping its other files."""

import glob
import itertools
import os
import sys
from collections.abc import Collection
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.host.disks.mounts import is_within
from torchward.storage import places, syscalls
from torchward.storage.files.target import copy_attributes, find_target
from torchward.storage.folders import files_under, move_file
from torchward.storage.sync import sync_folder

_MOST_FILES = 2000  # A folder with more holds a data set or a project, and linking it all would be slow.


def swap(staging: str, target: str, removed: Collection[str], *, with_subfolders: bool) -> bool:
    """Exchange `staging` with `target`, after hard-linking into it every old file that is not replaced or `removed`.

    Returns False, with `target` unchanged, where that cannot be done or could disturb a program. Unrelated subfolders
    rule it out unless `with_subfolders`, since they would be replaced by copies.
    """
    linked: dict[str, int] = {}
    try:
        if (reason := _obstacle(staging, target, with_subfolders)) is not None:
            debug("%s is replaced file by file, because %s", target, reason)
            return False
        settled = {*files_under(staging), *removed}
        for parent, _, _ in os.walk(target):
            syscalls.makedirs(
                twin := os.path.normpath(os.path.join(staging, os.path.relpath(parent, target))), 0o777, True
            )
            copy_permissions(parent, twin)
        for name in set(files_under(target)) - settled:
            syscalls.hard_link(os.path.join(target, name), os.path.join(staging, name))
            linked[name] = os.lstat(os.path.join(staging, name)).st_ino
        for parent, _, _ in os.walk(staging):
            sync_folder(parent)
        syscalls.exchange(staging, target)
    except OSError as error:  # NFS, Lustre and most FUSE mounts cannot exchange.
        debug("%s is replaced file by file: %s", target, error)
        for name in linked:
            syscalls.unlink(os.path.join(staging, name))
        return False
    for name in set(files_under(staging)) - settled:
        if os.lstat(path := os.path.join(staging, name)).st_ino != linked.get(name):  # Written a moment ago.
            move_file(path, os.path.join(target, name))
    return True


def copy_permissions(source: str, path: str) -> None:
    """Give the file or folder `path` the owner, mode and ACLs of `source`, as far as this user may."""
    with suppress(OSError):
        fd = syscalls.open(path, os.O_RDONLY)
        try:
            copy_attributes(find_target(source), fd)
        finally:
            syscalls.close(fd)


def _obstacle(staging: str, target: str, with_subfolders: bool) -> str | None:
    if sys.platform != "linux" or is_within(staging, target):
        return "it cannot be renamed"
    counts = itertools.accumulate(1 + len(names) for _, _, names in os.walk(target))
    if any(count > _MOST_FILES for count in counts):
        return "it holds too many files"
    for parent, _, _ in os.walk(target):
        if not places.is_own(os.stat(parent)) or os.path.ismount(parent):
            return f"{parent} is a mount point, or belongs to another user"
        if not with_subfolders and not os.path.isdir(os.path.join(staging, os.path.relpath(parent, target))):
            return f"{parent} is not a part of the save"
    for link in glob.glob("/proc/[0-9]*/cwd"):
        with suppress(OSError):
            if is_within(os.readlink(link), target):
                return "it is the working folder of a process"
    return None
