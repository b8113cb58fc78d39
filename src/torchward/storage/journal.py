"""A record of each write that a kill would leave half done, so that `run` or the next job can recover from it.

An entry is a small JSON file beside the complete copy that recovery needs. Its writer holds a lock on it, so an entry
that can be locked was abandoned. A symlink in a private folder (the index) lets `run` find it without being told
where the job saves.
"""

import json
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from torchward.findings.debug import debug
from torchward.host.disks.file_systems import file_system_of
from torchward.storage import places, syscalls, tempfiles
from torchward.storage.sync import sync_file, sync_folder, write_all

_INDEX = "pending"
_LARGEST_ENTRY = 1 << 20
_QUIET_SECONDS = 60  # Locks may not reach across machines, so another machine's write must also have stopped.


@dataclass(frozen=True)
class PendingWrite:
    """A write in progress.

    Attributes:
        kind: What `copy` is, which decides how `guard.recovery` treats the entry.
        target: The absolute path that is being written.
        copy: A name from `tempfiles.temporary_path`, which holds the complete old or new contents.
        host: The name of the machine that is writing.
    """

    kind: str
    target: str
    copy: str
    host: str = field(default_factory=platform.node)


class JournalEntry:
    """A locked entry. End it with `remove` once the write is settled, or with `release` to leave it for recovery."""

    def __init__(self, write: PendingWrite, fd: int | None, paths: list[str]) -> None:
        self.write = write
        self._fd = fd
        self._paths = paths
        _open_entries.add(self)

    @property
    def is_open(self) -> bool:
        return self in _open_entries

    def remove(self) -> None:
        paths, self._paths = self._paths, []
        if sys.platform == "win32" or (self._fd is not None and file_system_of(self._fd).is_bucket):
            self.release()  # Neither deletes a file that is being written.
        for path in paths:
            with suppress(OSError):
                syscalls.unlink(path)
        self.release()

    def release(self) -> None:
        _open_entries.discard(self)
        fd, self._fd, self._paths = self._fd, None, []
        if fd is not None:
            with suppress(OSError):
                syscalls.close(fd)


_open_entries: set[JournalEntry] = set()


def open_entries() -> int:
    """Return how many entries this process holds."""
    return len(_open_entries)


def _release_in_child() -> None:
    """A DataLoader worker can outlive a killed parent, and must not make its writes look alive."""
    for entry in list(_open_entries):
        entry.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_release_in_child)


def begin(write: PendingWrite, *, durable: bool = True) -> JournalEntry:
    """Record `write`. Never raises `OSError`: if no disk takes the record, the write goes on without one."""
    beside = write.copy + tempfiles.JOURNAL_SUFFIX
    fd = _create(beside, write, durable)
    entry = JournalEntry(write, fd, [] if fd is None else [beside])
    try:
        _add_to_index(entry, durable)
    except BaseException:
        entry.remove()
        raise
    return entry


def _add_to_index(entry: JournalEntry, durable: bool) -> None:
    """Link the entry into the first private folder that takes it. One that has no file yet gets it there."""
    beside = entry.write.copy + tempfiles.JOURNAL_SUFFIX
    for place in places.for_safety():
        try:
            indexed = os.path.join(places.make_private(place, _INDEX), os.path.basename(beside))
            if entry._fd is not None:  # On Windows a symlink takes a privilege.
                (syscalls.hard_link if sys.platform == "win32" else syscalls.symlink)(beside, indexed)
            else:
                entry._fd = _create(indexed, entry.write, durable)
        except OSError as error:
            debug("%s takes no journal entry: %s", place, error)
            continue
        if entry._fd is not None:
            entry._paths.append(indexed)
            return


def _create(path: str, write: PendingWrite, durable: bool) -> int | None:
    fd = None
    try:
        fd = syscalls.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with suppress(OSError):
            tempfiles.claim(fd)
        write_all(fd, json.dumps(asdict(write)).encode())
        if durable:
            sync_file(fd)
            sync_folder(os.path.dirname(path))
        return fd
    except BaseException as error:
        if fd is not None:
            JournalEntry(write, fd, [path]).remove()
        if not isinstance(error, OSError):
            raise
        debug("no journal entry at %s: %s", path, error)
        return None


