"""Reading a checkpoint's zip records for `torch.load`, and checking each CRC before torch sees the bytes.

Uncompressed records in a local file or a `BytesIO` are read straight into their storages, on several threads. Any other
record is read by torch, exactly as it would be without torchward, and its CRC is then computed in memory.
"""

import ctypes
import io
import mmap
import os
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, BinaryIO, cast

import torch

from torchward import formats
from torchward.findings.debug import debug
from torchward.formats.errors import CannotJudge, Corrupt, Truncated
from torchward.formats.source import Source
from torchward.formats.zip.crc import crc32, crc32_combine
from torchward.formats.zip.directory import STORED, Record, data_offset, read_directory
from torchward.serialization.gc_pause import collector_paused
from torchward.serialization.internals import TorchArchive
from torchward.serialization.memory import advise, bytes_of
from torchward.storage.files.thread_pool import ThreadPool, cores

_BLOCK = 64 << 10  # For the zip directory, headers and small records.
_SMALL_RECORD = 128 << 10  # Read through the cached blocks, which is faster than a system call of its own.
_CHUNK = 1 << 20  # Still in the processor's cache when its CRC is computed.
_BYTES_PER_TASK = 16 << 20
_BYTES_PER_THREAD = 4 << 20  # A small file, such as one sample of a dataset, is read with no threads.
_READ_AHEAD = 256 << 20  # The most that a load to a GPU holds on the host, besides the current storage.
_HUGE_PAGE = 2 << 20
_MANY_RECORDS = 100  # Below this, pausing the garbage collector gains nothing.

_ReadInto = Callable[[memoryview, int], int]
"""Fills a buffer from an offset in the file, and returns the number of bytes. It may be called from any thread."""


def unpickle_verified(archive: TorchArchive) -> Any:
    """Finish a load, verifying each record that it reads. Raises `FormatFault` if one is damaged.

    Storages that torch does not read, as with `mmap=True` or `map_location="meta"`, are not verified.
    """
    file = plain_file(archive.file)
    try:
        whole = Source(file or _normalized(archive.file), block_size=_BLOCK)
        source = whole.part(archive.start, whole.size)
        records = read_directory(source)
    except CannotJudge as reason:
        debug("loading without verification: the archive %s", reason)
        return archive.unpickle()
    threads = min(cores(), source.size // _BYTES_PER_THREAD)
    gc_setting = collector_paused() if len(records) > _MANY_RECORDS else nullcontext()
    with ThreadPool(threads if threads > 1 else 0) as pool, gc_setting:
        reader = _VerifiedReader(archive, source, records, _direct_reader(file), pool)
        loaded = archive.unpickle(reader)
        reader.finish()
    return loaded


def verify_whole(file: BinaryIO, start: int, name: str) -> "formats.CheckResult":
    """Check all of the checkpoint that begins at `start` in `file`, as `torchward check` does."""
    file = plain_file(file) or _normalized(file)
    file.seek(start)
    return formats.verify_file(file, name)


def plain_file(file: Any) -> BinaryIO | None:
    """Return the local file or `BytesIO` whose bytes `file` gives unchanged, if there is one.

    Only exact types count. A subclass or a proxy may decrypt or decompress, and still expose `raw` and `fileno`.
    """
    if (type(file).__module__, type(file).__name__) == ("fsspec.implementations.local", "LocalFileOpener"):
        file = file.f  # Lightning loads through one of these.
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedRandom) else file
    return cast(BinaryIO, file) if type(raw) is io.FileIO or type(file) is io.BytesIO else None


