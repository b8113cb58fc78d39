"""Setting a checkpoint aside under a hidden name, from which one `mv` brings it back."""

import errno
import itertools
import os
from collections.abc import Callable
from contextlib import suppress

from torchward.host.disks.file_systems import file_system_of
from torchward.host.disks.mounts import space_at
from torchward.storage import buckets, places, syscalls
from torchward.storage.files.commit import copy_file
from torchward.storage.files.target import Target, find_target
from torchward.storage.sync import sync_folder

_SUFFIX = ".set-aside"


def is_set_aside(name: str) -> bool:
    """Whether a search for checkpoints should pass over this file or folder."""
    return name.endswith(_SUFFIX)


def free_name(name: str, is_taken: Callable[[str], bool]) -> str:
    """Return the first of `NAME.set-aside`, `NAME.2.set-aside` and so on that is not taken."""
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


def _free_path(folder: str, name: str) -> str:
    return os.path.join(folder, free_name(name, lambda free: os.path.lexists(os.path.join(folder, free))))


def _move(path: str, folder: str, name: str) -> str:
    destination = _free_path(folder, name)
    if not file_system_of(path).is_bucket:
        syscalls.rename(path, destination)
    elif buckets.lacks_rename(folder) and not buckets.rights_in(os.path.dirname(path)).delete:
        raise PermissionError(errno.EPERM, "this mount can neither rename nor delete", path)
    else:
        _move_in_bucket(path, destination)
    with suppress(OSError):  # It has moved, and the caller must learn where.
        sync_folder(folder)
    return destination


def _move_in_bucket(path: str, destination: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        syscalls.mkdir(destination)
        for name in os.listdir(path):
            _move_in_bucket(os.path.join(path, name), os.path.join(destination, name))
        buckets.remove_empty_folder(path)
    elif buckets.lacks_rename(os.path.dirname(path)):
        copy_file(path, Target(destination, None), in_place=True)
        syscalls.unlink(path)
    else:
        syscalls.rename(path, destination)


def keep_copy(path: str, *, named_after: str | None = None, independent: bool = False) -> str:
    """Give a file or folder a second, hidden name that ends in `.set-aside`, and return that.

    Args:
        path: What to keep. It stays where it is.
        named_after: The path that the copy is named after and placed beside, if that is not `path`.
        independent: Make a real copy and not a hard link, because `path` is about to be written in place.

    Raises:
        OSError: No place has room for it.
    """
    folder, name = os.path.split(named_after or path)
    if not independent:
        with suppress(OSError):
            syscalls.hard_link(path, kept := _free_path(folder, f".{name}"))
            return kept
    tree = [os.path.join(parent, file) for parent, _, files in os.walk(path) for file in files] or [path]
    size = sum(map(os.path.getsize, tree))
    beside = [folder] if space_at(folder).free >= 2 * size else []
    for place in itertools.chain(beside, places.with_room(places.for_rescue(), "kept", size)):
        kept = _free_path(place, f".{name}")
        try:
            for file in tree:
                copy = os.path.normpath(os.path.join(kept, os.path.relpath(file, path)))
                syscalls.makedirs(os.path.dirname(copy), 0o777, True)
                copy_file(file, Target(copy, None, template=find_target(file)))
            return kept
        except OSError:
            syscalls.rmtree(kept, True)
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
