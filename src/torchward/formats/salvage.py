"""What can be had from a damaged file, and writing it out. Nothing is ever filled in."""

import json
import struct
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO, NamedTuple

from torchward.formats import legacy, safetensors
from torchward.formats.errors import CannotJudge, Corrupt
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.pickle.tensors import tensors_in
from torchward.formats.pickle.writer import write_pickle
from torchward.formats.source import Source
from torchward.formats.zip import archive
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import LOCAL_HEADER
from torchward.formats.zip.verify import lost_keys

_ALIGNMENT = 64  # `mmap=True` uses a storage where it lies.
_ZIP64_EXTRA_BYTES = 20
# With these, torch may compute where storages lie from its own layout, and would load wrong numbers from ours.
_LAYOUT_RECORDS = (".format_version", ".storage_alignment")


@dataclass(frozen=True)
class Salvage:
    lost_tensors: tuple[str, ...]
    load_with: str
    write: Callable[[BinaryIO], None]


class _Record(NamedTuple):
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
        name: _Record(record.size, partial(zip_records.chunks, source, record), record.crc)
        for name, record in found.intact.items()
        if name.lower() not in _LAYOUT_RECORDS and _is_sound(name)  # torch finds a record whatever its case.
    }
    lost: tuple[str, ...] = ()
    if keys := lost_keys(found):
        records["data.pkl"], lost = _pickle_without(zip_records.contents(source, found.intact["data.pkl"]), 0, keys)
    for name in found.lost:
        records.pop(name, None)
        if name.removeprefix("data/") not in keys:
            records[name] = _literal(b"3\n" if name == "version" else b"")
    root = found.root if _is_sound(found.root) else "archive/"
    return Salvage(lost, archive.LOADERS[found.kind or "save"], partial(_write_zip, root, records))


def salvage_legacy(source: Source) -> Salvage:
    """The result is a zip, since `mmap=True` reads no other format."""
    found = legacy.examine(source)
    if found.pickle.has_views:
        raise CannotJudge("has views of storages, from torch 0.3 or earlier, which torchward does not write")
    pickle, lost = _pickle_without(source, found.pickle_offset, found.lost_keys)
    records = {"data.pkl": pickle, "byteorder": _literal(b"little")}
    for key, storage in found.pickle.storages.items():
        if key in found.offsets or not storage.size:
            records[f"data/{key}"] = _Record(
                storage.size, partial(source.chunks, found.offsets.get(key, 0), storage.size)
            )
    records["version"] = _literal(b"3\n")
    return Salvage(lost, "torch.load", partial(_write_zip, "archive/", records))


def salvage_safetensors(source: Source) -> Salvage:
    layout = safetensors.examine(source)
    if layout.has_surplus:
        raise CannotJudge("has no checksums to tell where the extra bytes came in, so any tensor may be shifted")
    header: dict[str, object] = {} if layout.metadata is None else {safetensors.METADATA: layout.metadata}
    end = 0
    for slot in layout.whole:
        begin, end = end, end + slot.end - slot.begin
        header[slot.name] = {"dtype": slot.dtype, "shape": slot.shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def write(file: BinaryIO) -> None:
        file.write(len(text).to_bytes(8, "little") + text)
        for slot in layout.whole:
            file.writelines(source.chunks(layout.data_offset + slot.begin, slot.end - slot.begin))

    return Salvage(tuple(layout.lost), safetensors.LOADER, write)


def _is_sound(name: str) -> bool:
    return name.isprintable() and "\ufffd" not in name


def _literal(data: bytes) -> _Record:
    return _Record(len(data), lambda: [data])


def _pickle_without(source: Source, offset: int, keys: set[str]) -> tuple[_Record, tuple[str, ...]]:
    pickle = read_pickle(source, offset, keep=True)
    lost = tensors_in(pickle.root, keys)
    if any(tensor.value is pickle.root for tensor in lost):
        raise CannotJudge("holds one tensor, and that is lost")
    chunks = partial(write_pickle, pickle.root, pickle.protocol, source, {id(tensor.value) for tensor in lost})
    return _Record(sum(map(len, chunks())), chunks), tuple(dict.fromkeys(tensor.name for tensor in lost))


def _write_zip(root: str, records: dict[str, _Record], file: BinaryIO) -> None:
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
