"""Running a library's folder save inside a `FolderTransaction`, while the job sees its usual paths and exceptions."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from torchward.guard import open_hook
from torchward.guard.safety import contained
from torchward.guard.saves import faults
from torchward.record.messages import notice
from torchward.record.save_report import SaveReport
from torchward.storage.failure import JobError, WriteError
from torchward.storage.folders import recovery
from torchward.storage.folders.transaction import AllGather, FolderTransaction, OtherRankError, RankStatus, alone
from torchward.storage.full_disk import fallbacks

_PROTECTS = "checkpoint folders"

T = TypeVar("T")


class GuardedFolder(FolderTransaction):
    """A transaction that `run` sees as one save.

    Attributes:
        all_gather: Reaches the other ranks that take part.
        as_raised: Makes the library's exception for an error that is raised only at the commit.
    """

    def __init__(self, path: str, report: SaveReport, **options: Any) -> None:
        super().__init__(path, report, **options)
        self.report = report
        self.name = path
        self.all_gather: AllGather = alone
        self.as_raised: Callable[[OSError], BaseException] = lambda error: error

    def publish(self) -> None:
        """Commit, unless that has been done. Call it early where the library goes on to use the saved folder."""
        if not self.is_open:
            return
        try:
            self.commit(self.all_gather)
        except (WriteError, OtherRankError) as error:
            cause = error
        else:
            with suppress(OSError):
                self.report.size = sum(entry.stat().st_size for entry in list(os.scandir(self.path)) if entry.is_file())
            return
        self.abort()
        if isinstance(cause, OtherRankError):
            recover_in(self.home, wait=False)
            raise self.as_raised(cause)
        failure = self.as_raised(cause.original or OSError(cause.code, cause.strerror, self.name))  # type: ignore[arg-type]
        self.report.finding = faults.explain(failure, cause, self.name)
        raise failure

    def with_real_paths(self, value: Any) -> Any:
        """Replace the staging folder by the target, if `value` is text."""
        return value.replace(self.folder, self.name) if self.is_staged and type(value) is str else value


def current() -> GuardedFolder | None:
    """Return the folder that this thread is saving."""
    folder = fallbacks.this_thread.folder
    return folder if isinstance(folder, GuardedFolder) and folder.is_open else None


def holding(path: str) -> GuardedFolder | None:
    """Return the folder that this thread is saving, if `path` is a part of it."""
    folder = current()
    return folder if folder is not None and folder.covers(path) else None


def locate(path: Any) -> Any:
    """Return where the folder that this thread is saving wants `path` written. Other paths are returned as given."""
    if (folder := current()) is None or not isinstance(path, str | os.PathLike):
        return path
    return path if (located := folder.locate(name := os.fsdecode(path))) == name else located


@contextmanager
def saving(
    path: str, *, with_other_ranks: bool = False, synchronized: bool = False, **options: Any
) -> Iterator[GuardedFolder | None]:
    """Commit what the block writes to `locate(path)` when it ends, or undo it if the block fails.

    A save inside another is a part of that one. Yields None if the folder cannot be protected.

    Args:
        path: The folder that the library was asked to save.
        with_other_ranks: Whether other ranks are expected to save the same folder now.
        synchronized: Whether the library keeps those ranks in step, so that they begin and fail together.
        options: Those of `FolderTransaction`.
    """
    if (outer := holding(path)) is not None:
        yield outer
        return
    with SaveReport(path) as report:
        folder = ranks = None
        with contained(_PROTECTS):
            from torchward.guard.saves.files import warn_of_collective_timeout
            from torchward.guard.saves.ranks import SavingRanks

            warn_of_collective_timeout()
            ranks = SavingRanks(os.path.abspath(path), synchronized=synchronized) if with_other_ranks else None
            folder = GuardedFolder(path, report, **options)
            folder.all_gather = alone if ranks is None else ranks.all_gather
        if folder is None:
            if ranks is not None:
                ranks.leave(RankStatus(failed=True))
            yield None
            return
        try:
            with folder.receiving_files(), guarding_new_files(True), _logging_real_paths(folder):
                yield folder
                folder.publish()
        except BaseException as error:
            with contained(_PROTECTS):
                folder.abort(others_may_write=ranks is not None and not synchronized)
                _explain(error, folder)
            with suppress(RuntimeError):  # The store is gone if rank 0 is.
                if ranks is not None:
                    ranks.leave(RankStatus(failed=True))
            raise


@contextmanager
def guarding_new_files(enabled: bool) -> Iterator[None]:
    """Set whether new files that this thread opens spill and wait by themselves."""
    before, open_hook.thread.guard_new_files = open_hook.thread.guard_new_files, enabled
    try:
        yield
    finally:
        open_hook.thread.guard_new_files = before


@contextmanager
def failing_as(as_raised: Callable[[OSError], BaseException], path: str) -> Iterator[None]:
    """If the file that the block saves is the first that does not fit, the commit raises its library's exception."""
    folder = holding(path)
    had_failed = folder is None or folder.error is not None
    yield
    if not had_failed and folder is not None and (error := folder.error) is not None and error.original is None:
        error.original = as_raised(OSError(error.code, error.strerror, folder.real_path(path)))