def has_index() -> bool:
    """Whether the state folder has ever indexed a write."""
    return os.path.isdir(os.path.join(places.state_folder(), _INDEX))


def has_entries() -> bool:
    """Whether the index names any write, alive or not."""
    indexes = (os.path.join(place, _INDEX) for place in places.for_safety())
    return any(os.access(index, os.R_OK) and os.listdir(index) for index in indexes)


def abandoned(folders: Iterable[str] = ()) -> Iterator[JournalEntry]:
    """Yield this user's entries whose writers are dead: those in the index, and those in `folders`."""
    indexes = [os.path.join(place, _INDEX) for place in places.for_safety()]
    for folder in (*indexes, *folders):
        with suppress(OSError):
            names = [name for name in os.listdir(folder) if name.endswith(tempfiles.JOURNAL_SUFFIX)]
            for path in sorted((os.path.join(folder, name) for name in names), key=_age):
                if (entry := _take_over(path)) is not None:
                    yield entry


def _take_over(path: str) -> JournalEntry | None:
    name = os.path.basename(path).removesuffix(tempfiles.JOURNAL_SUFFIX)
    is_local = tempfiles.is_from_this_machine(name)
    fd = None
    try:
        if not tempfiles.is_temporary(name) or not places.is_own(os.lstat(path)):
            return None
        if not os.path.exists(path):
            if is_local and os.path.isdir(os.path.dirname(os.readlink(path))):
                syscalls.unlink(path)
            return None
        fd = syscalls.open(path, os.O_RDWR)
        if os.fstat(fd).st_size == 0:  # Its writer has not locked it yet, or was killed at that moment.
            if _age(path) > _QUIET_SECONDS:
                syscalls.unlink(os.path.realpath(path))
            return None
        try:
            if not tempfiles.claim(fd) or os.fstat(fd).st_nlink == 0:
                return None
            known_dead = is_local
        except OSError:  # This file system has no locks.
            known_dead = False
        own_path = os.readlink(path) if os.path.islink(path) else os.path.abspath(path)
        try:
            write = _read(own_path)
        except ValueError:  # A power loss tore it, before its write had begun.
            if not os.path.lexists(own_path.removesuffix(tempfiles.JOURNAL_SUFFIX)):
                syscalls.unlink(own_path)
            raise
        rebooted = not is_local and write.host == platform.node()
        if not (known_dead or rebooted) and min(_age(path), _age(write.target)) < _QUIET_SECONDS:
            return None
        entry, fd = JournalEntry(write, fd, [own_path, path, write.copy + tempfiles.JOURNAL_SUFFIX]), None
        return entry
    except (OSError, ValueError, TypeError) as error:
        debug("the journal entry %s cannot be used: %s", path, error)
        return None
    finally:
        if fd is not None:
            syscalls.close(fd)


def _read(path: str) -> PendingWrite:
    """Outside a private folder an entry may name only paths under its own folder, wherever that is mounted now."""
    with open(path, "rb") as file:  # Not through the locked descriptor, which some mounts let only write.
        write, folder = PendingWrite(**json.loads(file.read(_LARGEST_ENTRY))), os.path.dirname(path)
    if os.path.realpath(os.path.dirname(folder)) in map(os.path.realpath, places.for_safety()):
        return write
    name = os.path.relpath(write.target, os.path.dirname(write.copy))
    if name.split(os.sep)[0] == os.pardir:
        name = os.path.basename(write.target)
    target = os.path.normpath(os.path.join(folder, name))
    return replace(write, target=target, copy=path.removesuffix(tempfiles.JOURNAL_SUFFIX))


def _age(path: str) -> float:
    try:
        return time.time() - os.stat(path).st_mtime
    except OSError:
        return float("inf")
