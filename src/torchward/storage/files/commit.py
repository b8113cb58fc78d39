"""Replacing one file so that a complete old or new copy exists at every moment.

The order that survives a power loss: a temporary file in the same folder, its attributes, fsync, rename, and fsync of
the folder. Where a rename would break working code, the finished temporary file is copied into the old one, under a
journal entry that lets `run` finish the copy after a kill.
"""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import BinaryIO

from torchward.findings.debug import debug
from torchward.host.disks.file_systems import file_system_of
from torchward.storage import buckets, journal, places, syscalls, tempfiles
from torchward.storage.files.target import Target, copy_attributes, find_target
from torchward.storage.sync import COPY_CHUNK, copy_into, reserve, sync_file, sync_folder, write_all

COPY_IN = "copy-in"
"""The kind of journal entry whose copy is the finished new file."""

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_O_TMPFILE: int = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0

# A folder that takes no new file, although the old file in it may be writable.
_CLOSED_FOLDER = frozenset({errno.EACCES, errno.EPERM, errno.EROFS})
_NOT_OPENED = _CLOSED_FOLDER | {errno.ENOENT}
# A bind-mounted file, a sticky folder, a file that is open on Windows, an object store's mount.
_NO_RENAME = syscalls.REFUSED | {errno.EBUSY, errno.EXDEV}


class TempFile:
    """A file being written. Write to `fd`, or let another writer open `path`.

    `durable` and `size` may be changed until it is committed. `in_place` says that this is the target itself.
    """

    def __init__(self, target: Target, folder: str, fd: int, name: str | None) -> None:
        self.target = target
        self.folder = folder
        self.fd = fd
        self.in_place = name == target.path
        self.durable = True
        self.size: int | None = None
        self._name = name
        _open_files.add(self)

    @property
    def path(self) -> str:
        return self._name or f"/proc/self/fd/{self.fd}"

    def write(self, data: bytes | memoryview) -> None:
        write_all(self.fd, data)

    def _close(self) -> None:
        if self in _open_files:
            _open_files.remove(self)
            syscalls.close(self.fd)

    def _discard(self) -> None:
        with suppress(OSError):
            self._close()
        if self._name is not None and not self.in_place:
            with suppress(OSError):
                syscalls.unlink(self._name)


_open_files: set[TempFile] = set()


def _close_in_child() -> None:
    """A DataLoader worker forked during a background save must not hold its space, or look like its writer."""
    for temp in list(_open_files):
        temp._name = None
        temp._discard()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_child)


@contextmanager
def commit(
    path: str | Target,
    *,
    durable: bool = True,
    size: int | None = None,
    in_place: bool = False,
    named: bool = False,
    folder: str | None = None,
) -> Iterator[TempFile]:
    """Yield a temporary file that takes the place of `path` if the block ends without an exception.

    Symlinks are followed, and the owner and permissions are kept. A device or a pipe is written directly.

    Args:
        path: The file to create or replace.
        durable: Whether to sync the file and its folder.
        size: The final length, if known. The space is reserved first, and the file is cut to it at the end.
        in_place: Write the target itself. Given `size`, its old bytes are not touched unless the new ones fit.
        named: Give the temporary file a name even where it could have none.
        folder: Make the temporary file there, and copy it into the target when it is finished.
    """
    target = find_target(path) if isinstance(path, str) else path
    if in_place or target.is_special:
        temp = _open_target(target, size)
    else:
        temp = _open_beside(target, size, named) if folder is None else _open_in(folder, target, named)
    try:
        temp.durable, temp.size = durable, size
        if size and not target.is_special:
            reserve(temp.fd, size)
        yield temp
        if not target.is_special:
            _finish(temp)
        temp._close()
    finally:
        temp._discard()


