"""Read a zip's records, and compare them with their checksums."""

import io
import zlib
from collections.abc import Iterable, Iterator
from operator import attrgetter

from torchward.formats.errors import CannotJudge, Corrupt
from torchward.formats.source import Source
from torchward.formats.zip.crc import crc32
from torchward.formats.zip.directory import DEFLATED, STORED, Record, data_offset

# torch deflates only TorchScript's code, but people do zip checkpoints again. A zip bomb exceeds both limits.
MAX_INFLATED = 1 << 30
MAX_INFLATION_RATIO = 100
MAX_INFLATED_IN_MEMORY = 64 << 20

_CHUNK = 1 << 20


def failed_records(source: Source, records: Iterable[Record]) -> list[Record]:
    """Return the records whose header is broken, or whose bytes do not match their checksum."""
    if source.quick:
        return []
    records = sorted(records, key=attrgetter("header_offset"))
    require_sane_inflation(sum(record.size for record in records if record.method == DEFLATED), source)
    failed, large, spans = [], [], []
    end = 0
    for record in records:
        try:
            offset = data_offset(source, record)
            if record.header_offset < end or offset + record.stored_size > source.size:
                raise Corrupt("has records that overlap")
            if record.method != STORED:
                crc = _inflated_crc(source, record)
            elif not record.crc:
                continue
            elif source.is_worth_threads(record.size):
                large.append(record)
                spans.append((offset, record.size))
                crc = record.crc
            else:
                crc = source.crc(offset, record.size)
        except Corrupt:
            crc = -1
        if crc != record.crc and (record.crc or crc < 0):
            failed.append(record)
        end = max(end, record.header_offset + record.stored_size)
    return failed + [record for record, crc in zip(large, source.crcs(spans), strict=True) if crc != record.crc]


def require_sane_inflation(size: int, source: Source) -> None:
    """Raise `CannotJudge` if only a zip bomb would inflate from `source` to `size` bytes."""
    if size > max(MAX_INFLATED, MAX_INFLATION_RATIO * source.size):
        raise CannotJudge(f"inflates to {size:,} bytes, past the limit of {MAX_INFLATION_RATIO} times its size")


def chunks(source: Source, record: Record) -> Iterator[bytes]:
    """Yield a record's bytes, inflated if they are compressed. Raises `Corrupt`."""
    stored = source.chunks(data_offset(source, record), record.stored_size)
    if record.method not in (STORED, DEFLATED):
        raise Corrupt(f"has {record.name} compressed in a way that torch does not read")
    if record.method == STORED or not record.stored_size:
        yield from stored
        return
    inflater, left = zlib.decompressobj(-zlib.MAX_WBITS), record.size
    try:
        for chunk in stored:
            while left >= 0 and not inflater.eof and ((data := inflater.decompress(chunk, _CHUNK)) or chunk):
                chunk, left = inflater.unconsumed_tail, left - len(data)
                yield data
    except zlib.error:
        left = -1
    if left:
        raise Corrupt(f"has {record.name} compressed, and it does not inflate")


def contents(source: Source, record: Record) -> Source:
    """Return a record's bytes for reading by position."""
    if record.method == STORED:
        return source.part(data_offset(source, record), record.size)
    if record.size > MAX_INFLATED_IN_MEMORY:
        raise CannotJudge(f"has {record.name} compressed, and past the limit of {MAX_INFLATED_IN_MEMORY >> 20} MiB")
    inflated = io.BytesIO()
    inflated.writelines(chunks(source, record))
    return Source(inflated)


def _inflated_crc(source: Source, record: Record) -> int:
    crc = 0
    for chunk in chunks(source, record):
        crc = crc32(chunk, crc)
    return crc
