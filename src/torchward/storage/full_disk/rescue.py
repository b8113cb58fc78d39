"""Rescue copies: when a save fails, its contents are written to a private folder on another disk.

There is one for each target, `rescued/<hash of the target's path>/<its name>`, until a newer save of it is complete.
"""

import functools
import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.storage import places, syscalls, tempfiles
from torchward.storage.sync import sync_folder, sync_tree

_FOLDER = "rescued"
_AMPLE = 2  # A place must be able to spare this many times the size of the copy.
_MOST_COPIES = 16  # For each process. A loop that catches the errors of 100,000 saves must not fill the other disk.

_kept: set[str] = set()


def new_folders(path: str, size: int) -> Iterator[str]:
    """Yield an empty folder in each place with ample room, best first. End each with `keep` or `discard`."""
    if len(_kept - {_key(path)}) >= _MOST_COPIES:
        debug("%s gets no rescue copy, because this process has made %d", path, _MOST_COPIES)
        return
    for root in places.with_room(places.for_rescue(), _FOLDER, _AMPLE * size, not_beside=path):
        with suppress(OSError):
            syscalls.mkdir(folder := tempfiles.temporary_path(root), 0o700)
            yield folder


def keep(folder: str, path: str) -> str:
    """Make the file or folder that was written in `folder` the rescue copy of `path`, and return where it is."""
    sync_tree(folder)
    (name,) = os.listdir(folder)
    release(path)
    syscalls.rename(folder, kept := os.path.join(os.path.dirname(folder), _key(path)))
    sync_folder(os.path.dirname(kept))
    _existing().add(kept)
    _kept.add(_key(path))
    return os.path.join(kept, name)


def discard(folder: str) -> None:
    syscalls.rmtree(folder, True)


def release(path: str) -> None:
    """Delete the rescue copy of `path`, if there is one. Call this only once a newer copy is complete."""
    if existing := _existing():
        _kept.discard(key := _key(path))
        for folder in [folder for folder in existing if os.path.basename(folder) == key]:
            existing.discard(folder)
            discard(folder)


def has_copy(path: str) -> bool:
    """Return whether any process has left a rescue copy of `path`."""
    return any(os.path.isdir(os.path.join(place, _FOLDER, _key(path))) for place in places.for_rescue())


def _key(path: str) -> str:
    folder, name = os.path.split(os.path.abspath(path))
    return hashlib.sha256(os.fsencode(os.path.join(os.path.realpath(folder), name))).hexdigest()[:12]


@functools.cache
def _existing() -> set[str]:
    """List the rescue copies once, so that an ordinary save pays nothing for them."""
    found: set[str] = set()
    for place in places.for_rescue():
        with suppress(OSError):
            if places.is_own(os.lstat(root := os.path.join(place, _FOLDER))):
                found.update(os.path.join(root, name) for name in os.listdir(root))
    return found
