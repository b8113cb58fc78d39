"""A checkpoint that is a folder: one save as `run` sees it, marked while it is written, and never left half made."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from torchward.findings.text import shell_path
from torchward.guard.safety import contained
from torchward.guard.saves import faults
from torchward.host.mounts import is_within
from torchward.host.writers import writing
from torchward.record.messages import notice
from torchward.record.save_report import SaveReport
from torchward.storage.failure import JobError, WriteError
from torchward.storage.full_disk.fallbacks import SaveSteps, persist
from torchward.storage.quarantine import set_aside

_PROTECTS = "checkpoint folders"

Result = TypeVar("Result")


class Folder:
    """While `together` is set, files that replace older ones are held back, and all take their places at the end."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.report = SaveReport(self.path)
        self.together = False
        self.make_room: Callable[[], bool] = lambda: False
        self._held: list[ExitStack] = []
        self._mark: ExitStack | None = None

    def mark(self) -> None:
        if self._mark is None and os.path.isdir(self.path):
            self._mark = ExitStack()
            self._mark.enter_context(writing(self.path))

    def hold(self, commit: ExitStack) -> None:
        self._held.append(commit)

    def publish(self) -> None:
        while self._held:
            self._held.pop(0).close()

    def release(self) -> None:
        """Drop what is still held, and the mark."""
        while self._held:
            self._held.pop().__exit__(InterruptedError, InterruptedError(), None)
        if self._mark is not None:
            self._mark.close()


class _Thread(threading.local):
    folder: Folder | None = None


_thread = _Thread()


def holding(path: str) -> Folder | None:
    """The folder checkpoint that this thread is saving, if `path` is a part of it."""
    folder = _thread.folder
    if folder is None or not f"{os.path.abspath(path)}{os.sep}".startswith(os.path.join(folder.path, "")):
        return None
    return folder


@contextmanager
def saving(
    path: str, *, make: bool, is_unfinished: Callable[[], bool] = lambda: False, out_of: str | None = None
) -> Iterator[Folder]:
    """The block saves the folder `path`. It is made first if `make`. One inside another is a part of that one.

    If the block fails, a folder that it began and that `is_unfinished` is set aside, so that no restart trips over it.
    """
    if (outer := holding(path)) is not None:
        yield outer
        return
    folder, before, is_new = Folder(path), _thread.folder, not _names(path)
    with folder.report as report:
        _thread.folder = folder
        try:
            with contained(_PROTECTS):
                _begin(folder, make)
            yield folder
            folder.publish()
        except BaseException as error:
            with contained(_PROTECTS):
                if report.finding is None and (code := _write_fault(error, folder.path)) is not None:
                    report.finding = faults.explain(error, WriteError(code), path)
                if is_new and is_unfinished() and not is_within(os.getcwd(), os.path.realpath(path)):
                    _clear_away(folder.path, out_of)
            raise
        finally:
            _thread.folder = before
            with contained(_PROTECTS):
                folder.release()
        with suppress(OSError):
            report.size = sum(entry.stat().st_size for entry in list(os.scandir(path)) if entry.is_file())


def save_files(
    path: str,
    write_into: Callable[[str], Result],
    *,
    needed: int | None = None,
    overwrite: Callable[[], Result | None] = lambda: None,
) -> Result:
    """Have a library write some files of the folder `path`, again and elsewhere if the disk is full."""
    results: list[Result | None] = []

    def run(step: Callable[[], Result | None]) -> bool:
        try:
            results.append(step())
        except Exception as error:
            code = _write_fault(error, path)
            raise (JobError(error) if code is None else WriteError(code, error)) from None
        return results[-1] is not None

    save = SaveSteps(
        path,
        path,
        write=lambda: run(lambda: write_into(path)),
        write_elsewhere=lambda folder: run(lambda: write_into(folder)),
        needed=lambda: needed,
        overwrite=lambda: run(overwrite),
        can_rescue=False,
    )
    try:
        persist(save, SaveReport(path))
    except JobError as carrier:
        failure = carrier.original
    except WriteError as fault:
        failure = fault.original or OSError(fault.code, fault.strerror, path)
        finding = faults.explain(failure, fault, path)
        if (folder := holding(path)) is not None:
            folder.report.finding = finding
    else:
        return results[-1]  # type: ignore[return-value]
    raise failure


def _begin(folder: Folder, make: bool) -> None:
    if make:
        parent, name = os.path.split(folder.path)
        with suppress(OSError):  # The library is about to meet the same error, and to raise it in its own way.
            here = functools.partial(os.makedirs, folder.path, exist_ok=True)
            steps = SaveSteps(folder.path, parent, here, lambda to: os.mkdir(os.path.join(to, name)), can_rescue=False)
            persist(steps, folder.report)
    folder.mark()


def _write_fault(error: BaseException, folder: str) -> int | None:
    if (code := faults.errno_under(error)) in faults.WRITE_FAULTS:
        return code
    if isinstance(error, PermissionError) and isinstance(error.filename, str | os.PathLike):
        paths = [os.path.abspath(error.filename), os.path.abspath(folder)]
        if os.path.commonpath(paths) in paths:
            return code
    return None


def _names(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def _clear_away(path: str, out_of: str | None) -> None:
    with suppress(OSError):
        if not _names(path):
            os.rmdir(path)
            return
        aside = set_aside(path, out_of=out_of)
        undo = f"mv {shell_path(aside)} {shell_path(path)}"
        notice(f"{path} was left unfinished, and is set aside so that no restart resumes from it. To undo: {undo}")
