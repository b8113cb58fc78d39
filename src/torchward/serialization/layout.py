"""The zip archive that `torch.save` writes around a pickle and its storages, byte for byte.

Every record is stored uncompressed: a header that is padded to align the data, the data, and a descriptor with its
CRC. As no length depends on a CRC, the place of every byte is known before the first is written.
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

_LEADING = (b"data.pkl", b".format_version", b".storage_alignment", b"byteorder")
_TRAILING = (b"version", b".data/serialization_id")
_VERSION = b"3\n"
_ID_LENGTH = 40


class ZipLayout:
    """The archive `name` around storages of the given `sizes`. It is `size` bytes long, with them at `offsets`."""

    def __init__(self, name: str, pickled: bytes, sizes: Sequence[int], alignment: int) -> None:
        self._folder = f"{name}/".encode()
        self._leading = (pickled, b"1", b"%d" % alignment, sys.byteorder.encode())
        self._names = _record_names(len(sizes))
        self._sizes = [*map(len, self._leading), *sizes, len(_VERSION), _ID_LENGTH]
        self._starts: list[int] = []
        fixed = _HEADER.size + len(self._folder) + _PADDING.size
        at = extras = 0
        for record, size in zip(self._names, self._sizes, strict=True):
            extra = len(_zip64_extra(size, size, at)) if size >= _MAX_32 or at >= _MAX_32 else 0
            at += fixed + len(record) + extra
            at += -at % alignment
            self._starts.append(at)
            if size:
                at += size + (_DESCRIPTOR_64.size if extra else _DESCRIPTOR.size)
            extras += extra
        directory = len(self._names) * (_ENTRY.size + len(self._folder)) + sum(map(len, self._names)) + extras
        self.size = at + directory + _END_64.size + _LOCATOR_64.size + _END.size
        self.offsets = self._starts[len(_LEADING) : -len(_TRAILING)]

    def pieces(self, storages: Iterable[Iterable[Piece]]) -> Iterator[Piece]:
        """The whole archive, given the pieces of each storage, which are passed on as they are. The rest is `bytes`."""
        entries = []
        at = crc_digest = 0

        def contents() -> Iterator[Iterable[Piece]]:
            yield from zip(self._leading)
            yield from storages
            yield (_VERSION,)
            yield (b"%020d%020d" % (_name_digest(len(self.offsets)), crc_digest),)

        for record, size, start, pieces in zip(self._names, self._sizes, self._starts, contents(), strict=True):
            name = self._folder + record
            wide = size >= _MAX_32 or at >= _MAX_32
            flags = _UTF8 | _HAS_DESCRIPTOR if size else _UTF8
            extra = _zip64_extra(size, 0, at) if wide else b""
            room = start - at - _HEADER.size - len(name)
            yield _HEADER.pack(b"PK\x03\x04", flags, len(name), room) + name + extra + _padding(room - len(extra))
            crc, descriptor = 0, b""
            if size:
                first = True
                for piece in pieces:
                    # torch digests whatever write looks like a descriptor, be it a storage.
                    if first and piece[:4] == _DESCRIPTOR_SIGNATURE and size >= 8:
                        crc_digest = _combine(crc_digest, int.from_bytes(piece[4:8], "little"))
                    first = False
                    crc = crc32(piece, crc)
                    yield piece
                crc_digest = _combine(crc_digest, crc)
                descriptor = (_DESCRIPTOR_64 if wide else _DESCRIPTOR).pack(_DESCRIPTOR_SIGNATURE, crc, size, size)
                yield descriptor
            if wide:
                extra, short, place = _zip64_extra(size, size, at), min(size, _MAX_32), min(at, _MAX_32)
            else:
                short, place = size, at
            entry = _ENTRY.pack(b"PK\x01\x02", flags, crc, short, short, len(name), len(extra), place)
            entries.append(entry + name + extra)
            at = start + size + len(descriptor)
        directory = b"".join(entries)
        yield directory
        yield _end(len(entries), len(directory), at)


def _record_names(storages: int) -> list[bytes]:
    return [*_LEADING, *[b"data/%d" % key for key in range(storages)], *_TRAILING]


@functools.lru_cache
def _name_digest(storages: int) -> int:
    return internals.name_digest(map(bytes.decode, _record_names(storages)[: -len(_TRAILING)]))


def _combine(digest: int, value: int) -> int:
    """`c10::hash_combine`."""
    return (digest ^ (value + 0x9E3779B9 + (digest << 6) + (digest >> 2))) & _MAX_64


@functools.lru_cache
def _padding(length: int) -> bytes:
    return _PADDING.pack(b"FB", length - _PADDING.size).ljust(length, b"Z")


def _zip64_extra(size: int, stored_size: int, at: int) -> bytes:
    fields = ([size, stored_size] if size >= _MAX_32 else []) + ([at] if at >= _MAX_32 else [])
    return struct.pack(f"<HH{len(fields)}Q", 1, 8 * len(fields), *fields)


def _end(count: int, length: int, at: int) -> bytes:
    short = min(count, _MAX_16)
    return (
        _END_64.pack(b"PK\x06\x06", _END_64.size - 12, 0x031E, 45, count, count, length, at)
        + _LOCATOR_64.pack(b"PK\x06\x07", at + length, 1)
        + _END.pack(b"PK\x05\x06", short, short, min(length, _MAX_32), min(at, _MAX_32))
    )
