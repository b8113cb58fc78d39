"""A copy of a checkpoint in host memory, laid out exactly as its file will be.

The caller waits only while the storages are copied into place. The zip headers and CRCs between them are filled in
later, on the writer thread, and the file is then written straight from this memory.
"""

import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from torchward.findings.debug import debug
from torchward.serialization.archive import Archive, RawBytes
from torchward.serialization.layout import ZipLayout
from torchward.serialization.memory import CPU, advise, bytes_of
from torchward.storage.files.stream import Write, address_of, allocate
from torchward.storage.files.thread_pool import ThreadPool, cores

_SMALL_STORAGE = 32 << 10  # Copied while holding the GIL, because taking it back can cost more than the copy.
_BYTES_PER_TASK = 16 << 20
_HEADROOM = 1 / 64  # A checkpoint grows a little as its counters and lists do, and should still fit its buffer.
_HUGE_PAGE = 2 << 20  # The job cannot map memory during a call of madvise, so each is kept this short.
_MADV_POPULATE_WRITE = 23  # Linux 5.14. The mmap module has no name for it.
_CUDA_HOST_REGISTER_PORTABLE = 1  # The memory counts as pinned for every GPU, not only the current one.


class StagingBuffer:
    """Host memory that holds one snapshot at a time, and is reused by later saves."""

    def __init__(self, size: int) -> None:
        self.memory = allocate(size + int(size * _HEADROOM) + 1)
        self._tried_to_pin = False

    def touch_in_background(self) -> None:
        """Have the kernel provide the pages. That changes no byte, so a snapshot need not wait for it."""

        def touch(memory: memoryview) -> None:
            while memory and advise(memory[:_HUGE_PAGE], _MADV_POPULATE_WRITE):
                memory = memory[_HUGE_PAGE:]

        with suppress(RuntimeError):
            threading.Thread(target=touch, args=(self.memory,), name="torchward-buffer", daemon=True).start()

    def pin(self, gpu: torch.device) -> None:
        """Page-lock the buffer, so that CUDA copies into it directly.

        torch's pinned allocator is not used because it rounds sizes up to a power of two. Registering memory creates
        a CUDA context on the current device, so `gpu` must be a device that this process already uses.
        """
        if self._tried_to_pin:
            return
        self._tried_to_pin = True
        runtime: Any = torch.cuda.cudart()
        with torch.cuda.device(gpu):
            status = runtime.cudaHostRegister(address_of(self.memory), len(self.memory), _CUDA_HOST_REGISTER_PORTABLE)
        if int(status) == 0:
            weakref.finalize(self, _unpin, runtime, self.memory, gpu, os.getpid()).atexit = False
            return
        debug("cudaHostRegister failed with %s, so snapshots are copied to pageable memory", status)
        # CUDA reports the error again at the next kernel launch. Launch one here, so that the job's own does not fail.
        with suppress(RuntimeError):
            torch.ones(1, device=gpu)


def _unpin(runtime: Any, memory: memoryview, gpu: torch.device, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child must not call CUDA.
        with torch.cuda.device(gpu):
            runtime.cudaHostUnregister(address_of(memory))


def gpus_among(devices: Iterable[torch.device]) -> list[torch.device]:
    """Return the distinct CUDA devices, in order of first use. A snapshot touches these GPUs and no other."""
    return [device for device in dict.fromkeys(devices) if device.type == "cuda"]


class Snapshot:
    """The current contents of `parts`, end to end. It stays valid until `buffer` is given to another snapshot."""

    def __init__(self, parts: Sequence[Archive | RawBytes], buffer: StagingBuffer) -> None:
        self._bounds = list(itertools.accumulate((part.size for part in parts), initial=0))
        self.size = self._bounds[-1]
        self._memory = buffer.memory
        self._without_headers: dict[int, tuple[ZipLayout, Sequence[int]]] = {}
        storages: list[tuple[int, torch.UntypedStorage, int]] = []
        for index, (start, part) in enumerate(zip(self._bounds, parts, strict=False)):
            if isinstance(part, RawBytes):
                self._memory[start : start + part.size] = part.data
            else:
                self._without_headers[index] = part.layout, part.sizes
                storages += zip([start + at for at in part.layout.offsets], part.storages, part.sizes, strict=True)
        _copy_storages(storages, buffer)

    def part(self, index: int) -> RawBytes:
        """Return the finished bytes of the part at `index`."""
        memory = self._memory[self._bounds[index] : self._bounds[index + 1]]
        if index in self._without_headers:
            _fill_in_headers(memory, *self._without_headers[index])
            del self._without_headers[index]
        return RawBytes(memory)

    def write_to(self, write: Write) -> None:
        for index in list(self._without_headers):
            self.part(index)
        write(self._memory[: self.size])


def _fill_in_headers(memory: memoryview, layout: ZipLayout, sizes: Sequence[int]) -> None:
    """Write everything that lies between the storages, which are already in place."""
    offset = 0

    def write(data: bytes) -> None:
        nonlocal offset
        memory[offset : offset + len(data)] = data
        offset += len(data)

    def pass_over(size: int) -> Iterator[memoryview]:
        nonlocal offset
        yield memory[offset : offset + size]
        offset += size

    layout.write_to(write, map(pass_over, sizes))


class _HostCopy(NamedTuple):
    """The arguments of one `memmove`."""

    target: int
    source: int
    size: int


def _copy_storages(storages: Sequence[tuple[int, torch.UntypedStorage, int]], buffer: StagingBuffer) -> None:
    """Copy each `(offset, storage, size)` into `buffer`. Copies from GPUs overlap with those on the host.

    As in `torch.save`, a GPU's copies are queued on its current stream, after the work that is already there.
    """
    base = address_of(buffer.memory)
    on_host, on_devices = [], []
    for offset, storage, size in storages:
        if not size:
            continue
        if storage.device != CPU:
            on_devices.append((buffer.memory[offset : offset + size], storage))
        elif size <= _SMALL_STORAGE:
            buffer.memory[offset : offset + size] = bytes_of(storage, size)
        else:
            on_host.append(_HostCopy(base + offset, address_of(bytes_of(storage, size)), size))
    if gpus := gpus_among(storage.device for _, storage in on_devices):
        buffer.pin(gpus[0])
    try:
        for memory, storage in on_devices:
            target = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
            target.copy_(storage, non_blocking=storage.device in gpus)
        tasks = list(_split_into_tasks(on_host))
        with ThreadPool(cores() if len(tasks) > 1 else 0) as pool:
            for future in [pool.submit(_copy, task) for task in tasks]:
                future.result()
    finally:
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()


def _split_into_tasks(copies: Sequence[_HostCopy]) -> Iterator[list[_HostCopy]]:
    """Group small copies and split large ones, so that each task moves `_BYTES_PER_TASK`."""
    task, room = [], _BYTES_PER_TASK
    for target, source, size in copies:
        while size >= room:
            task.append(_HostCopy(target, source, room))
            yield task
            target, source, size = target + room, source + room, size - room
            task, room = [], _BYTES_PER_TASK
        task.append(_HostCopy(target, source, size))
        room -= size
    yield task


def _copy(task: list[_HostCopy]) -> None:
    for copy in task:
        ctypes.memmove(*copy)
