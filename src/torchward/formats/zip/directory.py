"""Read a zip's central directory, zip64 included, as strictly as torch's own reader does."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from torchward.formats.errors import CannotJudge, Corrupt, Truncated
from torchward.formats.source import Source

MAX_RECORDS = 1_000_000

STORED, DEFLATED = 0, 8
LOCAL_SIGNATURE = b"PK\x03\x04"
ENTRY_SIGNATURE = b"PK\x01\x02"
LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
"""Signature, flags, method, CRC, stored size, size, and the lengths of the name and of the extra field."""

_ENTRY = struct.Struct("<4s4xHH4xIIIHHHH2xB3xI")
_END_SIGNATURE = b"PK\x05\x06"
_END = struct.Struct("<4xHHHHII2x")
_LOCATOR = struct.Struct("<4s4xQI")
_END64 = struct.Struct("<4sQ4xIIQQQQ")
_LONGEST_COMMENT = 0xFFFF
_IN_ZIP64 = 0xFFFFFFFF
_ENCRYPTED_OR_PATCHED = 0x2061
_IS_FOLDER = 0x10  # For a record with this attribute, torch reads nothing and returns uninitialized memory.


class Record(NamedTuple):
    """One file of an archive. torch writes a `crc` of 0 when it is told to compute none."""

    name: str
    header_offset: int
    size: int
    crc: int
    stored_size: int
    method: int


def read_directory(source: Source) -> list[Record]:
    """Return the records, with their full names (`model/data/0`). Raises `Truncated`, `Corrupt` or `CannotJudge`."""
    count, start, end = _locate(source)
    if count > MAX_RECORDS:
        raise CannotJudge(f"has {count:,} records, past the limit of {MAX_RECORDS:,}")
    records = []
    position = start
    for _ in range(count):
        entry = source.read(position, _ENTRY.size)
        if len(entry) < _ENTRY.size or not entry.startswith(ENTRY_SIGNATURE):
            raise Corrupt(f"has a broken zip directory at byte {position:,}")
        fields = _ENTRY.unpack(entry)
        _, flags, method, crc, stored, size, name_length, extra_length, comment_length, disk, kind, offset = fields
        name = source.read(position + _ENTRY.size, name_length).decode(errors="replace")
        extra_offset = position + _ENTRY.size + name_length
        if _IN_ZIP64 in (size, stored, offset):
            size, stored, offset = with_zip64_values(source.read(extra_offset, extra_length), size, stored, offset)
        following = extra_offset + extra_length + comment_length
        contradictory = (method == STORED and stored != size) or offset + stored > start or following > end
        if contradictory or disk or flags & _ENCRYPTED_OR_PATCHED or (kind & _IS_FOLDER and size):
            raise Corrupt(f"has a broken zip directory at byte {position:,}")
        records.append(Record(name, offset, size, crc, stored, method))
        position = following
    return records


def listed_checksums(source: Source, position: int) -> Iterator[tuple[str, int]]:
    """Yield each name and checksum in the remains of a directory that starts at `position`."""
    for _ in range(MAX_RECORDS):
        entry = source.read(position, _ENTRY.size)
        if len(entry) < _ENTRY.size or not entry.startswith(ENTRY_SIGNATURE):
            return
        _, _, _, crc, _, _, name_length, extra_length, comment_length, *_ = _ENTRY.unpack(entry)
        if len(name := source.read(position + _ENTRY.size, name_length)) == name_length:
            yield name.decode(errors="replace"), crc
        position += _ENTRY.size + name_length + extra_length + comment_length


def data_offset(source: Source, record: Record) -> int:
    """Return where a record's bytes start, which only its local header tells. Raises `Corrupt`."""
    header = source.read(record.header_offset, LOCAL_HEADER.size)
    if len(header) < LOCAL_HEADER.size or not header.startswith(LOCAL_SIGNATURE):
        raise Corrupt(f"has a broken header for {record.name} at byte {record.header_offset:,}")
    return record.header_offset + LOCAL_HEADER.size + header[26] + header[28] + (header[27] + header[29] << 8)


def with_zip64_values(extra: bytes, *fields: int) -> list[int]:
    """Return `fields`, taking each one that overflowed 32 bits from the zip64 part of the extra field."""
    at = 0
    while at + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{min(length, len(extra) - at - 4) // 8}Q", extra, at + 4))
            return [next(wide, field) if field == _IN_ZIP64 else field for field in fields]
        at += 4 + length
    return list(fields)


def _locate(source: Source) -> tuple[int, int, int]:
    """Return the directory's number of records, its start and its end."""
    for reach in (_END.size, _END.size + _LONGEST_COMMENT):
        tail_offset = max(0, source.size - reach)
        tail = source.read(tail_offset, reach)
        if (at := tail.rfind(_END_SIGNATURE, 0, max(0, len(tail) - _END.size + len(_END_SIGNATURE)))) >= 0:
            break
    else:
        raise Truncated("has lost its zip directory")
    end = tail_offset + at
    broken = Corrupt(f"has a broken end of its zip directory at byte {end:,}")
    disk, first_disk, count_here, count, size, start = _END.unpack_from(tail, at)
    locator = source.read(end - _LOCATOR.size, _LOCATOR.size) if end >= _LOCATOR.size else b""
    if locator.startswith(b"PK\x06\x07"):
        _, end, disks = _LOCATOR.unpack(locator)
        end64 = source.read(end, _END64.size)
        if len(end64) < _END64.size or not end64.startswith(b"PK\x06\x06") or disks != 1:
            raise broken
        _, own_size, disk, first_disk, count_here, count, size, start = _END64.unpack(end64)
        if own_size < _END64.size - 12:
            raise broken
    if disk or first_disk or count != count_here or count * _ENTRY.size > size or start + size > end:
        raise broken
    return count, start, start + size
