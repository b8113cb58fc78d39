"""Letting torch's C++ writer fill a temporary file, and finding out why it failed. Tested on torch 2.1 to 2.14."""

import errno
import functools
import io
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from torchward.findings.debug import debug
from torchward.findings.interruptions import is_interruption
from torchward.guard import internals
from torchward.guard.saves.faults import chain
from torchward.storage import syscalls
from torchward.storage.failure import JobError, WriteError
from torchward.storage.files.commit import TempFile
from torchward.storage.sync import write_all

SaveTo = Callable[[Any], object]
"""Saves to a path or a file object."""

_WRITER_ERROR = re.compile("PytorchStreamWriter failed|unexpected pos|iostream error")
_PROBE_BYTES = 1 << 20
_END_RECORD = b"PK\x05\x06"
_END_RECORD_BYTES = 22


def alias(real: str, asked_for: str) -> str:
    """Return a name that opens `real`, but gives the archive the inner folder of a save to `asked_for`.

    torch takes that folder's name from after the last slash of either kind, and the system reads up to the NUL.
    """
    return f"{real}\0\\{os.path.basename(asked_for)}"


@functools.cache
def takes_aliases() -> bool:
    try:
        return internals.inner_folder_name(torch, alias(os.devnull, "probe.pt")) == "probe"
    except Exception as error:
        debug("torch's writer takes no alias, so it writes through a file object: %r", error)
        return False


def write_by_name(temp: TempFile, save_to: SaveTo, name: object) -> None:
    """Let torch open `temp` as `name`. torch loses the errno, so after a failure one more write recovers it."""
    try:
        save_to(name)
    except Exception as error:
        from_writer = not is_interruption(error) and any(_WRITER_ERROR.search(str(link)) for link in chain(error))
        code = _probe(temp) if from_writer else None
        if not temp.in_place:
            syscalls.ftruncate(temp.fd, 0)  # The failed writer keeps the file, and its space, while the error lives.
        raise (JobError(error) if code is None else WriteError(code, error)) from None
    if not _has_an_end(temp):  # Older versions do not notice when their last write fails.
        raise WriteError(_probe(temp) or errno.EIO)


def write_by_file(temp: TempFile, save_to: SaveTo) -> None:
    raw = _ErrnoRecordingFile(temp.fd, "wb", closefd=False)
    file = io.BufferedWriter(raw)
    try:
        with raw:  # Closed from below, so that a second failure, of the flush, does not replace torch's exception.
            save_to(file)
            file.flush()
    except Exception as error:
        # The legacy format writes to the descriptor itself.
        code = raw.code or (_probe(temp) if str(error).startswith("write(): fd") else None)
        if code is None or is_interruption(error):
            raise JobError(error) from None
        raise WriteError(code, error) from None


def measure(save_to: SaveTo) -> int | None:
    """Return the approximate size of the file, by saving it to a sink that only counts."""
    counter = _Counter()
    try:
        save_to(counter)
    except Exception as error:
        if is_interruption(error):
            raise
        return None
    return counter.size


def as_runtime_error(writer: str) -> Callable[[OSError], BaseException]:
    """torch raises `RuntimeError` for a full disk, and jobs catch that."""

    def convert(error: OSError) -> BaseException:
        return RuntimeError(f"{writer} failed: {error}")

    return convert


def _probe(temp: TempFile) -> int | None:
    try:
        os.lseek(temp.fd, 0, os.SEEK_END)
        write_all(temp.fd, bytes(_PROBE_BYTES))
        syscalls.fsync(temp.fd)
    except OSError as error:
        return error.errno
    return None


def _has_an_end(temp: TempFile) -> bool:
    with open(temp.path, "rb", buffering=0) as file:
        file.seek(max(0, os.fstat(temp.fd).st_size - _END_RECORD_BYTES))
        return file.read(len(_END_RECORD)) == _END_RECORD


class _ErrnoRecordingFile(io.FileIO):
    code: int | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.code = error.errno
            raise


class _Counter(io.RawIOBase):
    size = _position = 0

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def write(self, data: Any, /) -> int:
        written = memoryview(data).nbytes
        self.size = max(self.size, self.seek(written, os.SEEK_CUR))
        return written
