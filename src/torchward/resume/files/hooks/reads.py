"""Looking at files and listing folders while the job catches up."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torchward.resume.files.hooks.state import call_at, job_path, readable, require, state
from torchward.resume.files.scope import unguarded


def reader(follow: bool) -> Callable[..., Any]:
    def read(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is not None:
            return original(path, *arguments, **options)
        location = readable(path, follow=options.get("follow_symlinks", follow))
        return call_at(original, path, location, *arguments, **options)

    return read


def _listing(path: Any) -> list[Any] | None:
    """Return the names in a folder, or None if the overlay has nothing to do with it."""
    if state.overlay is None or (absolute := job_path(path, follow=True)) is None:
        return None
    with unguarded:
        if (overlay := state.overlay) is None or overlay.is_untouched(absolute):
            return None
        require(absolute, path)
        names = call_at(overlay.names_in, path, absolute)
    return [os.fsencode(name) for name in names] if isinstance(os.fspath(path), bytes) else names


def listdir(original: Any, path: Any = None) -> Any:
    names = _listing("." if path is None else path)
    return original(path) if names is None else names


def scandir(original: Any, path: Any = None) -> Any:
    names = _listing(folder := "." if path is None else path)
    return original(path) if names is None else _Entries([_Entry(os.fspath(folder), name) for name in names])


class _Entry:
    """An `os.DirEntry`, which cannot be constructed."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Entries(AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __exit__ = close


def hook_safetensors(module: Any) -> None:
    """safetensors opens files from Rust."""
    original = module.safe_open

    class safe_open:  # A class, since the original is used in annotations.
        def __new__(cls, filename: Any, *arguments: Any, **options: Any) -> Any:
            return original(readable(filename, follow=True, see_hidden=True) or filename, *arguments, **options)

    module.safe_open = safe_open


def hook_torch(torch: Any) -> None:
    """`torch.load(mmap=True)` maps the file from C++."""
    if (storage := getattr(torch, "UntypedStorage", None)) is not None:
        original = storage.from_file

        def from_file(filename: Any, *arguments: Any, **options: Any) -> Any:
            return original(readable(filename, follow=True, see_hidden=True) or filename, *arguments, **options)

        storage.from_file = staticmethod(from_file)
