"""One file, from whatever library: committed atomically, rescued from a full disk, and explained if it fails."""

import errno
import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass

from torchward.guard import settings
from torchward.guard.safety import contained, is_interruption, own_up
from torchward.guard.saves import faults, folders
from torchward.guard.saves.faults import Fault, NotOurs
from torchward.guard.saves.folders import Folder
from torchward.guard.saves.full_disk import Save, persist, warn_of_collective_timeout, warn_of_overwrite
from torchward.guard.saves.progress import Report
from torchward.host.mounts import is_within
from torchward.storage import small, spill, syscalls
from torchward.storage.commit import TempFile, commit_to
from torchward.storage.sync import sync_file
from torchward.storage.target import Target, find_target

SYNC_ABOVE_BYTES = 16 << 20
_RESERVE_ABOVE_BYTES = 1 << 20  # A smaller file finds out as quickly by being written.

# A plain save meets these as it opens the file, before it can do harm, and then raises in the library's own words.
_REFUSALS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
    | {errno.EACCES, errno.EPERM, errno.EROFS, errno.EMFILE, errno.ENFILE}
)
_NOT_THE_DISK = frozenset({None, errno.EBADF, *syscalls.UNSUPPORTED})


@dataclass(frozen=True)
class Content:
    """A file as one library writes it.

    `write` fills a draft. It raises `OSError` for the disk's faults, and wraps the job's own errors in `NotOurs`.
    `write_plainly` saves with no protection. `size` is exact, where it is known; else `measure` may estimate it.
    A file that is `small` can give all of its bytes, for a quicker way to the disk.
    `as_raised` makes the exception that the library would have raised. A library that renames its file into place
    `replaces_links` where others follow them; if `write` leaves that to it, it `renames_onto_draft`.
    """

    writer: str
    write: Callable[[TempFile], object]
    write_plainly: Callable[[], object]
    size: int | None = None
    measure: Callable[[], int | None] = lambda: None
    as_raised: Callable[[OSError], BaseException] = lambda error: error
    small: bytes | None = None
    replaces_links: bool = False
    renames_onto_draft: bool = False


def save_bytes(writer: str, path: str, data: bytes, *, replaces_links: bool = False) -> None:
    def write_plainly() -> None:
        with open(path, "wb") as file:
            file.write(data)

    content = Content(writer, lambda draft: draft.write(data), write_plainly, len(data), replaces_links=replaces_links)
    save_file(path, content)


def save_file(path: str, content: Content | Callable[[], Content]) -> None:
    """Give a function where making the content is itself a part of the save, as pickling is."""
    folder = folders.holding(path)
    with Report(path) if folder is None else nullcontext(folder.report) as report:
        if callable(content):
            began_in = _working_folder()
            content = content()
            if _working_folder() != began_in:  # torch opens the file first, so a later `chdir` does not move it.
                path = os.path.join(began_in, path)
        report.expect(content.size)
        failure, refusal = None, None
        try:
            if (size := _save_guarded(path, content, folder, report)) is not None:
                report.size = size
                return
        except NotOurs as carrier:
            failure = carrier.original
        except Exception as error:
            if is_interruption(error):
                raise
            if not isinstance(error, OSError) or error.errno in _NOT_THE_DISK:
                own_up(content.writer, error)
            elif error.errno in _REFUSALS:
                refusal = error.errno
            else:
                fault = Fault.of(error)
                failure = fault.original or content.as_raised(OSError(fault.code, fault.strerror, path))
                report.finding = faults.explain(failure, fault, path)
        if failure is not None:
            raise failure  # Out here, so that the guard's own exceptions stay out of its traceback.
        save_plainly(path, content.write_plainly, report, refusal)


def save_plainly(path: str, write: Callable[[], object], report: Report, refusal: int | None = None) -> None:
    """No protection, but a failure still gets its cause. `refusal` is the errno that opening the file will meet."""
    try:
        write()
    except Exception as error:
        with contained("the cause of a failed save"):
            code = faults.errno_under(error)
            if code not in faults.WRITE_FAULTS:
                code = None if is_interruption(error) else refusal
            if code is not None:
                report.finding = faults.explain(error, Fault(code), path)
        raise
    with suppress(OSError):
        report.size = os.path.getsize(path)


