"""Serializing an object to the same bytes as `torch.save`, with the size known before anything is written."""

import ctypes
import functools
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torchward.findings.debug import debug
from torchward.serialization import internals
from torchward.serialization.gc_pause import collector_paused
from torchward.serialization.layout import ZipLayout
from torchward.storage.files.stream import Write

DEFAULT_NAME = "archive"
DEFAULT_PROTOCOL = torch.serialization.DEFAULT_PROTOCOL

CPU = torch.device("cpu")

_CHUNK = 1 << 20  # Small enough to stay in the processor's cache while it is copied, checksummed and written.
_BATCH = 128 << 10  # Smaller pieces are gathered into one write.
_MAX_ALIGNMENT = 1 << 15  # The padding has to fit in a zip header.


class Contents(Protocol):
    """The bytes of a file that is about to be written. `size` is None if it is not known in advance."""

    @property
    def size(self) -> int | None: ...

    def write_to(self, write: Write) -> None: ...


@dataclass(frozen=True)
class Archive:
    """A pickled object. It refers to the live storages, which are read only when it is written."""

    layout: ZipLayout
    storages: Sequence[torch.UntypedStorage]
    sizes: Sequence[int]

    @property
    def size(self) -> int:
        return self.layout.size

    def write_to(self, write: Write) -> None:
        batch = bytearray()
        for piece in self.layout.pieces(map(_chunks, self.storages, self.sizes)):
            if len(batch) + len(piece) <= _BATCH:
                batch += piece
            else:
                write(bytes(batch))
                write(piece)
                batch.clear()
        write(bytes(batch))


@dataclass(frozen=True)
class RawBytes:
    """Bytes that are already serialized."""

    data: bytes | memoryview

    @property
    def size(self) -> int:
        return len(self.data)

    def write_to(self, write: Write) -> None:
        write(self.data)


@dataclass(frozen=True)
class ConcatenatedParts:
    """Several parts end to end, as in a shard of `torch.distributed.checkpoint`."""

    parts: Sequence[Archive | RawBytes]

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def write_to(self, write: Write) -> None:
        for part in self.parts:
            part.write_to(write)


def archive_name(path: str) -> str:
    """Return the folder name that `torch.save` uses inside the archive at `path`, or "" if torch refuses the path."""
    if not path.isascii():
        return DEFAULT_NAME
    return re.split(r"[/\\]", path)[-1].rsplit(".", 1)[0]


def can_pack() -> bool:
    """Return whether `pack` can produce torch's exact bytes, given this version of torch and its current settings."""
    return (
        _has_settings()
        and not internals.is_customised()
        and 0 < internals.storage_alignment() <= _MAX_ALIGNMENT
        and _matches_torch()
    )


def pack(obj: object, name: str = DEFAULT_NAME, protocol: int | None = DEFAULT_PROTOCOL) -> Archive | RawBytes:
    """Pickle `obj`, raising what `torch.save` would. If `can_pack()` is false, torch serializes it into memory."""
    return _pack(obj, name, protocol) if can_pack() else saved_by_torch(obj, pickle_protocol=protocol)


def saved_by_torch(obj: object, **options: Any) -> RawBytes:
    file = io.BytesIO()
    internals.unguarded("save")(obj, file, **options)
    return RawBytes(file.getbuffer())


def host_address(storage: torch.UntypedStorage, size: int) -> int:
    """Return the address of a CPU storage, after checking that it still has `size` bytes."""
    if storage.nbytes() != size or not (address := storage.data_ptr()):
        raise RuntimeError("A storage was resized or freed while it was being saved.")
    return address


def _pack(obj: object, name: str, protocol: int | None) -> Archive:
    with collector_paused():
        pickled, storages = internals.pickle_apart(obj, protocol)
    sizes = [storage.nbytes() for storage in storages]
    return Archive(ZipLayout(name, pickled, sizes, internals.storage_alignment()), storages, sizes)


def _chunks(storage: torch.UntypedStorage, size: int) -> Iterable[bytes]:
    """Return copies of the storage's bytes, so that the CRC matches what is written even if another process writes."""
    if storage.device != CPU:
        storage = storage.cpu()
    if 0 < size <= _CHUNK:
        return (ctypes.string_at(host_address(storage, size), size),)
    return (ctypes.string_at(host_address(storage, size) + at, min(_CHUNK, size - at)) for at in range(0, size, _CHUNK))


@functools.cache
def _has_settings() -> bool:
    try:
        internals.is_customised()
        internals.storage_alignment()
    except AttributeError as error:
        debug("using torch's own serializer, because this torch lacks a setting: %s", error)
        return False
    return True


@functools.cache
def _matches_torch() -> bool:
    """Serialize a sample both ways and compare the bytes, once in each process."""
    try:
        weight = torch.arange(6, dtype=torch.float32, device="cpu").view(2, 3)
        sample = {
            "weight": weight,
            "view": weight.T[1],
            "empty": weight.new_empty(0),
            "raw": weight.int().untyped_storage(),
        }
        ours = io.BytesIO()
        _pack(sample, DEFAULT_NAME, DEFAULT_PROTOCOL).write_to(ours.write)
        if ours.getvalue() != saved_by_torch(sample).data:
            raise ValueError("the bytes differ")
    except Exception as error:
        debug("using torch's own serializer, because a trial of the fast one failed: %r", error)
        return False
    return True
