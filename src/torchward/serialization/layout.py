"""The zip archive that `torch.save` writes around a pickle and its storages, reproduced byte for byte.

Every record is stored uncompressed: a header that is padded to align the data, the data, and a descriptor with its
CRC. No length depends on a CRC, so every offset is known before anything is written. The original is torch's
`caffe2/serialize/inline_container.cc`, with miniz.
"""

import functools
import itertools
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchward.formats.zip.crc import crc32
from torchward.serialization import internals

StorageData = bytes | Iterator[bytes | memoryview]
"""A storage's bytes, or an iterator that puts them into the file itself and yields them, piece by piece."""

_BATCH = 128 << 10  # Smaller pieces are gathered into one write.

_HEADER = struct.Struct("<4s2xH18xHH")
_HEADER_SIZE = _HEADER.size
_PADDING = struct.Struct("<2sH")
_DESCRIPTOR = struct.Struct("<4sIII")
_DESCRIPTOR_64 = struct.Struct("<4sIQQ")
_ENTRY = struct.Struct("<4s4xH6xIIIHH10xI")
_END_64 = struct.Struct("<4sQHH8xQQQQ")
_LOCATOR_64 = struct.Struct("<4s4xQI")
_END = struct.Struct("<4s4xHHII2x")

_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_UTF8, _HAS_DESCRIPTOR = 0x800, 0x8
_MAX_16, _MAX_32, _MAX_64 = (1 << 16) - 1, (1 << 32) - 1, (1 << 64) - 1

_RECORDS_BEFORE_DATA = (b"data.pkl", b".format_version", b".storage_alignment", b"byteorder")
_RECORDS_AFTER_DATA = (b"version", b".data/serialization_id")
_VERSION = b"3\n"
_ID_LENGTH = 40


class ZipLayout:
    """The layout of an archive whose storages have the given `sizes`. They start at `offsets`, in `size` bytes."""

    def __init__(self, name: str, pickled: bytes, sizes: Sequence[int], alignment: int) -> None:
        self._folder = f"{name}/".encode()
        self._before_data = (pickled, b"1", b"%d" % alignment, sys.byteorder.encode())
        self._names = _record_names(len(sizes))
        self._sizes = [*map(len, self._before_data), *sizes, len(_VERSION), _ID_LENGTH]
        self._starts: list[int] = []
        fixed = _HEADER_SIZE + len(self._folder) + _PADDING.size
        offset = extras = 0
        for record, size in zip(self._names, self._sizes, strict=True):
            extra = len(_zip64_extra(size, size, offset)) if size >= _MAX_32 or offset >= _MAX_32 else 0
            offset += fixed + len(record) + extra
            offset += -offset % alignment
            self._starts.append(offset)
            if size:
                offset += size + (_DESCRIPTOR_64.size if extra else _DESCRIPTOR.size)
            extras += extra
        directory = len(self._names) * (_ENTRY.size + len(self._folder)) + sum(map(len, self._names)) + extras
        self.size = offset + directory + _END_64.size + _LOCATOR_64.size + _END.size
        self.offsets = self._starts[len(_RECORDS_BEFORE_DATA) : -len(_RECORDS_AFTER_DATA)]

    def write_to(self, write: Callable[[bytes], object], storages: Iterable[StorageData]) -> None:
        """Pass the whole archive to `write` in order, apart from the storages that write themselves."""
        batch: list[bytes] = []
        entries: list[bytes] = []
        hashed: list[int] = []
        offset = written = 0

        def last_records() -> Iterator[bytes]:
            yield _VERSION
            yield b"%020d%020d" % (_name_digest(len(self.offsets)), _crc_digest(hashed))

        folder, contents = self._folder, itertools.chain(self._before_data, storages, last_records())
        for record, size, start, data in zip(self._names, self._sizes, self._starts, contents, strict=True):
            name, flags = folder + record, _UTF8 | _HAS_DESCRIPTOR if size else _UTF8
            name_length = len(name)
            extra_length = start - offset - _HEADER_SIZE - name_length
            if size < _MAX_32 and offset < _MAX_32:
                descriptor, size_32, offset_32, extra = _DESCRIPTOR, size, offset, b""
                padding = _padding(extra_length)
            else:
                descriptor, size_32, offset_32 = _DESCRIPTOR_64, min(size, _MAX_32), min(offset, _MAX_32)
                extra = _zip64_extra(size, size, offset)
                padding = _zip64_extra(size, 0, offset) + _padding(extra_length - len(extra))
            batch += _HEADER.pack(b"PK\x03\x04", flags, name_length, extra_length), name, padding
            if start - written > _BATCH or not isinstance(data, bytes):
                write(b"".join(batch))
                batch, written = [], start
            if isinstance(data, bytes):
                crc, head = crc32(data), data
                batch.append(data)
            else:
                crc, head = _checksum_and_head(data)
            offset = start + size
            if size:
                # torch hashes any write that starts like a descriptor into `serialization_id`, even a storage.
                if head[:4] == _DESCRIPTOR_SIGNATURE and size >= 8:
                    hashed.append(int.from_bytes(head[4:8], "little"))
                hashed.append(crc)
                batch.append(descriptor.pack(_DESCRIPTOR_SIGNATURE, crc, size, size))
                offset += descriptor.size
            entry = _ENTRY.pack(b"PK\x01\x02", flags, crc, size_32, size_32, name_length, len(extra), offset_32)
            entries += entry, name, extra
        directory = b"".join(entries)
        write(b"".join([*batch, directory, _end_of_directory(len(self._names), len(directory), offset)]))


def _checksum_and_head(pieces: Iterable[bytes | memoryview]) -> tuple[int, bytes]:
    crc, head = 0, b""
    for piece in pieces:
        crc, head = crc32(piece, crc), head + piece[: 8 - len(head)]
    return crc, head


def _record_names(storages: int) -> list[bytes]:
    return [*_RECORDS_BEFORE_DATA, *[b"data/%d" % key for key in range(storages)], *_RECORDS_AFTER_DATA]


@functools.lru_cache
def _name_digest(storages: int) -> int:
    return internals.name_digest(map(bytes.decode, _record_names(storages)[: -len(_RECORDS_AFTER_DATA)]))


def _crc_digest(values: list[int]) -> int:
    """Mix the values as `c10::hash_combine` does."""
    digest = 0
    for value in values:
        digest = (digest ^ (value + 0x9E3779B9 + (digest << 6) + (digest >> 2))) & _MAX_64
    return digest


@functools.lru_cache
def _padding(length: int) -> bytes:
    return _PADDING.pack(b"FB", length - _PADDING.size).ljust(length, b"Z")


def _zip64_extra(size: int, stored_size: int, offset: int) -> bytes:
    fields = ([size, stored_size] if size >= _MAX_32 else []) + ([offset] if offset >= _MAX_32 else [])
    return struct.pack(f"<HH{len(fields)}Q", 1, 8 * len(fields), *fields)


def _end_of_directory(count: int, length: int, offset: int) -> bytes:
    count_16 = min(count, _MAX_16)
    return (
        _END_64.pack(b"PK\x06\x06", _END_64.size - 12, 0x031E, 45, count, count, length, offset)
        + _LOCATOR_64.pack(b"PK\x06\x07", offset + length, 1)
        + _END.pack(b"PK\x05\x06", count_16, count_16, min(length, _MAX_32), min(offset, _MAX_32))
    )
