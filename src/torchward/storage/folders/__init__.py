"""Creating, moving and removing checkpoint folders, on a disk or in object storage.

On a disk, `folder_transaction` saves them. Object storage has no rename, so there a folder is uploaded in place, and
holds the file `UNFINISHED` for as long as it is incomplete.
"""

import errno
import os
from collections.abc import Collection
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.storage import locations, quarantine, remote, syscalls, tempfiles
from torchward.storage.files.commit import copy_file
from torchward.storage.files.target import Target, find_target
from torchward.storage.full_disk import spill
from torchward.storage.sync import sync_folder

UNFINISHED = ".torchward-unfinished"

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


def begin_upload(url: str) -> frozenset[str]:
    """Prepare to upload a folder, and return the names of the complete checkpoint that it replaces, if any.

    Of those, only the index may be overwritten, and only as the last step.
    """
    names = _names(url)
    if names and UNFINISHED not in names:
        return names
    _mark_unfinished(url)
    return frozenset()


def finish_upload(url: str, written: Collection[str]) -> None:
    """Remove all but the files `written`, and the marker last."""
    for name in sorted(_names(url).difference(written), key=UNFINISHED.__eq__):
        remote.remove_file(locations.join(url, name))


def discard_upload(url: str) -> None:
    with suppress(OSError):
        if is_unfinished(url):
            remove(url)


def is_unfinished(folder: str) -> bool:
    try:
        locations.entry(locations.join(folder, UNFINISHED))
    except FileNotFoundError:
        return False
    return True


def remove(path: str) -> None:
    """Remove a file or a folder. A symlink is not followed, but a spilled copy behind it is deleted."""
    if locations.is_url(path):
        if locations.entry(path).is_folder:
            _mark_unfinished(path)
        _delete_remote(locations.entry(path))
    elif os.path.isdir(path) and not os.path.islink(path):
        doomed = os.path.join(os.path.dirname(path), f"{_REMOVED}{os.urandom(8).hex()}")
        syscalls.rename(path, doomed)
        sync_folder(os.path.dirname(path))
        delete_tree(doomed)
    else:
        delete_tree(path)


def set_aside(path: str) -> str:
    """Move a file or a folder to a hidden name that ends in `.set-aside`, and return that."""
    if not locations.is_url(path):
        return quarantine.set_aside(path)
    parent, _, name = path.rpartition("/")
    destination = locations.join(parent, quarantine.free_name(f".{name}", _names(parent).__contains__))
    _copy_remote(locations.entry(path), destination)
    remove(path)
    return destination


def sweep(folder: str) -> None:
    """Finish the removals that a killed job began. Only the job that holds the folder's lock may call this."""
    if locations.is_url(folder):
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
    tempfiles.sweep(folder)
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
        syscalls.unlink(path)
        spill.release(spilled)


def _names(url: str) -> frozenset[str]:
    try:
        return frozenset(entry.name for entry in locations.entries(url))
    except FileNotFoundError:
        return frozenset()


def _mark_unfinished(url: str) -> None:
    remote.make_folder(url)
    with remote.upload(locations.join(url, UNFINISHED)) as file:
        file.write(b"This folder is being written or removed. It is not a checkpoint.\n")


def _delete_remote(entry: locations.Entry) -> None:
    if not entry.is_folder:
        remote.remove_file(entry.path)
        return
    for inner in sorted(locations.entries(entry.path), key=lambda inner: inner.name == UNFINISHED):
        _delete_remote(inner)
    remote.remove_empty_folder(entry.path)


def _copy_remote(entry: locations.Entry, destination: str) -> None:
    if not entry.is_folder:
        remote.copy_file(entry.path, destination)
        return
    remote.make_folder(destination)
    for inner in locations.entries(entry.path):
        _copy_remote(inner, locations.join(destination, inner.name))
