"""Passing one of a library's files to the save pipeline, while the job sees the exceptions that it would have seen."""

import errno
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from torchward.findings.debug import debug
from torchward.findings.interruptions import is_interruption
from torchward.findings.units import format_time
from torchward.guard import internals, open_hook
from torchward.guard.safety import contained, report_unprotected
from torchward.guard.saves import faults, folders
from torchward.record.messages import notice
from torchward.record.save_report import SaveReport
from torchward.storage import policy, syscalls
from torchward.storage.failure import JobError, WriteError
from torchward.storage.files.target import find_target
from torchward.storage.save import FileContent, save_file

# A plain save meets these as it opens the file, before it can do harm, and then raises in the library's own words.
_OPEN_ERRORS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
    | {errno.EACCES, errno.EPERM, errno.EROFS, errno.EMFILE, errno.ENFILE}
)
_NOT_THE_DISK = frozenset({None, errno.EBADF, *syscalls.UNSUPPORTED})


@dataclass(frozen=True)
class LibrarySave:
    """One call of a library's save function.

    Attributes:
        writer: The function's name, for messages.
        content: The file. Its `write` wraps the job's own exceptions in `JobError`.
        unguarded: Saves as the library would without torchward.
        as_raised: Makes the exception that the library would have raised for an `OSError`.
    """

    writer: str
    content: FileContent
    unguarded: Callable[[], object]
    as_raised: Callable[[OSError], BaseException] = lambda error: error


def save_bytes(writer: str, path: str, data: bytes, *, replaces_links: bool = False) -> None:
    def unguarded() -> None:
        with open(path, "wb") as file:
            file.write(data)

    content = FileContent(lambda temp: temp.write(data), len(data), replaces_links=replaces_links)
    save_guarded(path, LibrarySave(writer, content, unguarded))


def save_guarded(path: str, save: LibrarySave | Callable[[], LibrarySave]) -> None:
    """Save one file. Pass a function where preparing the content is itself a part of the save, as pickling is."""
    folder = folders.holding(path)
    with SaveReport(path) if folder is None else nullcontext(folder.report) as report:
        if callable(save):
            began_in = _working_folder()
            save = save()
            if _working_folder() != began_in:  # torch opens the file first, so a later `chdir` does not move it.
                path = os.path.join(began_in, path)
        report.expect(save.content.size)
        failure, open_error = None, None
        try:
            warn_of_collective_timeout()
            if not _is_special(path, save.content):
                with folders.failing_as(save.as_raised, path):
                    report.size = save_file(path, save.content, report)
                return
        except JobError as carrier:
            failure = carrier.original
        except Exception as error:
            if is_interruption(error):
                raise
            if not isinstance(error, OSError) or error.errno in _NOT_THE_DISK:
                report_unprotected(save.writer, error)
            elif error.errno in _OPEN_ERRORS:
                debug("%s is left to %s: %s", path, save.writer, error)
                open_error = error.errno
            else:
                cause = WriteError.of(error)
                failure = cause.original or save.as_raised(OSError(cause.code, cause.strerror, path))
                report.finding = faults.explain(failure, cause, path)
        if failure is not None:
            raise failure  # Out here, so that the guard's own exceptions stay out of its traceback.
        if open_hook.thread.is_held_back(path):  # `--resume` is catching up, and cannot hold back a library's writer.
            code = open_error or errno.EIO
            raise save.as_raised(OSError(code, os.strerror(code), path))
        save_unguarded(path, save.unguarded, report, open_error)


def save_unguarded(path: str, write: Callable[[], object], report: SaveReport, open_error: int | None = None) -> None:
    """Save with no protection, but explain a failure. `open_error` is the errno that opening the file will meet."""
    try:
        write()
    except Exception as error:
        with contained("the cause of a failed save"):
            code = faults.errno_under(error)
            if code not in faults.WRITE_FAULTS:
                code = None if is_interruption(error) else open_error
            if code is not None:
                report.finding = faults.explain(error, WriteError(code), path)
        raise
    with suppress(OSError):
        report.size = os.path.getsize(path)


def warn_of_collective_timeout() -> None:
    """The other ranks wait for this one in their next collective, and only for so long."""
    if (wait := policy.current().wait_for_space) and wait > (limit := internals.collective_timeout() or wait):
        notice(
            f"A wait for space can last {format_time(wait)}, but the other ranks give up on a collective "
            f"after {format_time(limit)}. Pass a longer `timeout` to init_process_group."
        )


def _is_special(path: str, content: FileContent) -> bool:
    """A device or a pipe has nothing to protect, and some writers cannot be given one by its descriptor."""
    return content.data is None and find_target(path).is_special


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
