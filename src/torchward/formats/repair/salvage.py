"""Collect what is intact in a damaged file, and write it out. Lost numbers are never filled in."""

import json
import struct
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

from torchward.formats.damage import LOST_TENSORS_KEY
from torchward.formats.errors import CannotJudge, Corrupt
from torchward.formats.files import legacy, safetensors
from torchward.formats.files.torch_zip import lost_earlier
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.pickle.tensors import tensors_in
from torchward.formats.pickle.writer import write_pickle
from torchward.formats.source import Source
from torchward.formats.zip import archive
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import LOCAL_HEADER

_ALIGNMENT = 64  # `mmap=True` uses each storage in place.
_ZIP64_EXTRA_BYTES = 20
# If these records are there, torch may compute storage offsets from its own zip layout (`calculate_storage_offsets`,
# seen in 2.13). It would then load wrong numbers from this one, which `zipfile` writes.
_LAYOUT_RECORDS = (".format_version", ".storage_alignment")


@dataclass(frozen=True)
class Salvage:
    """A plan for the repaired copy: `write` writes it to a file."""

    lost_tensors: tuple[str, ...]
    load_with: str
    write: Callable[[BinaryIO], None]


class _OutputRecord(NamedTuple):
    size: int
    chunks: Callable[[], Iterable[bytes]]
    crc: int = 0


def salvage_zip(source: Source) -> Salvage:
    found = archive.examine(source, thorough=True)
    if not found.can_be_rebuilt:
        if found.kind == "save" or (found.kind is None and found.fault):
            raise found.doubt or CannotJudge("has lost its pickle, data.pkl, without which its numbers mean nothing")
        raise found.doubt or CannotJudge("is a program, which is of no use without all of its records")
    records = {
        name: _OutputRecord(record.size, partial(zip_records.chunks, source, record), record.crc)
        for name, record in found.intact.items()
        if name.lower() not in _LAYOUT_RECORDS and _is_printable(name)  # torch finds a record whatever its case.
    }
    lost: tuple[str, ...] = ()
    if keys := found.lost_keys:
        records["data.pkl"], lost = _pickle_without(zip_records.contents(source, found.intact["data.pkl"]), 0, keys)
    for name in found.lost:
        records.pop(name, None)
        if name.removeprefix("data/") not in keys:
            records[name] = _literal(b"3\n" if name == "version" else b"")
    root = found.root if _is_printable(found.root) else "archive/"
    return _as_zip(root, records, (*lost_earlier(source, found), *lost), archive.LOADERS[found.kind or "save"])


def salvage_legacy(source: Source) -> Salvage:
    """Convert to a zip, because `mmap=True` reads no other format."""
    found = legacy.examine(source)
    if found.pickle.has_views:
        raise CannotJudge("has views of storages, from torch 0.3 or earlier, which torchward does not write")
    pickle, lost = _pickle_without(source, found.pickle_offset, found.lost_keys)
    records = {"data.pkl": pickle, "byteorder": _literal(b"little")}
    for key, storage in found.pickle.storages.items():
        if key in found.offsets or not storage.size:
            records[f"data/{key}"] = _OutputRecord(
                storage.size, partial(source.chunks, found.offsets.get(key, 0), storage.size)
            )
    records["version"] = _literal(b"3\n")
    return _as_zip("archive/", records, lost, "torch.load")


def salvage_safetensors(source: Source) -> Salvage:
    report = safetensors.examine(source)
    if report.has_surplus:
        raise CannotJudge("has no checksums to tell where the extra bytes came in, so any tensor may be shifted")
    lost = (*report.lost_earlier, *report.lost)
    metadata = (report.metadata or {}) | {LOST_TENSORS_KEY: json.dumps(lost)} if lost else report.metadata
    header: dict[str, object] = {} if metadata is None else {safetensors.METADATA: metadata}
    end = 0
    for slot in report.whole:
        begin, end = end, end + slot.end - slot.begin
        header[slot.name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def write(file: BinaryIO) -> None:
        file.write(len(text).to_bytes(8, "little") + text)
        for slot in report.whole:
            file.writelines(source.chunks(report.data_offset + slot.begin, slot.end - slot.begin))

    return Salvage(lost, safetensors.LOADER, write)


def _as_zip(root: str, records: dict[str, _OutputRecord], lost: tuple[str, ...], loader: str) -> Salvage:
    if lost:  # The list goes before the tensors, so that a copy that is cut short still has it.
        marker = {LOST_TENSORS_KEY: _literal(json.dumps(lost).encode())}
        records = {"data.pkl": records["data.pkl"]} | marker | records | marker
    return Salvage(lost, loader, partial(_write_zip, root, records))


def _is_printable(name: str) -> bool:
    return name.isprintable() and "\ufffd" not in name


def _literal(data: bytes) -> _OutputRecord:
    return _OutputRecord(len(data), lambda: [data])


def _pickle_without(source: Source, offset: int, keys: set[str]) -> tuple[_OutputRecord, tuple[str, ...]]:
    pickle = read_pickle(source, offset, keep=True)
    lost = tensors_in(pickle.root, keys)
    if any(tensor is pickle.root for _, tensor in lost):
        raise CannotJudge("holds one tensor, and that is lost")
    chunks = partial(write_pickle, pickle.root, pickle.protocol, source, {id(tensor) for _, tensor in lost})
    return _OutputRecord(sum(map(len, chunks())), chunks), tuple(dict(lost))


def _write_zip(root: str, records: dict[str, _OutputRecord], file: BinaryIO) -> None:
    with zipfile.ZipFile(file, "w") as output:
        for name, record in records.items():
            info = zipfile.ZipInfo(root + name)
            is_large = record.size > zipfile.ZIP64_LIMIT // 2
            header = LOCAL_HEADER.size + len(info.filename.encode()) + 4 + _ZIP64_EXTRA_BYTES * is_large
            padding = -(file.tell() + header) % _ALIGNMENT
            info.extra = struct.pack("<2sH", b"FB", padding) + b"Z" * padding
            with output.open(info, "w", force_zip64=is_large) as entry:
                entry.writelines(record.chunks())
            if info.file_size != record.size or record.crc not in (0, info.CRC):
                raise Corrupt("changed while it was being read")
