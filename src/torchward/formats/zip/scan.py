"""Find a zip's records without its directory, by walking their local headers.

torch leaves sizes and checksums out of local headers, and puts them in a descriptor after each record.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torchward.formats.errors import CannotJudge, FormatFault
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import (
    ENTRY_SIGNATURE,
    LOCAL_HEADER,
    LOCAL_SIGNATURE,
    MAX_RECORDS,
    STORED,
    Record,
    with_zip64_values,
)

MAX_BROKEN_HEADERS = 1000
_MAX_FRUITLESS_SEARCHES = 3  # Each one reads the rest of the file.

_EXTRA_FIELD = struct.Struct("<2sH")
_HAS_DESCRIPTOR = 0x8
_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
_DESCRIPTORS = struct.Struct("<4sIII"), struct.Struct("<4sIQQ")


class HeaderScan(NamedTuple):
    records: list[Record]  # The records that are there at their full length.
    started: list[str]  # The names of all records whose header was found.
    end: int  # Where the last whole record ends.
    has_gaps: bool
    stop: int  # Where the scan ended, which is at the directory if it got that far.


class _LocalHeader(NamedTuple):
    record: Record
    data_offset: int
    has_descriptor: bool


def scan(source: Source) -> HeaderScan:
    records: list[Record] = []
    started: list[str] = []
    sizes: dict[str, int] = {}
    has_gaps = False
    position = end = broken = fruitless = 0
    while source.read(position, 4) != ENTRY_SIGNATURE and broken <= MAX_BROKEN_HEADERS:
        if len(started) > MAX_RECORDS:
            raise CannotJudge(f"has more records than the limit of {MAX_RECORDS:,}")
        whole = None
        if header := _read_header(source, position):
            name = header.record.name
            if broken and sizes and name.endswith("/data.pkl"):
                break  # This is the start of another checkpoint, stored inside a tensor.
            started.append(name)
            whole = _measure(source, header, sizes.get(name))
            fruitless += whole is None and name not in sizes
        if whole is not None:
            record, position = whole
            end, has_gaps = position, broken > 0
            records.append(record)
            if not sizes and record.name.endswith("/data.pkl"):
                sizes = {record.name: record.size} | _storage_sizes(source, record)
            continue
        broken += 1
        skip_to = header.data_offset + sizes.get(header.record.name, 0) if header else position + 1
        following = next(source.find(LOCAL_SIGNATURE, skip_to), None)
        if following is None or fruitless > _MAX_FRUITLESS_SEARCHES:
            break
        position = following
    return HeaderScan(records, started, min(end, source.size), has_gaps, position)


def _read_header(source: Source, position: int) -> _LocalHeader | None:
    fixed = source.read(position, LOCAL_HEADER.size)
    if len(fixed) < LOCAL_HEADER.size or not fixed.startswith(LOCAL_SIGNATURE):
        return None
    _, flags, method, crc, stored, size, name_length, extra_length = LOCAL_HEADER.unpack(fixed)
    rest = source.read(position + LOCAL_HEADER.size, name_length + extra_length)
    if len(rest) < name_length or _padding_end(rest[name_length:]) not in (None, extra_length):
        return None  # A wrong length could lead to another record's bytes, and to the checksum that goes with them.
    size, stored = with_zip64_values(rest[name_length:], size, stored)
    record = Record(rest[:name_length].decode(errors="replace"), position, size, crc, stored, method)
    data_offset = position + LOCAL_HEADER.size + name_length + extra_length
    return _LocalHeader(record, data_offset, bool(flags & _HAS_DESCRIPTOR))


def _padding_end(extra: bytes) -> int | None:
    """Return where torch's padding, the last extra field, claims to end. None for another program's header."""
    at = 0
    while at + _EXTRA_FIELD.size <= len(extra):
        kind, length = _EXTRA_FIELD.unpack_from(extra, at)
        at += _EXTRA_FIELD.size + int(length)
        if kind == b"FB":
            return at
    return None


def _measure(source: Source, header: _LocalHeader, expected: int | None) -> tuple[Record, int] | None:
    """Return the record with its sizes and checksum, and where the next one starts. None if its end is not found."""
    record, start = header.record, header.data_offset
    if not header.has_descriptor:
        if not record.stored_size and not b"PK".startswith(source.read(start, 2)):
            return None  # It is not empty: the flag for its descriptor was lost.
        end, is_plausible = start + record.stored_size, record.method != STORED or record.size == record.stored_size
        return (record, end) if end <= source.size and is_plausible else None
    if expected is None or record.method != STORED:
        return next(_from_descriptors(source, header, source.find(_DESCRIPTOR_SIGNATURE, start)), None)
    end = start + expected
    if whole := next(_from_descriptors(source, header, [end]), None):
        return whole
    tail = source.read(end, _DESCRIPTORS[1].size)
    if end <= source.size and len(tail) < _DESCRIPTORS[1].size and _DESCRIPTOR_SIGNATURE.startswith(tail[:4]):
        crc = int.from_bytes(tail[4:8], "little") if len(tail) >= 8 else 0  # The file was cut inside this descriptor.
        return record._replace(size=expected, stored_size=expected, crc=crc), source.size
    return None


def _from_descriptors(source: Source, header: _LocalHeader, places: Iterable[int]) -> Iterator[tuple[Record, int]]:
    for place in places:
        data = source.read(place, _DESCRIPTORS[1].size)
        for layout in reversed(_DESCRIPTORS):
            if len(data) >= layout.size:
                signature, crc, stored, size = layout.unpack_from(data)
                plausible = size == stored if header.record.method == STORED else size < 1 << 48
                if signature == _DESCRIPTOR_SIGNATURE and stored == place - header.data_offset and plausible:
                    yield header.record._replace(size=size, stored_size=stored, crc=crc), place + layout.size


def _storage_sizes(source: Source, pickle_record: Record) -> dict[str, int]:
    root = pickle_record.name.removesuffix("data.pkl")
    with suppress(FormatFault, CannotJudge):
        if not zip_records.failed_records(source, [pickle_record]):
            storages = read_pickle(zip_records.contents(source, pickle_record)).storages
            return {f"{root}data/{key}": storage.size for key, storage in storages.items()}
    return {}
