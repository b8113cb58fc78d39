"""Committing one file, so that its path holds the whole old one or the whole new one, whatever happens.

The order that survives a power loss: a draft in the same folder, its attributes, fsync, rename, fsync of the folder.
"""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchward.storage import syscalls, tempfiles
from torchward.storage.sync import reserve, sync_file, sync_folder, write_all
from torchward.storage.target import Target, copy_attributes, find_target

_WRITE = os.O_WRONLY | getattr(os, "O_BINARY", 0)
_O_TMPFILE: int = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0
_COPY_CHUNK = 8 << 20

# A folder that takes no new file, although the old file in it may be writable.
_CLOSED_FOLDER = frozenset({errno.EACCES, errno.EPERM, errno.EROFS})
# A bind-mounted file, a sticky folder, a file that is open on Windows, an object store's mount.
_NO_RENAME = syscalls.UNSUPPORTED | {errno.EBUSY, errno.EXDEV, errno.EPERM, errno.EACCES}


class TempFile:
    """A file being written. Write to `fd`, or let another writer open `path`.

    `durable` and `size` may be changed until the draft is committed. `in_place` says that this is the target itself.
    """

    def __init__(self, target: Target, fd: int, name: str | None) -> None:
        self.target = target
        self.fd = fd
        self.in_place = name == target.path
        self.durable = True
        self.size: int | None = None
        self._name = name
        _open_drafts.add(self)

    @property
    def path(self) -> str:
        return self._name or f"/proc/self/fd/{self.fd}"

    def write(self, data: bytes | memoryview) -> None:
        write_all(self.fd, data)

    def _close(self) -> None:
        if self in _open_drafts:
            _open_drafts.remove(self)
            syscalls.close(self.fd)

    def _discard(self) -> None:
        with suppress(OSError):
            self._close()
        if self._name is not None and not self.in_place:
            with suppress(OSError):
                syscalls.unlink(self._name)


_open_drafts: set[TempFile] = set()


def _disown_drafts() -> None:
    """A DataLoader worker forked during a background save must not pin its space, or look like its writer."""
    for draft in list(_open_drafts):
        draft._name = None
        draft._discard()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_drafts)


@contextmanager
def commit(path: str, *, durable: bool = True, size: int | None = None, in_place: bool = False) -> Iterator[TempFile]:
    """Yield a draft that takes the place of `path` if the block ends without an exception.

    `size` is the final length, where known: the space is reserved first, and the draft is cut to it at the end.
    Symlinks are followed, and the owner and mode are kept.

    Where a rename would break working code (hard links, a file that this process holds open, a bind mount, another's
    file), the finished draft is copied into the old file. A special file, or one in a folder that takes no new file,
    is written directly, and so is any with `in_place`; given `size`, the old bytes are not touched unless it fits.
    """
    with commit_to(find_target(path), durable=durable, size=size, in_place=in_place) as draft:
        yield draft


@contextmanager
def commit_to(
    target: Target, *, durable: bool, size: int | None, in_place: bool = False, named: bool = False
) -> Iterator[TempFile]:
    """`commit`, for a target that has been looked up. `named` gives the draft a name even where it could have none."""
    draft = _open_target(target) if in_place or target.is_special else _open_draft(target, named=named)
    try:
        draft.durable, draft.size = durable, size
        if not target.is_special:
            _make_room(draft)
        yield draft
        if not target.is_special:
            _finish(draft)
        draft._close()
    finally:
        draft._discard()


def _open_target(target: Target) -> TempFile:
    flags = _WRITE | os.O_CREAT | (os.O_TRUNC if target.is_special else 0)
    return TempFile(target, syscalls.open(target.path, flags, 0o666), target.path)


def _open_draft(target: Target, *, named: bool) -> TempFile:
    if target.old is not None and not os.access(target.path, os.W_OK):
        return _open_target(target)  # A rename would defeat a read-only mode. This raises what a plain write would.
    tempfiles.sweep(target.folder)
    mode = 0o666 if target.old is None else 0o600
    if _O_TMPFILE and not named:
        with suppress(OSError):  # NFS and most FUSE mounts lack it. Any real fault comes again below.
            return TempFile(target, syscalls.open(target.folder, _WRITE | _O_TMPFILE, mode), None)
    try:
        return _open_named_draft(target, mode)
    except OSError as error:
        if target.old is not None and error.errno in _CLOSED_FOLDER:
            return _open_target(target)
        raise


def _open_named_draft(target: Target, mode: int) -> TempFile:
    while True:
        name = tempfiles.temporary_path(target.folder)
        draft = TempFile(target, syscalls.open(name, _WRITE | os.O_CREAT | os.O_EXCL, mode), name)
        try:
            if tempfiles.claim(draft.fd) and os.path.exists(name):
                return draft
        except OSError:  # No locks here, so a sweep goes by age.
            return draft
        draft._discard()  # Another process swept it in the instant before the lock.


def _make_room(draft: TempFile) -> None:
    if draft.in_place:
        if draft.size:
            _require_room(draft, draft.size)
        # Written over, not emptied, the file would after a kill be a mixture of both that torch loads in silence.
        syscalls.ftruncate(draft.fd, 0)
    if draft.size:
        reserve(draft.fd, draft.size)


def _require_room(draft: TempFile, size: int) -> None:
    """Raise, with the old file as it was, unless `size` bytes fit in its place."""
    old_size = os.fstat(draft.fd).st_size
    try:
        if not reserve(draft.fd, size) and size - old_size > shutil.disk_usage(draft.path).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), draft.path)
    except OSError:
        if os.fstat(draft.fd).st_size != old_size:  # ext4 keeps the part that it could allocate.
            syscalls.ftruncate(draft.fd, old_size)
        raise


def _finish(draft: TempFile) -> None:
    target = draft.target
    if draft.size is not None and os.fstat(draft.fd).st_size != draft.size:
        syscalls.ftruncate(draft.fd, draft.size)
    if not draft.in_place and (target.is_shared or not copy_attributes(target, draft.fd)):
        _copy(draft, in_place=True)
        return
    if draft.durable:
        sync_file(draft.fd)
    elif draft._name is not None:
        syscalls.close(os.dup(draft.fd))  # NFS reports a failed write at close, and the lock has to stay.
    if not draft.in_place:
        _publish(draft)
    if draft.durable:
        sync_folder(target.folder)


def _publish(draft: TempFile) -> None:
    target = draft.target
    try:
        if draft._name is None and _link(draft):
            return
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        _copy(draft, named=True)
        return
    if sys.platform == "win32":
        draft._close()
    try:
        syscalls.replace(draft.path, target.path)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        _copy(draft, in_place=True)
    else:
        draft._name = None


def _link(draft: TempFile) -> bool:
    """Name an unnamed draft: as the target if there is none (True), else as a temporary file, to be renamed."""
    if draft.target.old is None:
        with suppress(FileExistsError):
            syscalls.link(draft.fd, draft.target.path)
            return True
    with suppress(OSError):
        tempfiles.claim(draft.fd)
    draft._name = tempfiles.temporary_path(draft.target.folder)
    try:
        syscalls.link(draft.fd, draft._name)
    except OSError:
        draft._name = None
        raise
    return False


def _copy(draft: TempFile, *, in_place: bool = False, named: bool = False) -> None:
    with open(draft.path, "rb", buffering=0) as source:
        size = os.fstat(source.fileno()).st_size
        with commit_to(draft.target, durable=draft.durable, size=size, in_place=in_place, named=named) as copy:
            while chunk := source.read(_COPY_CHUNK):
                copy.write(chunk)