def create_small(path: str, data: bytes) -> bool:
    """Create a small file atomically in four system calls, unsynced, for scripts that save 100,000 of them.

    Returns False, with nothing changed, if the path exists, the file system has no unnamed files, or a call fails.
    """
    if not _O_TMPFILE:
        return False
    tempfiles.sweep(folder := os.path.dirname(path) or os.curdir)
    try:
        fd = syscalls.open(folder, _WRITE | _O_TMPFILE, 0o666)
        try:
            if syscalls.write(fd, data) < len(data):
                return False
            syscalls.link(fd, path)
        finally:
            syscalls.close(fd)
    except OSError as error:
        if error.errno is None:  # A signal handler's `TimeoutError`.
            raise
        return False
    return True


def copy_file(
    source: str | BinaryIO, target: Target, *, durable: bool = True, in_place: bool = False, named: bool = False
) -> None:
    """Commit a copy of `source`. It is written in order, so one that was cut short in place is a prefix of `source`."""
    with (
        open(source, "rb", buffering=0) if isinstance(source, str) else nullcontext(source) as file,
        commit(target, durable=durable, in_place=in_place, named=named) as temp,
    ):
        file.seek(0)
        copy_into(temp.fd, file)


def require_room(target: Target, size: int) -> None:
    """Raise `OSError` unless `size` bytes would fit in the old file's place.

    The missing space is tried on a scratch file. On NFS 4.2, a failed `fallocate` of the old file would damage it.
    """
    old = os.stat(target.path)
    if (missing := size - getattr(old, "st_blocks", old.st_size // 512) * 512) <= 0:
        return
    space, scratch = shutil.disk_usage(target.path), None
    # Not beside a bind-mounted file, which is on another disk, nor in a bucket, where it would be uploaded.
    if old.st_dev == os.stat(target.folder).st_dev and not file_system_of(target.path).is_bucket:
        with suppress(OSError):
            scratch = _open_in(target.folder, target, named=False)
    try:
        if scratch is not None and reserve(scratch.fd, missing):
            return
        if space.total and missing > space.free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), target.path)
        if scratch is not None:  # The free space says nothing of a quota.
            filler = os.urandom(min(missing, COPY_CHUNK))  # Zeros would be compressed away.
            for start in range(0, missing, COPY_CHUNK):
                scratch.write(filler[: missing - start])
            sync_file(scratch.fd)
    finally:
        if scratch is not None:
            scratch._discard()


def staging_folder(size: int) -> str | None:
    """Return a private folder with room for a file that cannot be made beside its target."""
    return next(places.with_room(places.for_safety(), places.COPIES, size), None)


@contextmanager
def scratch_file(folder: str, *, named: bool = False) -> Iterator[TempFile]:
    """Yield a temporary file that is never committed."""
    temp = _open_in(folder, Target(os.path.join(folder, ""), None), named)
    try:
        yield temp
    finally:
        temp._discard()


def _open_target(target: Target, size: int | None) -> TempFile:
    if size and target.old is not None and not target.is_special:
        require_room(target, size)
    at_open = target.is_special or file_system_of(target.folder).is_bucket  # These can be truncated in no other way.
    fd = syscalls.open(target.path, _WRITE | os.O_CREAT | (os.O_TRUNC if at_open else 0), 0o666)
    temp = TempFile(target, target.folder, fd, target.path)
    try:
        if not at_open:  # Otherwise a kill leaves old and new bytes mixed, and torch loads that without an error.
            syscalls.ftruncate(fd, 0)
    except BaseException:
        temp._discard()
        raise
    return temp


def _open_beside(target: Target, size: int | None, named: bool) -> TempFile:
    if target.old is not None and not os.access(target.path, os.W_OK):
        return _open_target(target, None)  # A rename would defeat a read-only mode. This raises as a plain write does.
    if not buckets.lacks_rename(target.folder):
        try:
            return _open_in(target.folder, target, named)
        except OSError as error:
            if target.old is None or error.errno not in _CLOSED_FOLDER:
                raise
            debug("%s takes no temporary file: %s", target.folder, error)
    folder = staging_folder(size or (target.old.st_size if target.old else 0))
    return _open_target(target, size) if folder is None else _open_in(folder, target, named)


