"""Creating, moving and removing checkpoint folders, on a disk or in object storage.

On a disk, `FolderTransaction` saves them. A bucket renames no folder, whether it is mounted or reached by a URL, so
there a folder is uploaded in place, and holds a marker for as long as it is incomplete.
"""

import errno
import os
import time
from collections.abc import Collection
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.host.disks.file_systems import file_system_of
from torchward.storage import buckets, locations, quarantine, remote, syscalls, tempfiles
from torchward.storage.files.commit import commit, copy_file
from torchward.storage.files.target import Target, find_target
from torchward.storage.full_disk import spill
from torchward.storage.sync import sync_folder

UNFINISHED = ".torchward-unfinished"
UNFINISHED_WITHOUT_INDEX = ".torchward-begun"
"""The marker on a mount, which may not let it be deleted. The index is written last and removed first."""

_MARKERS = (UNFINISHED, UNFINISHED_WITHOUT_INDEX)
_INDEX = ".metadata"

# Earlier releases staged a folder under the first prefix, and renamed the one that it replaced to the second.
_NEW = ".torchward-new-"
_REPLACED = ".torchward-replaced-"
_REMOVED = ".torchward-removed-"


def make_folder(path: str) -> None:
    """Create `path` and its parents, durably."""
    if locations.is_url(path):
        remote.make_folder(path)
    elif not os.path.isdir(path := os.path.abspath(path)):
        parent = os.path.dirname(path)
        if not os.path.lexists(parent) and parent != path:
            make_folder(parent)
        try:
            syscalls.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        sync_folder(parent)


def is_in_bucket(path: str) -> bool:
    return locations.is_url(path) or file_system_of(path).is_bucket


def begin_upload(folder: str) -> frozenset[str]:
    """Prepare to upload a folder, and return the names that are there already.

    Of those, only the index may be overwritten, and only as the last step.
    """
    names = _names(folder)
    if not names:
        _mark(folder)
    return names


def finish_upload(folder: str, written: Collection[str]) -> None:
    """Remove all but the files `written`, and the marker last."""
    for name in sorted(_names(folder).difference(written), key=_MARKERS.__contains__):
        try:
            _delete(locations.entry(locations.join(folder, name)))
        except PermissionError:
            if name == UNFINISHED:
                raise


def discard_upload(folder: str) -> None:
    with suppress(OSError):
        if is_unfinished(folder):
            remove(folder)


def is_marked_unfinished(names: Collection[str]) -> bool:
    """Whether a folder with these names in it is being uploaded or removed."""
    return UNFINISHED in names or (UNFINISHED_WITHOUT_INDEX in names and _INDEX not in names)


def is_unfinished(folder: str) -> bool:
    """Whether a folder in a bucket is marked so, or is empty, as a real folder is after its marker has gone."""
    return not (names := _names(folder)) or is_marked_unfinished(names)


def remove(path: str) -> None:
    """Remove a file or a folder. A symlink is not followed, but a spilled copy behind it is deleted."""
    if not locations.is_url(path) and (os.path.islink(path) or not os.path.isdir(path)):
        delete_tree(path)
    elif is_in_bucket(path):
        if (entry := locations.entry(path)).is_folder and not is_unfinished(path):
            _mark(path)
        _delete(entry)
    else:
        doomed = os.path.join(os.path.dirname(path), f"{_REMOVED}{os.urandom(8).hex()}")
        syscalls.rename(path, doomed)
        sync_folder(os.path.dirname(path))
        delete_tree(doomed)


def set_aside(path: str) -> str:
    """Move a file or a folder to a hidden name that ends in `.set-aside`, and return that."""
    if not locations.is_url(path):
        return quarantine.set_aside(path)
    parent, _, name = path.rpartition("/")
    destination = locations.join(parent, quarantine.free_name(f".{name}", _names(parent).__contains__))
    _move_remote(locations.entry(path), destination)
    return destination


def sweep(folder: str) -> None:
    """Finish the removals that a killed job began. Only the job that holds the folder's lock may call this."""
    if locations.is_url(folder):
        with suppress(OSError):
            for entry in locations.entries(folder):
                if (
                    tempfiles.is_temporary(entry.name)
                    and time.time() - entry.modified > tempfiles.ABANDONED_AFTER_SECONDS
                ):
                    _delete(entry)
        return
    for name in os.listdir(folder):
        path = os.path.join(folder, name)
        if name.startswith(_REPLACED):
            original = os.path.join(folder, name.removeprefix(_REPLACED))
            if os.path.lexists(original):
                with suppress(OSError):
                    remove(path)
            else:
                syscalls.rename(path, original)
        elif name.startswith((_NEW, _REMOVED)):
            with suppress(OSError):
                delete_tree(path)