def save_files(path: str, write_into: Callable[[str], T], *, needed: int | None = None) -> T:
    """Have a library write several files into the folder `path`, and again, maybe elsewhere, if the disk is full."""
    results: list[T] = []

    def write(folder: str) -> None:
        try:
            results.append(write_into(folder))
        except Exception as error:
            code = _disk_errno(error, path)
            raise (JobError(error) if code is None else WriteError(code, error)) from None

    folder = holding(path)
    steps = fallbacks.SaveSteps(path, path, lambda: write(path), write, needed=lambda: needed, can_rescue=False)
    try:
        fallbacks.persist(steps, SaveReport(path))
    except JobError as carrier:
        failure = carrier.original
    except WriteError as cause:
        failure = cause.original or OSError(cause.code, cause.strerror, path)
        finding = faults.explain(failure, cause, path if folder is None else folder.name)
        if folder is not None:
            folder.report.finding = finding
    else:
        return results[-1]
    raise failure


def recover_in(folder: str, *, wait: bool = True) -> None:
    """Finish or undo the killed saves that are recorded in `folder`, even those of another machine."""
    with contained(_PROTECTS):
        for message in recovery.recover_in(folder, wait=wait):
            notice(message)


@contextmanager
def _logging_real_paths(folder: GuardedFolder) -> Iterator[None]:
    """Libraries log the paths that they write, and those should not name the staging folder."""
    original = logging.getLogRecordFactory()

    def make_record(*args: Any, **options: Any) -> logging.LogRecord:
        record = original(*args, **options)
        record.msg = folder.with_real_paths(record.msg)
        return record

    if folder.is_staged:
        logging.setLogRecordFactory(make_record)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is make_record:
            logging.setLogRecordFactory(original)


def _explain(error: BaseException, folder: GuardedFolder) -> None:
    is_news = folder.report.finding is None and not isinstance(error, OtherRankError)
    if is_news and (code := _disk_errno(error, folder.path)) is not None:
        folder.report.finding = faults.explain(error, WriteError(code), folder.name)
    error.args = tuple(map(folder.with_real_paths, error.args))
    if isinstance(error, OSError) and error.filename is not None:
        error.filename = folder.with_real_paths(error.filename)
    if hasattr(error, "__notes__"):
        error.__notes__ = list(map(folder.with_real_paths, error.__notes__))


def _disk_errno(error: BaseException, folder: str) -> int | None:
    """Return the errno of `error` if the disk caused it. A forbidden file counts only if it is part of the save."""
    if (code := faults.errno_under(error)) in faults.WRITE_FAULTS:
        return code
    if isinstance(error, PermissionError) and isinstance(error.filename, str | os.PathLike):
        paths = [os.path.realpath(error.filename), os.path.realpath(folder)]
        if os.path.commonpath(paths) in paths:
            return code
    return None
