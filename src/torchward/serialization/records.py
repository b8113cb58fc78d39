"""Reading an archive's records straight into storages, and handing none over before its CRC has matched."""

import ctypes
import functools
import io
import mmap
import os
import sys
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import BinaryIO

import torch

from torchward.formats.errors import Corrupt, Incomplete, Truncated
from torchward.formats.source import Source
from torchward.formats.zip.crc import crc32, crc32_combine
from torchward.formats.zip.directory import Record, data_offset
from torchward.storage.thread_pool import ThreadPool

_SMALL = 128 << 10  # Below it, a thread costs more than the read.
_CHUNK = 1 << 20  # Still in the processor's cache when its CRC is taken.
_SHARE = 16 << 20  # What one thread reads at a time.
_READ_AHEAD = 256 << 20  # All that a load to a GPU holds on the host, beside the storage in hand.

_Reading = tuple[torch.UntypedStorage, list[Future[int]]]


class CheckedRecords:
    """The uncompressed `records` of the archive `source`, which begins at `start` in `file`. Raises `Fault`."""

    def __init__(self, file: BinaryIO, start: int, source: Source, records: Sequence[Record], crew: ThreadPool) -> None:
        self._file = file
        self._start = start
        self._source = source
        self._crew = crew
        self._records = {record.name.partition("/")[2].lower(): record for record in records}
        self._unread = dict.fromkeys(records)
        self._positional = hasattr(os, "preadv") and type(getattr(file, "raw", file)) is io.FileIO
        self._upcoming = deque(record for record in records if record.size > _SMALL and "/data/" in record.name)
        self._ahead: dict[Record, _Reading] = {}
        self._bytes_ahead = 0

    def read(self, name: str) -> bytes:
        return self._read_whole(self._take(name))

    def storage(self, name: str, size: int) -> torch.UntypedStorage:
        record = self._take(name)
        if record.size != size:
            raise Corrupt(f"has {record.size:,} bytes in {name}, where its pickle expects {size:,}")
        if size <= _SMALL:
            storage = torch.UntypedStorage(size)
            ctypes.memmove(storage.data_ptr(), self._read_whole(record), size)
            return storage
        if not self._positional:
            return self._copy(record)
        if record in self._ahead:
            storage, shares = self._ahead.pop(record)
            self._bytes_ahead -= size
        else:
            storage, shares = self._begin(record)
        self._read_ahead()
        crc = 0
        for at, share in zip(range(0, size, _SHARE), shares, strict=True):
            crc = crc32_combine(crc, share.result(), min(_SHARE, size - at))
        _check(record, crc, size)
        return storage

    def check_the_rest(self) -> None:
        """Verify what torch read by itself, or not at all. Storages that it did not want are left unread."""
        for record in self._unread:
            if not record.name.partition("/")[2].startswith("data/"):
                _check(record, self._source.crc(data_offset(self._source, record), record.size), record.size)

    def _take(self, name: str) -> Record:
        if (record := self._records.get(name.lower())) is None:  # torch ignores case.
            raise Incomplete(f"lacks its record {name}")
        self._unread.pop(record, None)
        return record

    def _read_whole(self, record: Record) -> bytes:
        data = self._source.read(data_offset(self._source, record), record.size)
        _check(record, crc32(data), len(data))
        return data

    def _read_ahead(self) -> None:
        """torch asks for storages in the order of the file."""
        while self._upcoming:
            if (record := self._upcoming[0]) in self._unread:
                if self._bytes_ahead + record.size > _READ_AHEAD:
                    return
                self._ahead[record] = self._begin(record)
                self._bytes_ahead += record.size
            self._upcoming.popleft()

    def _begin(self, record: Record) -> _Reading:
        storage = _allocate(record.size)
        offset = self._start + data_offset(self._source, record)
        shares = range(0, record.size, _SHARE)
        return storage, [self._crew.submit(_read_share, self._file.fileno(), offset, storage, at) for at in shares]

    def _copy(self, record: Record) -> torch.UntypedStorage:
        """Through the blocks of the source, so that nothing is downloaded twice."""
        storage = _allocate(record.size)
        at = crc = 0
        for chunk in self._source.chunks(data_offset(self._source, record), record.size):
            ctypes.memmove(storage.data_ptr() + at, chunk, len(chunk))
            at, crc = at + len(chunk), crc32(chunk, crc)
        _check(record, crc, at)
        return storage


def _read_share(fd: int, offset: int, storage: torch.UntypedStorage, at: int) -> int:
    """Fill one share, from `at`, of the storage that is at `offset` in a file. Returns its CRC."""
    view = memoryview((ctypes.c_char * _SHARE).from_address(storage.data_ptr() + at)).cast("B")
    view, crc = view[: storage.nbytes() - at], 0
    while view:
        if not (count := os.preadv(fd, [view[:_CHUNK]], offset + at)):
            raise Truncated(f"ends at byte {offset + at:,}")
        crc = crc32(view[:count], crc)
        view, at = view[count:], at + count
    return crc


def _check(record: Record, crc: int, size: int) -> None:
    if size < record.size:
        raise Truncated(f"ends inside {record.name}")
    if record.crc not in (crc, 0):  # torch writes 0 when it is told to compute none.
        raise Corrupt(f"fails its checksum in {record.name}")


def _allocate(size: int) -> torch.UntypedStorage:
    """Most of a large load is page faults, and a huge page takes one for 512."""
    storage = torch.UntypedStorage(size)
    if sys.platform == "linux":
        into_page = storage.data_ptr() % mmap.PAGESIZE
        _madvise()(storage.data_ptr() - into_page, size + into_page, mmap.MADV_HUGEPAGE)
    return storage


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    call = ctypes.CDLL(None).madvise
    call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return call
