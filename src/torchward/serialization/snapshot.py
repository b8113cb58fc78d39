"""A private copy of what is being saved, laid out as its file will be, in memory that is used again.

The caller waits only for the storages to be copied to their places. The headers and CRCs between them are filled in
later, and the file is written straight from that memory.
"""

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

from torchward.serialization.archive import CPU, Archive, Raw, host_address
from torchward.serialization.layout import Layout
from torchward.storage.stream import Write, address_of, allocate
from torchward.storage.thread_pool import ThreadPool, cores

_SMALL = 32 << 10  # Copied without letting go of the GIL, which can take longer to win back.
_SHARE = 16 << 20  # What one thread copies at a time.
_SLACK = 64  # A buffer has this fraction to spare, since a checkpoint grows a little as its counters and lists do.
_CUDA_HOST_REGISTER_PORTABLE = 1

_Copy = tuple[int, int, int]


class Buffer:
    def __init__(self, size: int) -> None:
        self.memory = allocate(size + size // _SLACK + 1)
        self._pinned = False

    def pin(self) -> None:
        """Let CUDA copy into it directly. torch's pinned allocator would round its size up to a power of two."""
        if self._pinned:
            return
        self._pinned = True
        runtime: Any = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(address_of(self.memory), len(self.memory), _CUDA_HOST_REGISTER_PORTABLE)) == 0:
            weakref.finalize(self, _unpin, runtime, self.memory, os.getpid()).atexit = False
            return
        with suppress(
            RuntimeError
        ):  # Copies are only slower. But CUDA reports the refusal at the next kernel's launch.
            torch.ones(1, device="cuda")


def _unpin(runtime: Any, memory: memoryview, owner: int) -> None:
    if os.getpid() == owner:  # A forked child may not call CUDA.
        runtime.cudaHostUnregister(address_of(memory))


class Snapshot:
    """`parts` end to end, as they are now. It is good for as long as nothing else is given its `buffer`."""

    def __init__(self, parts: Sequence[Archive | Raw], buffer: Buffer) -> None:
        self._bounds = list(itertools.accumulate((part.size for part in parts), initial=0))
        self.size = self._bounds[-1]
        self._memory = buffer.memory
        self._archives = {i: (part.layout, part.sizes) for i, part in enumerate(parts) if isinstance(part, Archive)}
        self._unframed = set(self._archives)
        storages: list[tuple[int, torch.UntypedStorage, int]] = []
        for start, part in zip(self._bounds, parts, strict=False):
            if isinstance(part, Raw):
                self._memory[start : start + part.size] = part.data
            else:
                storages += zip([start + at for at in part.layout.offsets], part.storages, part.sizes, strict=True)
        _copy_storages(storages, buffer)

    def storages(self, index: int) -> list[memoryview]:
        """The bytes of each storage of an archive."""
        layout, sizes = self._archives[index]
        image = self._image(index)
        return [image[at : at + size] for at, size in zip(layout.offsets, sizes, strict=True)]

    def part(self, index: int) -> Raw:
        if index in self._unframed:
            _frame(self._image(index), self._archives[index][0], self.storages(index))
            self._unframed.remove(index)
        return Raw(self._image(index))

    def write_to(self, write: Write) -> None:
        for index in self._archives:
            self.part(index)
        write(self._memory[: self.size])

    def _image(self, index: int) -> memoryview:
        return self._memory[self._bounds[index] : self._bounds[index + 1]]


def _frame(image: memoryview, layout: Layout, storages: list[memoryview]) -> None:
    """Fill in all that lies between the storages."""
    at = 0
    for piece in layout.pieces(zip(storages)):
        if isinstance(piece, bytes):
            image[at : at + len(piece)] = piece
        at += len(piece)


def _copy_storages(storages: Sequence[tuple[int, torch.UntypedStorage, int]], buffer: Buffer) -> None:
    base = address_of(buffer.memory)
    on_host, on_devices = [], []
    for at, storage, size in storages:
        if not size:
            continue
        if storage.device != CPU:
            on_devices.append((buffer.memory[at : at + size], storage))
        elif size <= _SMALL:
            buffer.memory[at : at + size] = ctypes.string_at(host_address(storage, size), size)
        else:
            on_host.append((base + at, host_address(storage, size), size))
    gpus = {storage.device for _, storage in on_devices if storage.device.type == "cuda"}
    if gpus:
        buffer.pin()
    try:
        for place, storage in on_devices:
            target = torch.frombuffer(place, dtype=torch.uint8).untyped_storage()
            target.copy_(storage, non_blocking=storage.device in gpus)
        shares = list(_shares(on_host))
        with ThreadPool(cores() if len(shares) > 1 else 0) as crew:
            for copied in [crew.submit(_copy, share) for share in shares]:
                copied.result()
    finally:
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _shares(copies: Sequence[_Copy]) -> Iterator[list[_Copy]]:
    share, room = [], _SHARE
    for target, source, size in copies:
        while size >= room:
            share.append((target, source, room))
            yield share
            target, source, size = target + room, source + room, size - room
            share, room = [], _SHARE
        share.append((target, source, size))
        room -= size
    yield share


def _copy(share: list[_Copy]) -> None:
    for target, source, size in share:
        ctypes.memmove(target, source, size)