def _save_guarded(path: str, content: Content, folder: Folder | None, report: Report) -> int | None:
    """The size of the file. None for a device or a pipe, where there is nothing to protect."""
    warn_of_collective_timeout()
    if (
        content.small is not None
        and folder is None
        and not _is_a_checkpoint(path)
        and small.create(path, content.small)
    ):
        return content.size
    target = find_target(path)
    if target.is_special:
        return None
    if folder is not None:
        folder.mark()
    file = _File(path, target, content, folder)

    def needed() -> int | None:
        report.announce()
        return file.needed

    persist(Save(path, file.place.folder, file.write, file.write_elsewhere, needed, file.overwrite, file.link))
    return file.size


class _File:
    """`target` is the file that the path leads to now. `place` is where the new one goes: maybe in a link's stead."""

    def __init__(self, path: str, target: Target, content: Content, folder: Folder | None) -> None:
        self._path = path
        self._target = self.place = target
        self._content = content
        self._folder = folder
        self._held_by = folder if folder is not None and folder.together and target.old is not None else None
        self.size = 0
        spill_dir = settings.current().spill_dir
        self._spilled = spill_dir and spill.copy_behind(path, spill_dir)
        if content.replaces_links or self._spilled:
            parent, name = os.path.split(path)
            self.place = Target(os.path.join(os.path.realpath(parent), name), None)

    @functools.cached_property
    def needed(self) -> int | None:
        return self._content.measure() if self._content.size is None else self._content.size

    def write(self) -> None:
        commit = self._commit(self.place, durable=self._is_worth_a_sync())
        if not self._spilled and self._held_by is None:
            with commit as draft:
                self._fill(draft)
            return
        with ExitStack() as stack:
            if self._spilled:
                stack.push(_unless_failed(functools.partial(spill.release, self._spilled)))
            draft = stack.enter_context(commit)
            self._fill(draft)
            if self._held_by is not None and not draft.in_place:
                sync_file(draft.fd)  # Now, so that the renames at the end follow each other closely.
                self._held_by.hold(stack.pop_all())

    def write_elsewhere(self, folder: str) -> None:
        with self._commit(Target(os.path.join(folder, os.path.basename(self.place.path)), None), durable=True) as draft:
            self._fill(draft)

    def link(self, make_link: Callable[[], None]) -> None:
        if self.place.is_shared:
            raise OSError(errno.EBUSY, "the file is open, or has other names")
        if self._held_by is None:
            make_link()
        else:
            self._held_by.hold(later := ExitStack())
            later.push(_unless_failed(make_link))

    def overwrite(self) -> bool:
        if self._folder is not None and self._folder.make_room():
            self.write()
            return True
        content, old = self._content, self._target.old
        if old is None or self._spilled or content.renames_onto_draft or self.needed is None or _is_mapped(old):
            return False
        if content.replaces_links and (os.path.islink(self._path) or old.st_nlink > 1):
            return False
        with commit_to(self._target, durable=True, size=self.needed, in_place=True) as draft:
            warn_of_overwrite(self._path)
            if content.size is None:  # The estimate has shown that it fits, and must not become the length.
                syscalls.ftruncate(draft.fd, 0)
            self._fill(draft)
        return True

    def _commit(self, target: Target, *, durable: bool) -> AbstractContextManager[TempFile]:
        size = self._content.size
        reserved = size if size is not None and size > _RESERVE_ABOVE_BYTES else None
        return commit_to(target, durable=durable, size=reserved, named=self._content.renames_onto_draft)

    def _fill(self, draft: TempFile) -> None:
        draft.size = self._content.size
        self._content.write(draft)
        self.size = self._content.size or os.fstat(draft.fd).st_size
        draft.durable = draft.durable or self.size > SYNC_ABOVE_BYTES

    def _is_worth_a_sync(self) -> bool:
        large = (self._content.size or 0) > SYNC_ABOVE_BYTES
        return self._target.old is not None or large or _is_a_checkpoint(self.place.path)


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _is_a_checkpoint(path: str) -> bool:
    checkpoints = settings.current().checkpoint_dir
    return checkpoints is not None and is_within(os.path.realpath(os.path.dirname(path)), checkpoints)


def _unless_failed(action: Callable[[], None]) -> Callable[..., None]:
    return lambda kind, error, traceback: action() if kind is None else None


def _is_mapped(file: os.stat_result) -> bool:
    """Tensors loaded with `mmap=True` are still being read from the file, and would change as it is overwritten."""
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return any(line.split()[4] == b"%d" % file.st_ino for line in maps)
    return False
