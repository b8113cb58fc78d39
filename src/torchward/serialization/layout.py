"""The zip archive that `torch.save` writes around a pickle and its storages, reproduced byte for byte.

Every record is stored uncompressed: a header that is padded to align the data, the data, and a descriptor with its
CRC. No length depends on a CRC, so every offset is known before anything is written. The original is torch's
`caffe2/serialize/inline_container.cc`, with miniz.
"""

import functools
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence

from torchward.formats.zip.crc import crc32
from torchward.serialization import internals

Piece = bytes | memoryview

_HEADER = struct.Struct("<4s2xH18xHH")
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
        fixed = _HEADER.size + len(self._folder) + _PADDING.size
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

    def pieces(self, storages: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
        """Yield the whole archive. Each storage's pieces are passed on unchanged, and everything else is `bytes`."""
        entries = []
        offset = crc_digest = 0

        def contents() -> Iterator[Iterable[Piece]]:
            yield from zip(self._before_data)
            yield from storages
            yield (_VERSION,)
            yield (b"%020d%020d" % (_name_digest(len(self.offsets)), crc_digest),)

        for record, size, start, pieces in zip(self._names, self._sizes, self._starts, contents(), strict=True):
            name = self._folder + record
            is_zip64 = size >= _MAX_32 or offset >= _MAX_32
            flags = _UTF8 | _HAS_DESCRIPTOR if size else _UTF8
            extra = _zip64_extra(size, 0, offset) if is_zip64 else b""
            extra_length = start - offset - _HEADER.size - len(name)
            header = _HEADER.pack(b"PK\x03\x04", flags, len(name), extra_length)
            yield header + name + extra + _padding(extra_length - len(extra))
            crc, descriptor = 0, b""
            if size:
                first = True
                for piece in pieces:
                    # torch hashes any write that starts like a descriptor into `serialization_id`, even a storage.
                    if first and piece[:4] == _DESCRIPTOR_SIGNATURE and size >= 8:
                        crc_digest = _hash_combine(crc_digest, int.from_bytes(piece[4:8], "little"))
                    first = False
                    crc = crc32(piece, crc)
                    yield piece
                crc_digest = _hash_combine(crc_digest, crc)
                descriptor = (_DESCRIPTOR_64 if is_zip64 else _DESCRIPTOR).pack(_DESCRIPTOR_SIGNATURE, crc, size, size)
                yield descriptor
            if is_zip64:
                extra = _zip64_extra(size, size, offset)
            size_32, offset_32 = min(size, _MAX_32), min(offset, _MAX_32)
            entry = _ENTRY.pack(b"PK\x01\x02", flags, crc, size_32, size_32, len(name), len(extra), offset_32)
            entries.append(entry + name + extra)
            offset = start + size + len(descriptor)
        directory = b"".join(entries)
        yield directory
        yield _end_of_directory(len(entries), len(directory), offset)


def _record_names(storages: int) -> list[bytes]:
    return [*_RECORDS_BEFORE_DATA, *[b"data/%d" % key for key in range(storages)], *_RECORDS_AFTER_DATA]


@functools.lru_cache
def _name_digest(storages: int) -> int:
    return internals.name_digest(map(bytes.decode, _record_names(storages)[: -len(_RECORDS_AFTER_DATA)]))


def _hash_combine(digest: int, value: int) -> int:
    """Mix `value` into `digest`, as `c10::hash_combine` does."""
    return (digest ^ (value + 0x9E3779B9 + (digest << 6) + (digest >> 2))) & _MAX_64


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
