"""The guarded `torch.save`. torchward's writer is used where it is known to give torch's bytes, else torch's own."""

import functools
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchward.findings.interruptions import is_interruption
from torchward.guard import open_hook
from torchward.guard.saves import folders, torch_writer
from torchward.guard.saves.files import LibrarySave, save_guarded, save_unguarded
from torchward.guard.saves.torch_writer import SaveTo
from torchward.record.save_report import SaveReport, saving_thread
from torchward.serialization.archive import archive_name, pack
from torchward.serialization.internals import defer_worker_errors
from torchward.serialization.saving import SaveOptions
from torchward.storage.failure import NO_SPACE, JobError
from torchward.storage.files.commit import TempFile
from torchward.storage.files.stream import Write
from torchward.storage.save import FileContent, streamed

_WRITER = "torch.save"
_SMALL_BYTES = 128 << 10
_as_raised = torch_writer.as_runtime_error(_WRITER)


def prepare(
    original: Callable[..., None], obj: object, f: Any, args: Sequence[Any], keywords: Mapping[str, Any]
) -> Callable[[], None] | None:
    """Return a function that makes the guarded save, or None to leave the call to torch."""

    def save_to(destination: Any) -> None:
        original(obj, destination, *args, **keywords)

    defer_worker_errors()
    try:
        options: SaveOptions | None = SaveOptions(*args, **keywords)
    except TypeError:  # An argument of a later torch.
        options = None
    zipped = options is None or options._use_new_zipfile_serialization
    if not isinstance(f, str | os.PathLike):
        return _prepare_file_object(save_to, f, zipped)
    path = os.fspath(f)
    if not isinstance(path, str) or "\0" in path or (not (name := archive_name(path)) and zipped):
        return None
    # torch opens the file in Python for the legacy format and for a name that is not ASCII, and so raises otherwise.
    by_name = zipped and path.isascii()
    if by_name and options is not None and options.packable:
        return functools.partial(save_guarded, path, functools.partial(_packed, path, name, obj, options, save_to))
    if by_name and torch_writer.takes_aliases():

        def write(temp: TempFile) -> None:
            torch_writer.write_by_name(temp, save_to, torch_writer.alias(temp.path, path))
    else:

        def write(temp: TempFile) -> None:
            torch_writer.write_by_file(temp, save_to)

    measure = functools.partial(torch_writer.measure, save_to)
    save = LibrarySave(_WRITER, FileContent(write, measure=measure), lambda: save_to(path), _as_raised)
    return functools.partial(save_guarded, path, save)


def _packed(path: str, name: str, obj: object, options: SaveOptions, save_to: SaveTo) -> LibrarySave:
    """`obj` is pickled once, before any file is touched, however many times it then has to be written."""
    archive = pack(obj, name, options.pickle_protocol)

    data = None
    if archive.size <= _SMALL_BYTES:
        pieces: list[bytes | memoryview] = []
        archive.write_to(pieces.append)
        data = b"".join(pieces)

    def write_to(write: Write) -> None:
        try:
            archive.write_to(write)
        except RuntimeError as error:  # A storage cannot be read. A plain save would fail too, over the old file.
            raise JobError(error) from None

    def unguarded() -> None:
        try:
            file = open(path, "wb")  # noqa: SIM115
        except OSError:
            file = None
        if file is None:
            save_to(path)  # For torch's own exception, which comes before it pickles anything.
            return
        try:
            with file:
                archive.write_to(file.write)
        except OSError as error:
            if is_interruption(error):
                raise
            raise _as_raised(error) from error

    return LibrarySave(_WRITER, FileContent(streamed(write_to), archive.size, data=data), unguarded, _as_raised)


def _prepare_file_object(save_to: SaveTo, file: Any, zipped: bool) -> Callable[[], None]:
    """The script has opened the file itself, so `script_files` protects it. torch must also lose no byte."""
    name = getattr(file, "name", None)

    def write(to: Any) -> None:
        save_to(_WholeWrites(to) if zipped and isinstance(to, io.RawIOBase) else to)

    def write_guarded() -> None:
        try:
            open_hook.call_serializer(write, file)
        except OSError as error:
            if zipped and error.errno in NO_SPACE and not is_interruption(error):
                raise _as_raised(error) from error
            raise

    def save() -> None:
        if not isinstance(name, str) or not os.path.isfile(name) or folders.holding(name):
            write(file)
        elif hasattr(getattr(file, "raw", file), "join_serializer"):  # It reports the save when it is closed.
            with saving_thread():
                write_guarded()
        else:
            with SaveReport(name) as report:
                save_unguarded(name, write_guarded, report)

    return save


class _WholeWrites:
    """An unbuffered file takes at most 2 GiB at a time, and less on a full disk. torch ignores the count."""

    def __init__(self, file: io.RawIOBase) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        # A job's own subclass may return None for "all of it", which torch has always accepted.
        while (written := self._file.write(view)) and written < len(view):
            view = view[written:]
        return len(data)
