"""Setting a suspect checkpoint aside: one rename, so that it stays whole and one `mv` brings it back."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress

from torchward.storage import syscalls
from torchward.storage.sync import sync_folder

_SUFFIX = ".set-aside"


def is_set_aside(name: str) -> bool:
    """Whether a search for checkpoints should pass over this file or folder."""
    return name.endswith(_SUFFIX)


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """`NAME.set-aside`, or the first of `NAME.2.set-aside` and so on that is not taken."""
    names = (f"{name}{f'.{number}' if number > 1 else ''}{_SUFFIX}" for number in itertools.count(1))
    return next(itertools.filterfalse(is_taken, names))


def set_aside(path: str, *, out_of: str | None = None) -> str:
    """Rename `path` to a hidden name that ends in `.set-aside`, and return that.

    A script that lists its folder sees hidden names too. So given the folder `out_of`, the checkpoint goes to a
    hidden folder beside that one, unless it is a mount point or its parent takes no new folder.
    """
    folder, name = os.path.split(path.rstrip(os.sep))
    if out_of is not None:
        parent, own_name = os.path.split(os.path.realpath(out_of))
        beside = os.path.join(parent, f".{own_name}{_SUFFIX}")
        try:
            with suppress(FileExistsError):
                syscalls.mkdir(beside)
            return _move(path, beside, name)
        except OSError:
            with suppress(OSError):
                syscalls.rmdir(beside)
    return _move(path, folder, f".{name}")


def _move(path: str, folder: str, name: str) -> str:
    destination = os.path.join(folder, free_name(name, lambda free: os.path.lexists(os.path.join(folder, free))))
    syscalls.rename(path, destination)
    with suppress(OSError):  # It has moved, and the caller must learn where.
        sync_folder(folder)
    return destination
