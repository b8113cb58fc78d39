"""Keeping a file's old contents under a hidden name while a script rewrites it through its own file object."""

import os
import sys
from contextlib import suppress
from typing import BinaryIO

from torchward.findings.debug import debug
from torchward.host.disks import writers
from torchward.host.disks.file_systems import file_system_of
from torchward.host.disks.mounts import space_at
from torchward.storage import buckets, journal, places, syscalls, tempfiles
from torchward.storage.files.commit import COPY_IN, copy_file
from torchward.storage.files.target import Target, copy_attributes, find_target
from torchward.storage.full_disk import spill
from torchward.storage.journal import JournalEntry, PendingWrite
from torchward.storage.sync import COPY_CHUNK, sync_folder

BACKUP = "backup"
SERIALIZER_BACKUP = "serializer-backup"
WORKER_BACKUP = "worker-backup"
"""The kinds of journal entry whose copy is the old file: in general, where a known serializer opened the new one, and
where a pool's worker did. Pools kill their idle workers, so a worker's empty file may be a right result."""

SYNC_ABOVE_BYTES = 1 << 20
_RENAME_ABOVE_BYTES = 16 << 20  # A smaller file is copied, so that it keeps its inode whoever is watching it.
_SLACK = 64 << 10


def make(
    target: Target, kind: str, *, out_of_sight: bool = False, opened: BinaryIO | None = None
) -> JournalEntry | None:
    """Back up `target`, which is about to be truncated. Return None if no place has room.

    The backup stays beside the file only if the new contents fit there too, since some writers cannot be retried.
    With `out_of_sight` a private folder comes first, for a file whose writer may list or archive its own folder.
    Given the file as `opened`, this neither opens nor closes it, which would end the process's `lockf` locks on it.
    """
    assert target.old is not None
    size, space = target.old.st_size, space_at(target.path)
    free = space.free - _SLACK if space.total else sys.maxsize
    # On a bucket's mount, a second file would be an upload that may not be deletable.
    if (out_of_sight or file_system_of(target.path).is_bucket) and (
        entry := _elsewhere(target, target.path, kind, opened, any_disk=free >= 2 * size)
    ):
        return entry
    if buckets.lacks_rename(target.folder):
        return None
    tempfiles.sweep(target.folder)
    if size > _RENAME_ABOVE_BYTES and free >= size and opened is None and (entry := _by_rename(target, kind)):
        return entry
    if free >= size and (entry := _by_copy(target, target.path, target.folder, kind, opened)):
        return entry
    return _elsewhere(target, target.path, kind, opened)


def is_beside(entry: JournalEntry) -> bool:
    return os.path.dirname(entry.write.copy) == os.path.dirname(entry.write.target)


def copy_elsewhere(entry: JournalEntry) -> JournalEntry | None:
    """Make a second backup on another disk, so that the first can give up its space."""
    return _elsewhere(find_target(entry.write.copy), entry.write.target, entry.write.kind)


def drop(entry: JournalEntry) -> None:
    with suppress(OSError):
        syscalls.unlink(entry.write.copy)
    entry.remove()


def put_back(entry: JournalEntry) -> None:
    """Make the entry's copy the contents of its target, and remove the entry. If this raises, both remain."""
    path, copy = entry.write.target, entry.write.copy
    spilled = spill.copy_behind(path)
    target = find_target(path)
    if not (is_beside(entry) and not target.is_shared and _rename(copy, path)):
        if is_gone := spilled or not buckets.can_write(path):
            syscalls.unlink(path)
        try:
            copy_file(copy, Target(path, None) if is_gone else target, in_place=True)
        except OSError:  # The copy itself may hold the space. A complete file matters more than its other names.
            if not (is_beside(entry) and _rename(copy, path)):
                raise
    spill.release(spilled)
    drop(entry)


def is_partly_copied(entry: JournalEntry) -> bool:
    """Whether the target of a `COPY_IN` entry is missing, or is a shorter prefix of the entry's copy."""
    with suppress(FileNotFoundError), open(entry.write.target, "rb") as part, open(entry.write.copy, "rb") as whole:
        while chunk := part.read(COPY_CHUNK):
            if chunk != whole.read(len(chunk)):
                return False
        return bool(whole.read(1))
    return os.path.exists(entry.write.copy)


def finish_copies(folder: str) -> None:
    """Complete the files in `folder` that a killed job on this machine was copying into it."""
    for entry in journal.abandoned():
        with suppress(OSError):
            if entry.write.kind == COPY_IN and os.path.samefile(os.path.dirname(entry.write.target), folder):
                (put_back if is_partly_copied(entry) else drop)(entry)
        entry.release()


def _rename(copy: str, path: str) -> bool:
    try:
        syscalls.replace(copy, path)
    except OSError as error:
        debug("%s cannot be renamed to %s: %s", copy, path, error)
        return False
    sync_folder(os.path.dirname(path))
    return True


def _elsewhere(
    source: Target, path: str, kind: str, opened: BinaryIO | None = None, *, any_disk: bool = False
) -> JournalEntry | None:
    assert source.old is not None
    not_beside = None if any_disk else path
    folders = places.with_room(places.for_safety(), places.COPIES, source.old.st_size, not_beside=not_beside)
    return next(filter(None, (_by_copy(source, path, folder, kind, opened) for folder in folders)), None)


def _by_copy(source: Target, path: str, folder: str, kind: str, opened: BinaryIO | None) -> JournalEntry | None:
    assert source.old is not None
    durable = source.old.st_size > SYNC_ABOVE_BYTES
    entry = journal.begin(PendingWrite(kind, path, tempfiles.temporary_path(folder)), durable=durable)
    try:
        copy_file(opened or source.path, Target(entry.write.copy, None, template=source), durable=durable)
        syscalls.copy_times(source.old, entry.write.copy)
    except BaseException as error:
        drop(entry)
        if not isinstance(error, OSError) or error.errno is None:
            raise
        debug("no backup of %s in %s: %s", path, folder, error)
        return None
    return entry


def _by_rename(target: Target, kind: str) -> JournalEntry | None:
    """Keep the old inode under the hidden name, and put an empty file in its place. Nothing is copied."""
    assert target.old is not None
    if target.old.st_nlink > 1 or target.is_shared or target.is_mapped or writers.is_open(target.path):
        return None
    entry = journal.begin(PendingWrite(kind, target.path, tempfiles.temporary_path(target.folder)))
    empty = tempfiles.temporary_path(target.folder)
    try:
        fd = syscalls.open(empty, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            exact = copy_attributes(target, fd)
        finally:
            syscalls.close(fd)
        if exact:
            syscalls.hard_link(target.path, entry.write.copy)
            syscalls.replace(empty, target.path)
            return entry
    except OSError as error:
        debug("%s cannot be backed up by a rename: %s", target.path, error)
    with suppress(OSError):
        syscalls.unlink(empty)
    drop(entry)
    return None
