"""`torchward.save`, and the steps that background and distributed saves share with it."""

import errno
import functools
import io
import os
import pickle
from dataclasses import dataclass
from typing import IO, Any

from torchward.record import channel
from torchward.record.save_report import SaveReport
from torchward.serialization import internals, pending
from torchward.serialization.archive import DEFAULT_NAME, DEFAULT_PROTOCOL, Contents, archive_name, can_pack, pack
from torchward.storage.failure import save_error
from torchward.storage.files.stream import Write
from torchward.storage.locations import is_url
from torchward.storage.save import save_stream
from torchward.storage.sync import sync_file

_ZEROS_PER_WRITE = 1 << 20


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of `torch.save` that follow the file."""

    pickle_module: Any = pickle
    pickle_protocol: int = DEFAULT_PROTOCOL
    _use_new_zipfile_serialization: bool = True
    _disable_byteorder_record: bool = False

    @property
    def packable(self) -> bool:
        """Whether `pack` produces the same bytes as `torch.save` with these options."""
        usual = self._use_new_zipfile_serialization and not self._disable_byteorder_record
        return usual and self.pickle_module is pickle and can_pack()


def save(
    obj: object,
    f: str | os.PathLike[str] | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Save `obj` like `torch.save`, but atomically and durably. The file has the same bytes.

    Whether the disk fills or the process is killed, a path holds either the complete old file or the complete new one.
    The new file is on the disk when the call returns.

    Args:
        obj: The object to save.
        f: A path, an fsspec URL or a file object. A file object is flushed and synced, which is not atomic.
        pickle_module: As in `torch.save`.
        pickle_protocol: As in `torch.save`.
        _use_new_zipfile_serialization: As in `torch.save`.
        _disable_byteorder_record: As in `torch.save`.

    Raises:
        SaveError: The write failed. This is an `OSError` with the system's `errno`, and it explains the cause. It is
            also raised, after `obj` has been saved, for an earlier `save_async` whose failure nobody collected.
        TypeError: `f` is not a path, a URL or a file object.

    Example:
        >>> torchward.save({"model": model.state_dict(), "step": step}, "ckpt/model.pt")
    """
    options = SaveOptions(pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record)
    if isinstance(f, str | os.PathLike):
        path = os.fsdecode(f)
        pending.wait_for(absolute(path))
        with reported(path) as report:
            report.size = store(path, _contents(obj, name_inside(path), options))
    elif callable(getattr(f, "write", None)):
        _write_to_file_object(f, _contents(obj, DEFAULT_NAME, options))
    else:
        raise TypeError(f"expected a path, a URL or a file with a `write` method, not {type(f).__name__}")
    pending.raise_uncollected()


def store(path: str, contents: Contents, *, asked_for: str | None = None) -> int:
    """Write `contents` to a path or URL, atomically and durably, and return their size. Raises `SaveError`."""
    try:
        if not path:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return save_stream(path, contents.write_to, contents.size, SaveReport(path))
    except OSError as error:
        raise _as_save_error(error, asked_for or path, contents) from None


def reported(path: str) -> SaveReport:
    """Return a context manager that reports a save to `run`, and that a dying DataLoader worker cannot interrupt."""
    internals.defer_worker_errors()
    return SaveReport(path)


def absolute(path: str) -> str:
    """Return a form of `path` that stays valid if the working directory changes. Symlinks and `..` are kept."""
    try:
        return path if is_url(path) or os.path.isabs(path) or not path else os.path.join(os.getcwd(), path)
    except FileNotFoundError:  # The working directory has been deleted, which the save will report.
        return path


def name_of(file: object) -> str:
    """Return the name of a file object, for messages."""
    return str(getattr(file, "name", "<file object>"))


def name_inside(path: str) -> str:
    """Return the folder name to use inside the archive, even for a path that torch would refuse."""
    return archive_name(path) or DEFAULT_NAME


def _contents(obj: object, name: str, options: SaveOptions) -> Contents:
    return pack(obj, name, options.pickle_protocol) if options.packable else _SerializedByTorch(obj, options)


@dataclass(frozen=True)
class _SerializedByTorch:
    """The fallback when `pack` cannot be used: torch produces the bytes, and torchward still writes them."""

    obj: object
    options: SaveOptions
    size: None = None

    def write_to(self, write: Write) -> None:
        sink = _FileForTorch(write)
        try:
            internals.unguarded("save")(self.obj, sink, **vars(self.options))
        finally:
            if sink.error is not None:
                raise sink.error from None  # torch 2.1 to 2.13 would replace it with an "unexpected pos" error.


class _FileForTorch:
    """The part of the file interface that `torch.save` uses. It remembers the first error of `write`."""

    def __init__(self, write: Write) -> None:
        self._write = write
        self.error: BaseException | None = None

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        try:
            if self.error is None:
                self._write(view)
        except BaseException as error:
            self.error = error
            raise
        return len(view)

    def seek(self, distance: int, whence: int) -> None:
        """torch seeks only forward from the current position, over the data that `skip_data` leaves out."""
        for start in range(0, distance, _ZEROS_PER_WRITE):
            self.write(bytes(min(_ZEROS_PER_WRITE, distance - start)))

    def flush(self) -> None:
        pass


def _write_to_file_object(file: IO[bytes], contents: Contents) -> None:
    try:
        contents.write_to(functools.partial(_write_fully, file))
        file.flush()
        if isinstance(raw := getattr(file, "raw", file), io.FileIO):
            sync_file(raw.fileno())
    except OSError as error:
        raise _as_save_error(error, name_of(file), contents) from None


def _as_save_error(error: OSError, path: str, contents: Contents) -> OSError:
    if error.errno is None:  # Not from the system: a signal handler's TimeoutError, or a file opened for reading.
        return error
    return save_error(error, path, needed=contents.size, rank=channel.current_rank())


def _write_fully(file: IO[bytes], data: bytes | memoryview) -> None:
    """Repeat short writes. An unbuffered file takes at most 2 GiB at a time, and torch would drop the rest."""
    if not isinstance(file, io.RawIOBase):
        file.write(data)
        return
    view = memoryview(data)
    while view:
        if (written := file.write(view)) is None:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        view = view[written:]
