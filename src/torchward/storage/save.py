"""The one pipeline through which every checkpoint is written, by the library and by the guard alike.

A file is committed atomically (`commit`). If its disk is full, the save falls back on other ways (`full_disk`).
"""

import errno
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass

from torchward.storage import buckets, places, policy, syscalls
from torchward.storage.failure import WriteError
from torchward.storage.files.commit import (
    TempFile,
    commit,
    copy_file,
    create_small,
    require_room,
    scratch_file,
    staging_folder,
)
from torchward.storage.files.stream import Write, stream
from torchward.storage.files.target import Target, find_target
from torchward.storage.full_disk import rescue, spill
from torchward.storage.full_disk.fallbacks import SaveObserver, SaveSteps, folder_holding, persist
from torchward.storage.locations import is_url

SYNC_ABOVE_BYTES = 16 << 20
_RESERVE_ABOVE_BYTES = 1 << 20  # A smaller file finds out just as quickly by being written.


@dataclass(frozen=True)
class FileContent:
    """A file as one library writes it.

    Attributes:
        write: Fills a temporary file, and may be called several times. It raises `OSError` for faults of the disk.
        size: The exact size, if it is known.
        measure: Estimates the size otherwise.
        data: All of the bytes of a small file, which allows a quicker way to the disk.
        replaces_links: The library renames its file into place, so it replaces a link rather than follow it.
        renames: `write` renames another file onto the temporary one, which therefore needs a name.
    """

    write: Callable[[TempFile], object]
    size: int | None = None
    measure: Callable[[], int | None] = lambda: None
    data: bytes | None = None
    replaces_links: bool = False
    renames: bool = False


def streamed(write_to: Callable[[Write], object]) -> Callable[[TempFile], None]:
    """Turn a function that produces a file from start to end into a `FileContent.write`."""

    def write(temp: TempFile) -> None:
        with stream(temp) as append:
            write_to(append)

    return write


def save_stream(path: str, write_to: Callable[[Write], object], size: int | None, observer: SaveObserver) -> int:
    """Save for the library, to a path or a URL: always durably, and never over the old file. Return the size."""
    if not is_url(path):
        return save_file(path, FileContent(streamed(write_to), size), observer, strict=True)
    from torchward.storage.remote import upload

    with upload(path) as file:
        write_to(file.write)
        return file.tell()


def save_file(path: str, content: FileContent, observer: SaveObserver, *, strict: bool = False) -> int:
    """Save one local file and return its size.

    Unless `strict`, this works wherever a plain write would: a file that fits only in the old one's place is written
    there, and a small new file outside `--checkpoint-dir` is not synced.

    Raises:
        WriteError: The file could not be saved.
    """
    durable = strict or policy.current().is_in_checkpoint_dir(path)
    if (folder := folder_holding(path)) is not None:
        folder.before_write(path)
    if content.data is not None and not durable and folder is None and create_small(path, content.data):
        size = len(content.data)
    else:
        size = _FileSave(path, content, observer, durable, strict).run()
    rescue.release(path)
    return size


def warn_of_overwrite(path: str, observer: SaveObserver) -> None:
    observer.notice(
        f"There is no room for a second copy of {path}, here or anywhere else on this machine, so the old one is about "
        "to be overwritten, as it would be without torchward. A crash during that save loses both.",
        "overwrite",
    )


class _FileSave:
    """`_old` is the file that the path leads to now. `_target` is where the new one goes, which may replace a link."""

    def __init__(self, path: str, content: FileContent, observer: SaveObserver, durable: bool, strict: bool) -> None:
        self._path, self._content, self._observer = path, content, observer
        self._old = self._target = find_target(path)
        self._strict = strict
        self._durable = durable or self._old.old is not None or (content.size or 0) > SYNC_ABOVE_BYTES
        self._spilled = spill.copy_behind(path)
        self._size = 0
        if not self._old.is_special and (content.replaces_links or self._spilled):
            parent, name = os.path.split(path)
            template = self._old if self._spilled or not os.path.islink(path) else None
            self._target = Target(os.path.join(os.path.realpath(parent), name), None, template)

    def run(self) -> int:
        if self._old.is_special:
            self._commit(self._old)
            return self._size
        steps = SaveSteps(
            self._path,
            self._target.folder,
            self._write,
            self._write_elsewhere,
            needed=lambda: self._needed,
            overwrite=lambda: not self._strict and self._overwrite(),
            can_spill=lambda: not self._target.is_shared,
        )
        persist(steps, self._observer)
        return self._size

    @functools.cached_property
    def _needed(self) -> int | None:
        return self._content.measure() if self._content.size is None else self._content.size

    def _write(self) -> None:
        folder = self._target.folder
        reopens = self._content.size is None and not self._strict  # A library's own writer opens the file by its name.
        if buckets.lacks_rename(folder) or (reopens and not buckets.can_append(folder)):
            try:
                self._upload(reopens)
            except PermissionError as error:
                failure = WriteError.of(error)
                if self._old.old is not None:
                    failure.details.append("The mount may forbid overwriting: Mountpoint needs --allow-overwrite.")
                raise failure from None
        else:
            self._commit(self._target)
        spill.release(self._spilled)

    def _upload(self, reopens: bool) -> None:
        """Save where a file can be written only once, from a complete file on a local disk if one has room."""
        local = staging_folder(self._needed or 0)
        if local is not None and buckets.lacks_rename(self._target.folder):
            self._commit(self._target, local)
        elif local is not None:
            with scratch_file(local, named=self._content.renames) as temp:
                self._fill(temp)
                copy_file(temp.path, self._target)
        elif reopens:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))  # The guard leaves the save to the library.
        else:
            if self._old.old is not None:
                warn_of_overwrite(self._path, self._observer)
            with commit(self._target, in_place=True) as temp:
                self._fill(temp)

    def _write_elsewhere(self, folder: str) -> None:
        self._commit(Target(os.path.join(folder, os.path.basename(self._target.path)), None, template=self._old))

    def _overwrite(self) -> bool:
        """Write the new file where there is room for it, and then copy it into the old one's place."""
        content, old = self._content, self._old
        if old.old is None or self._spilled or self._needed is None or old.is_mapped:
            return False
        if content.replaces_links and (os.path.islink(self._path) or old.old.st_nlink > 1):
            return False
        require_room(old, self._needed)
        if folder := next(
            places.with_room(places.for_safety(), places.COPIES, self._needed, not_beside=old.path), None
        ):
            self._commit(old, folder)
            return True
        if content.renames:
            return False
        warn_of_overwrite(self._path, self._observer)
        with commit(old, size=self._needed, in_place=True) as temp:
            if content.size is None:  # The estimate has shown that the file fits, and must not become its length.
                syscalls.ftruncate(temp.fd, 0)
            self._fill(temp)
        return True

    def _commit(self, target: Target, folder: str | None = None) -> None:
        size = self._content.size
        reserved = size if size is not None and size > _RESERVE_ABOVE_BYTES else None
        with commit(target, durable=self._durable, size=reserved, named=self._content.renames, folder=folder) as temp:
            self._fill(temp)

    def _fill(self, temp: TempFile) -> None:
        temp.size = self._content.size
        self._content.write(temp)
        self._size = self._content.size or os.fstat(temp.fd).st_size
        temp.durable = temp.durable or self._size > SYNC_ABOVE_BYTES