def files_under(folder: str) -> list[str]:
    """Return the relative path of every file and symlink under `folder`, which need not exist."""
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in (*files, *folders))
    return sorted(os.path.relpath(path, folder) for path in paths if os.path.islink(path) or not os.path.isdir(path))


def move_file(source: str, path: str, *, keep_source: bool = False) -> None:
    """Rename a file or a symlink to `path`. Where that fails, copy it, and delete `source` unless `keep_source`."""
    make_folder(os.path.dirname(path))
    try:
        syscalls.replace(source, path)
        return
    except OSError as error:
        debug("%s is copied, because it cannot be renamed: %s", source, error)
    if os.path.islink(source):
        spill.link(os.readlink(source), path)
    elif os.path.isfile(path) and not os.path.islink(path):
        copy_file(source, find_target(path))
    else:
        copy_to(source, path)
    if not keep_source:
        syscalls.unlink(source)


def copy_to(source: str, path: str) -> None:
    """Copy a file with its permissions, atomically and durably. A symlink at `path` is replaced."""
    make_folder(os.path.dirname(path))
    copy_file(source, Target(path, None, template=find_target(source)))


def link_or_copy(source: str, path: str) -> None:
    make_folder(os.path.dirname(path))
    try:
        syscalls.hard_link(source, path)
    except OSError:
        copy_to(source, path)


def sweep_temporary(folder: str) -> None:
    """Delete the temporary files of dead writers, and the private folder `NAME~` that such a file `NAME` may have."""
    tempfiles.sweep(folder, now=True)
    with suppress(OSError):
        for name in os.listdir(folder):
            owner = os.path.join(folder, name[:-1])
            if name.endswith("~") and tempfiles.is_temporary(name[:-1]) and not os.path.lexists(owner):
                syscalls.rmtree(f"{owner}~", True)


def delete_tree(path: str) -> None:
    """Delete a file or a folder, along with the spilled copies that its symlinks lead to."""
    if os.path.isdir(path) and not os.path.islink(path):
        for name in os.listdir(path):
            delete_tree(os.path.join(path, name))
        syscalls.rmdir(path)
    else:
        spilled = spill.copy_behind(path)
        if file_system_of(os.path.dirname(path)).keeps_trash:
            with suppress(OSError):
                syscalls.close(syscalls.open(path, os.O_WRONLY | os.O_TRUNC | getattr(os, "O_NOFOLLOW", 0)))
        syscalls.unlink(path)
        spill.release(spilled)


def _names(folder: str) -> frozenset[str]:
    try:
        return frozenset(entry.name for entry in locations.entries(folder))
    except FileNotFoundError:
        return frozenset()


def _mark(folder: str) -> None:
    make_folder(folder)
    if locations.is_url(folder):
        with remote.upload(locations.join(folder, UNFINISHED)) as file:
            file.write(b"This folder is being written or removed. It is not a checkpoint.\n")
    elif not os.path.exists(marker := os.path.join(folder, UNFINISHED_WITHOUT_INDEX)):
        with commit(marker, in_place=True) as temp:
            temp.write(b"Without its .metadata, this folder is being written or removed, and is not a checkpoint.\n")


def _delete(entry: locations.Entry) -> None:
    """Delete in a bucket: a folder's index first, and its marker last."""
    is_url = locations.is_url(entry.path)
    if not entry.is_folder or os.path.islink(entry.path):
        (remote.remove_file if is_url else delete_tree)(entry.path)
        return
    for inner in sorted(locations.entries(entry.path), key=lambda each: (each.name in _MARKERS, each.name != _INDEX)):
        _delete(inner)
    (remote.remove_empty_folder if is_url else buckets.remove_empty_folder)(entry.path)


def _move_remote(entry: locations.Entry, destination: str) -> None:
    if not entry.is_folder:
        remote.move_file(entry.path, destination)
        return
    remote.make_folder(destination)
    for inner in locations.entries(entry.path):
        _move_remote(inner, locations.join(destination, inner.name))
    remote.remove_empty_folder(entry.path)
