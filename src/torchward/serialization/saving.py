"""`torchward.save`, and the steps under it that background and distributed saves share."""

import errno
import functools
import io
import os
import pickle
import sys
from dataclasses import dataclass
from typing import IO, Any

from torchward.findings.debug import debug
from torchward.record import channel
from torchward.record.save_report import SaveReport, is_saving
from torchward.serialization import internals, pending
from torchward.serialization.archive import DEFAULT_NAME, DEFAULT_PROTOCOL, Contents, archive_name, can_pack, pack
from torchward.storage.failure import save_error
from torchward.storage.locations import is_url
from torchward.storage.save import save_stream
from torchward.storage.stream import Write
from torchward.storage.sync import sync_file

_ZEROS = 1 << 20


@dataclass(frozen=True)
class Options:
    """The arguments of `torch.save` that follow the file."""

    pickle_module: Any = pickle
    pickle_protocol: int = DEFAULT_PROTOCOL
    _use_new_zipfile_serialization: bool = True
    _disable_byteorder_record: bool = False

    @property
    def packable(self) -> bool:
        """Whether `pack` writes what torch would."""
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
    """Save `obj` as `torch.save` does, to a path, an fsspec URL or a file object.

    Whatever happens, a path holds either the whole old file or the whole new one, and the new one is on the disk when
    this returns. Raises `SaveError` with the system's own errno; or, once `obj` is saved, the error of an earlier
    `save_async` that nobody collected.
    """
    options = Options(pickle_module, pickle_protocol, _use_new_zipfile_serialization, _disable_byteorder_record)
    if isinstance(f, str | os.PathLike):
        path = os.fsdecode(f)
        pending.wait_for(absolute(path))
        with reported(path) as report:
            report.size = store(path, _contents(obj, name_inside(path), options))
    elif callable(getattr(f, "write", None)):
        _store_in(f, _contents(obj, DEFAULT_NAME, options))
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
        raise _explained(error, asked_for or path, contents) from None


def reported(path: str) -> SaveReport:
    """Return a context manager that reports a save to `run`, and that a dying DataLoader worker cannot interrupt."""
    defer_worker_errors()
    return SaveReport(path)


@functools.cache
def defer_worker_errors() -> None:
    """Keep torch's SIGCHLD handler from raising inside a save, as it does when `torchrun` signals a rank's workers.

    The loader still finds its workers dead when it next waits for a batch.
    """
    signal_handling: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if (original := getattr(signal_handling, "_error_if_any_worker_fails", None)) is None:
        debug("this torch has no _error_if_any_worker_fails, so a dying worker can interrupt a save")
        return

    def raise_unless_saving() -> None:
        if not is_saving():
            original()

    signal_handling._error_if_any_worker_fails = raise_unless_saving


def absolute(path: str) -> str:
    """`path`, whatever the working folder becomes."""
    try:
        return path if is_url(path) or os.path.isabs(path) or not path else os.path.join(os.getcwd(), path)
    except FileNotFoundError:  # The working folder has been deleted, and the save will say so.
        return path


def name_of(file: object) -> str:
    return str(getattr(file, "name", "<file object>"))


def name_inside(path: str) -> str:
    return archive_name(path) or DEFAULT_NAME


def _contents(obj: object, name: str, options: Options) -> Contents:
    return pack(obj, name, options.pickle_protocol) if options.packable else _LeftToTorch(obj, options)


@dataclass(frozen=True)
class _LeftToTorch:
    """The plain path: torch makes the bytes, and we still write them."""

    obj: object
    options: Options
    size: None = None

    def write_to(self, write: Write) -> None:
        sink = _Sink(write)
        try:
            internals.unguarded("save")(self.obj, sink, **vars(self.options))
        finally:
            if sink.error is not None:
                raise sink.error from None  # torch goes on to close the archive, and raises "unexpected pos" instead.


class _Sink:
    """As much of a file as `torch.save` uses."""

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
        """Only ever forward from here, over the data that `skip_data` leaves out."""
        for start in range(0, distance, _ZEROS):
            self.write(bytes(min(_ZEROS, distance - start)))

    def flush(self) -> None:
        pass


def _store_in(file: IO[bytes], contents: Contents) -> None:
    try:
        contents.write_to(functools.partial(_write_fully, file))
        file.flush()
        if isinstance(raw := getattr(file, "raw", file), io.FileIO):
            sync_file(raw.fileno())
    except OSError as error:
        raise _explained(error, name_of(file), contents) from None


def _explained(error: OSError, path: str, contents: Contents) -> OSError:
    if error.errno is None:  # Not from the system: a signal handler's TimeoutError, or a file opened for reading.
        return error
    return save_error(error, path, needed=contents.size, rank=channel.current_rank())


def _write_fully(file: IO[bytes], data: bytes | memoryview) -> None:
    """An unbuffered file may take only a part, and torch would let the rest vanish."""
    if not isinstance(file, io.RawIOBase):
        file.write(data)
        return
    view = memoryview(data)
    while view:
        if (written := file.write(view)) is None:
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        view = view[written:]
