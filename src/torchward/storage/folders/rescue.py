"""The rescue copy of a folder save that did not fit: every file of every rank, on another disk."""

import errno
import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from torchward.host.disks.mounts import is_within
from torchward.storage import places, syscalls
from torchward.storage.folders import copy_to, delete_tree, files_under, link_or_copy, move_file
from torchward.storage.full_disk import rescue


class FolderRescue:
    """One rank's private folder on the rescue disk.

    While the library is still writing, it takes the files that do not fit, and symlinks stand for them in the save.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._root: str | None = None
        self._short_path = ""
        self._fd: int | None = None

    def new_overflow_folder(self, needed: int, total: int) -> str:
        """Return an empty folder for `needed` bytes of a save of about `total`, or raise `OSError`."""
        self._open(needed, total)
        syscalls.mkdir(folder := os.path.join(self._short_path, os.urandom(4).hex()))
        return folder

    def is_overflow_link(self, path: str) -> bool:
        return self._root is not None and os.path.islink(path) and is_within(os.readlink(path), self._short_path)

    def collect(self, files: Mapping[str, str], total: int) -> str:
        """Copy this rank's `files`, given by name, into the private folder, and return that."""
        root = self._open(0, total)
        overflow = os.listdir(root)
        syscalls.mkdir(folder := os.path.join(root, os.path.basename(self._target)))
        for name, path in files.items():
            if is_within(source := os.path.realpath(path), os.path.realpath(root)):
                link_or_copy(source, os.path.join(folder, name))
            elif os.path.exists(path):
                copy_to(path, os.path.join(folder, name))
        for name in overflow:
            delete_tree(os.path.join(root, name))
        return root

    def keep(self, parts: list[str]) -> str:
        """Merge the results of `collect`, this rank's first, and return the path of the rescue copy."""
        for part in parts[1:]:
            for name in files_under(part):
                move_file(os.path.join(part, name), os.path.join(parts[0], name))
        return rescue.keep(parts[0], self._target)

    def close(self) -> None:
        """Delete whatever has not been kept."""
        if self._fd is not None:
            syscalls.close(self._fd)
        if self._root is not None:
            rescue.discard(self._root)

    def _open(self, needed: int, total: int) -> str:
        if self._root is None:
            self._root = next(rescue.new_folders(self._target, total), None)
            self._short_path = self._root or ""
            if self._root and sys.platform == "linux" and os.path.isdir(descriptors := f"/proc/{os.getpid()}/fd"):
                with suppress(OSError):  # A full disk accepts only short symlinks.
                    self._fd = syscalls.open(self._root, os.O_RDONLY)
                    self._short_path = f"{descriptors}/{self._fd}"
        if self._root is None or places.spare_room(self._root) < needed:
            raise OSError(errno.ENOSPC, "no other disk has room")
        return self._root