def _open_in(folder: str, target: Target, named: bool) -> TempFile:
    tempfiles.sweep(folder)
    mode = 0o666 if (target.template or target).old is None else 0o600
    if _O_TMPFILE and not named:
        with suppress(OSError):  # NFS and most FUSE mounts lack it. Any real fault comes again below.
            return TempFile(target, folder, syscalls.open(folder, _WRITE | _O_TMPFILE, mode), None)
    while True:
        name = tempfiles.temporary_path(folder)
        temp = TempFile(target, folder, syscalls.open(name, _WRITE | os.O_CREAT | os.O_EXCL, mode), name)
        try:
            if tempfiles.claim(temp.fd) and os.path.exists(name):
                return temp
        except OSError:  # There are no locks here, so a sweep goes by age.
            return temp
        temp._discard()  # Another process swept it in the instant before the lock.


def _finish(temp: TempFile) -> None:
    target = temp.target
    if temp.size is not None and os.fstat(temp.fd).st_size != temp.size:
        syscalls.ftruncate(temp.fd, temp.size)
    if target.template is not None and temp.folder == target.folder:
        copy_attributes(target.template, temp.fd)
    elif not temp.in_place and (
        temp.folder != target.folder or target.is_shared or not copy_attributes(target, temp.fd)
    ):
        _copy_in(temp)
        return
    if temp.durable:
        sync_file(temp.fd)
    if temp._name is not None and not temp.in_place:
        syscalls.close(os.dup(temp.fd))  # NFS and buckets report a failed write at close, and the lock has to stay.
    if not temp.in_place:
        _publish(temp)
    if temp.durable:
        sync_folder(target.folder)


def _publish(temp: TempFile) -> None:
    target = temp.target
    if temp._name is None:
        try:
            if target.old is None:
                with suppress(FileExistsError):
                    syscalls.link(temp.fd, target.path)
                    return
            _give_name(temp, tempfiles.temporary_path(temp.folder))
        except OSError as error:
            if error.errno not in _NO_RENAME:
                raise
            debug("an unnamed file cannot be linked in %s: %s", temp.folder, error)
            copy_file(temp.path, target, durable=temp.durable, named=True)
            return
    if sys.platform == "win32":
        temp._close()
    try:
        syscalls.replace(temp.path, target.path)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        _copy_in(temp)
    else:
        temp._name = None


def _give_name(temp: TempFile, name: str) -> None:
    with suppress(OSError):
        tempfiles.claim(temp.fd)
    temp._name = name
    try:
        syscalls.link(temp.fd, name)
    except OSError:
        temp._name = None
        raise


def _copy_in(temp: TempFile) -> None:
    """Copy the finished file into the target. It keeps a name until that is done, for recovery after a kill."""
    target = Target(temp.target.path, temp.target.old)
    debug("%s cannot be replaced by a rename, so the new file is copied into it", target.path)
    if target.old is not None:
        require_room(target, os.path.getsize(temp.path))
    if temp in _open_files:
        sync_file(temp.fd)
    entry = journal.begin(
        journal.PendingWrite(COPY_IN, target.path, temp._name or tempfiles.temporary_path(temp.folder))
    )
    try:
        if temp._name is None:
            _give_name(temp, entry.write.copy)
    except OSError as error:
        debug("the copy for %s has no name: %s", target.path, error)
    try:
        try:
            copy_file(temp.path, target, durable=temp.durable, in_place=True)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno is not None:
                if error.errno in _NOT_OPENED and error.filename == target.path:
                    _end_copy(temp, entry)
                raise
            copy_file(temp.path, target, durable=temp.durable, in_place=True)  # Ctrl-C must not leave it cut.
            _end_copy(temp, entry)
            raise
        _end_copy(temp, entry)
    finally:
        if entry.is_open:
            temp._name = None
            entry.release()


def _end_copy(temp: TempFile, entry: journal.JournalEntry) -> None:
    temp._discard()
    temp._name = None
    entry.remove()
