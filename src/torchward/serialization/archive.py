"""Serializing an object to the same bytes as `torch.save`, with the size known before anything is written."""

import errno
import functools
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from torchward.findings.debug import debug
from torchward.serialization import internals
from torchward.serialization.gc_pause import collector_paused
from torchward.serialization.layout import StorageData, ZipLayout
from torchward.serialization.memory import CPU, bytes_of
from torchward.storage.files.stream import Write, write_copy

DEFAULT_NAME = "archive"
DEFAULT_PROTOCOL = torch.serialization.DEFAULT_PROTOCOL

_CHUNK = 1 << 20  # Small enough to be in the processor's cache still when its copy is checksummed.
_SMALL_STORAGE = 32 << 10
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
        self.layout.write_to(write, self._copies(write))

    def _copies(self, write: Write) -> Iterator[StorageData]:
        """Each CRC is that of a copy, so that it matches what is written even if another process changes a storage."""
        for storage, size in zip(self.storages, self.sizes, strict=True):
            if size > _SMALL_STORAGE:
                yield _write_storage(write, storage, size)
            elif size:
                on_host = storage if storage.device == CPU else storage.cpu()
                yield bytes_of(on_host, size).tobytes()
            else:
                yield b""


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
    try:
        internals.unguarded("save")(obj, file, **options)
    except RuntimeError as error:
        if isinstance(error.__context__, MemoryError):  # torch replaces it with an "unexpected pos" error.
            raise OSError(errno.ENOMEM, "There is no memory for a copy of the data that is being saved") from None
        raise
    return RawBytes(file.getbuffer())


def _pack(obj: object, name: str, protocol: int | None) -> Archive:
    with collector_paused():
        pickled, storages = internals.pickle_apart(obj, protocol)
    sizes = [storage.nbytes() for storage in storages]
    return Archive(ZipLayout(name, pickled, sizes, internals.storage_alignment()), storages, sizes)


def _write_storage(write: Write, storage: torch.UntypedStorage, size: int) -> Iterator[bytes | memoryview]:
    storage = storage.cpu()
    for start in range(0, size, _CHUNK):
        yield from write_copy(write, bytes_of(storage, size)[start : start + _CHUNK])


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