class _NormalizedFile:
    """Gives any file object that torch accepts the `seek` and `read` of a regular file.

    torch ignores what `seek` returns. `mmap.mmap` returns None, and the views of `torch.distributed.checkpoint` return
    a position in the whole shard.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.tell = file.tell
        self._size = self.seek(0, os.SEEK_END)

    def seek(self, *position: int) -> int:
        self._file.seek(*position)
        return self.tell()

    def read(self, size: int) -> bytes:
        size, data = min(size, self._size - self.tell()), bytearray()
        while len(data) < size and (more := self._file.read(size - len(data))):
            data += more
        return bytes(data)


def _normalized(file: BinaryIO) -> BinaryIO:
    return cast(BinaryIO, _NormalizedFile(file))


def _direct_reader(file: BinaryIO | None) -> _ReadInto | None:
    if isinstance(file, io.BytesIO):
        data = file.getvalue()  # This shares the memory, whereas `getbuffer` may copy it.
        address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0

        def copy_into(buffer: memoryview, offset: int) -> int:
            size = max(0, min(len(buffer), len(data) - offset))
            ctypes.memmove(ctypes.byref(ctypes.c_char.from_buffer(buffer)), address + offset, size)  # Releases the GIL.
            return size

        return copy_into
    if sys.platform == "win32" or file is None or not hasattr(os, "preadv"):
        return None
    fd = file.fileno()
    return lambda buffer, offset: os.preadv(fd, [buffer], offset)


class _VerifiedReader:
    """The `RecordReader` for one load. `source` is the archive alone, and `read_into` takes offsets in the file."""

    def __init__(
        self,
        archive: TorchArchive,
        source: Source,
        records: Sequence[Record],
        read_into: _ReadInto | None,
        pool: ThreadPool,
    ) -> None:
        self._archive = archive
        self._source = source
        self._read_into = read_into
        self._pool = pool
        self._records = _by_name(records)
        self._unread = dict(self._records)
        self._upcoming = deque(
            name
            for name, record in self._records.items()
            if record.size > _SMALL_RECORD and record.method == STORED and name.startswith("data/")
        )
        self._started: dict[str, tuple[torch.UntypedStorage, list[Future[int]]]] = {}
        self._bytes_ahead = 0
        self._last_read: Record | None = None

    def read(self, name: str) -> bytes:
        if (record := self._take(name)) is None:
            return self._archive.read(name)
        data = self._read_directly(record) if self._is_direct(record) else self._archive.read(name)
        _check(record, crc32(data), len(data))
        return data

    def storage(self, name: str, size: int) -> torch.UntypedStorage:
        if (record := self._take(name)) is None:
            return self._archive.storage(name, size)
        if record.size != size:
            raise Corrupt(f"has {record.size:,} bytes in {name}, where its pickle expects {size:,}")
        if not self._is_direct(record):
            storage = self._archive.storage(name, size)
            crc = _combined_crc(self._submit(storage, None, 0), size) if record.crc else 0
        elif size <= _SMALL_RECORD:
            storage, data = torch.UntypedStorage(size), self._read_directly(record)
            if data:
                bytes_of(storage, size)[: len(data)] = data
            crc, size = crc32(data), len(data)
        else:
            storage, crc = self._read_large(name.lower(), record)
        _check(record, crc, size)
        return storage

    def finish(self) -> None:
        """Verify the records that torch read by itself, and leave the file's position where torch would."""
        archive, position = self._archive, self._archive.file.tell()
        if (last := self._last_read) and self._is_direct(last):
            position = archive.start + data_offset(self._source, last) + last.size
        for name, record in self._unread.items():
            if record.crc and record.method == STORED and not name.startswith("data/"):
                _check(record, self._source.crc(data_offset(self._source, record), record.size), record.size)
        archive.file.seek(position)

    def _take(self, name: str) -> Record | None:
        """Look up a record that torch asks for. If it is missing, torch's reader raises its usual error."""
        record = self._records.get(name := name.lower())
        self._unread.pop(name, None)
        if record is None or record.size:
            self._last_read = record
        return record

    def _is_direct(self, record: Record) -> bool:
        return record.method == STORED and self._read_into is not None

    def _read_directly(self, record: Record) -> bytes:
        return self._source.read(data_offset(self._source, record), record.size)

    def _read_large(self, name: str, record: Record) -> tuple[torch.UntypedStorage, int]:
        if name in self._started:
            storage, tasks = self._started.pop(name)
            self._bytes_ahead -= record.size
        else:
            storage, tasks = self._start_reading(record)
        self._read_ahead()
        return storage, _combined_crc(tasks, record.size)

    def _read_ahead(self) -> None:
        """Start on the next storages in the file, which is the order in which torch asks for them."""
        while self._upcoming:
            if record := self._unread.get(name := self._upcoming[0]):
                if self._bytes_ahead + record.size > _READ_AHEAD:
                    return
                self._started[name] = self._start_reading(record)
                self._bytes_ahead += record.size
            self._upcoming.popleft()

    def _start_reading(self, record: Record) -> tuple[torch.UntypedStorage, list[Future[int]]]:
        storage = _allocate(record.size)
        return storage, self._submit(storage, self._read_into, self._archive.start + data_offset(self._source, record))

    def _submit(self, storage: torch.UntypedStorage, read_into: _ReadInto | None, offset: int) -> list[Future[int]]:
        starts = range(0, storage.nbytes(), _BYTES_PER_TASK)
        return [self._pool.submit(_fill_and_checksum, storage, start, read_into, offset) for start in starts]


def _by_name(records: Sequence[Record]) -> dict[str, Record]:
    """Index records as torch does: without the archive's folder, and ignoring case.

    A name that occurs twice is left out, because only torch knows which of the two it will read.
    """
    names = [record.name.partition("/")[2].lower() for record in records]
    counts = Counter(names)
    return {name: record for name, record in zip(names, records, strict=True) if counts[name] == 1}


def _fill_and_checksum(storage: torch.UntypedStorage, start: int, read_into: _ReadInto | None, offset: int) -> int:
    """Return the CRC of one task's part of a storage. With `read_into`, first fill it from its record at `offset`."""
    view, offset, crc = bytes_of(storage, storage.nbytes())[start : start + _BYTES_PER_TASK], offset + start, 0
    while view:
        if not (count := read_into(view[:_CHUNK], offset) if read_into else len(view)):
            raise Truncated(f"ends at byte {offset:,}")
        crc = crc32(view[:count], crc)
        view, offset = view[count:], offset + count
    return crc


def _combined_crc(tasks: Sequence[Future[int]], size: int) -> int:
    crc = 0
    for start, task in zip(range(0, size, _BYTES_PER_TASK), tasks, strict=True):
        crc = crc32_combine(crc, task.result(), min(_BYTES_PER_TASK, size - start)) if start else task.result()
    return crc


def _check(record: Record, crc: int, size: int) -> None:
    if size < record.size:
        raise Truncated(f"ends inside {record.name}")
    if record.crc not in (crc, 0):  # torch writes 0 when it is told not to compute checksums.
        raise Corrupt(f"fails its checksum in {record.name}")


def _allocate(size: int) -> torch.UntypedStorage:
    """Allocate a storage, on huge pages if it is large. Page faults take most of the time of a large load."""
    storage = torch.UntypedStorage(size)
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        advise(bytes_of(storage, size), mmap.MADV_HUGEPAGE)
    return storage
