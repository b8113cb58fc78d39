"""Passing tensors between processes when `/dev/shm` is too small. Tested on torch 2.1, 2.9, 2.13 and 2.14.

While `/dev/shm` has plenty of room, torch allocates its own shared memory. When room is short, torch would leak a file
or die of SIGBUS, so the guard allocates each segment instead: in `/dev/shm` if the space can be reserved, and otherwise
with `memfd_create`.
"""

import functools
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import context, reduction
from typing import Any

from torchward.findings.debug import debug
from torchward.guard import internals
from torchward.guard.memory_files import has_memory_files, memory_file
from torchward.guard.safety import contained, require_parameters
from torchward.host.disks.mounts import SHM
from torchward.record.messages import notice

_PROTECTS = "tensors in a small /dev/shm"
# Room counts as short below this many segments of the requested size, because other workers allocate at the same time.
_PLENTY = 64
# Users choose that strategy to save descriptors, so it is overridden only as a last resort.
_PLENTY_FOR_FILE_SYSTEM = 4
_SPARE_BYTES = 256 << 10  # Left for semaphores.


def install(torch: Any) -> None:
    if not has_memory_files():
        debug("shared tensors stay in /dev/shm, because this system has no memfd_create")
        return
    storage_type, reductions = torch.UntypedStorage, torch.multiprocessing.reductions
    require_parameters(reductions.rebuild_storage_fd, "cls", "df", "size")
    original_share, original_reduce = storage_type.share_memory_, reductions.reduce_storage
    allocator = _SegmentAllocator(torch)

    @functools.wraps(original_share)
    def share_memory_(self: Any, *args: Any, **options: Any) -> Any:
        with contained(_PROTECTS):
            if allocator.needs_segment(self):
                allocator.move(self)
            if allocator.descriptor_to_keep(self) is not None:
                return self
        return original_share(self, *args, **options)

    def reduce_storage(storage: Any) -> Any:
        fd = None
        if allocator.uses_file_system_strategy() or not storage.is_shared():
            with contained(_PROTECTS):
                if allocator.needs_segment(storage):
                    storage = allocator.move_or_copy(storage)
                fd = allocator.descriptor_to_keep(storage)
        if sys.platform != "linux" or fd is None:
            return original_reduce(storage)
        reductions.shared_cache[reductions.fd_id(fd)] = reductions.StorageWeakRef(storage)
        return reductions.rebuild_storage_fd, (type(storage), reduction.DupFd(fd), storage.nbytes())

    internals.wrap_new_shared(storage_type, functools.partial(_with_fallback, allocator))
    storage_type.share_memory_ = share_memory_
    reduction.register(storage_type, reduce_storage)


class _SegmentAllocator:
    """Decides when a storage needs a segment from the guard, and moves it there."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._swap_memory = internals.memory_swapper(torch)
        self.move = internals.with_sharing_lock(torch, self._move)

    def uses_file_system_strategy(self) -> bool:
        return bool(self._torch.multiprocessing.get_sharing_strategy() == "file_system")

    def is_room_short(self, size: int) -> bool:
        return size > 0 and not _has_room(
            size * (_PLENTY_FOR_FILE_SYSTEM if self.uses_file_system_strategy() else _PLENTY)
        )

    def needs_segment(self, storage: Any) -> bool:
        return storage.device.type == "cpu" and not storage.is_shared() and self.is_room_short(storage.nbytes())

    def descriptor_to_keep(self, storage: Any) -> int | None:
        """Return the descriptor of a segment that torch's `file_system` strategy would copy back into `/dev/shm`."""
        if self.uses_file_system_strategy() and storage.device.type == "cpu" and storage.is_shared():
            with suppress(RuntimeError):
                return fd if (fd := internals.shared_descriptor(storage)) >= 0 else None
        return None

    def new_segment(self, size: int) -> Any:
        """Return a shared storage. If descriptors or memory have run out, return None and let torch report that."""
        try:
            fd = _reserved_in_shm(size)
            fd = _reserved_in_memory(size) if fd is None else fd
            try:
                return internals.storage_in_file(self._torch, fd, size)
            finally:
                os.close(fd)
        except (OSError, RuntimeError) as error:
            debug("leaving a shared segment of %d bytes to torch: %s", size, error)
            return None

    def _move(self, storage: Any) -> None:
        if (
            self._swap_memory
            and not storage.is_shared()
            and (segment := self.new_segment(storage.nbytes())) is not None
        ):
            segment.copy_(storage)
            self._swap_memory(storage, segment)

    def move_or_copy(self, storage: Any) -> Any:
        """torch 2.9 and older cannot move a storage. A DataLoader can use a copy, but other code may share writes."""
        if self._swap_memory or not self._is_for_a_loader(storage.nbytes()):
            self.move(storage)
            return storage
        if (segment := self.new_segment(storage.nbytes())) is None:
            return storage
        segment.copy_(storage)
        # While a process is being spawned, only the descriptor's number is recorded, so keep the segment alive.
        if (popen := context.get_spawning_popen()) is not None:
            vars(popen).setdefault("_torchward_segments", []).append(segment)
        return segment

    def _is_for_a_loader(self, size: int) -> bool:
        if self._torch.utils.data.get_worker_info() is not None:
            return True
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        return not _has_room(size) and any(name.endswith("dataloader") for name in callers)


def _with_fallback(allocator: _SegmentAllocator, original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap torch's allocator of shared storages, so that `allocator` takes over when room is short."""

    @functools.wraps(original)
    def new_shared(cls: Any, /, size: int, **options: Any) -> Any:
        if str(options.get("device", "cpu")) == "cpu" and allocator.is_room_short(size):
            with contained(_PROTECTS):
                if (segment := allocator.new_segment(size)) is not None:
                    return segment
        return original(cls, size, **options)

    return new_shared


def _has_room(size: int) -> bool:
    if sys.platform != "linux":
        return True
    try:
        room = os.statvfs(SHM)
    except OSError:
        return False
    if room.f_flag & os.ST_RDONLY or (room.f_files and not room.f_favail) or not _is_writable():
        return False
    return not room.f_blocks or room.f_bavail * room.f_frsize >= size + _SPARE_BYTES


@functools.cache
def _is_writable() -> bool:
    return os.access(SHM, os.W_OK)


def _reserved_in_shm(size: int) -> int | None:
    with suppress(OSError):
        if sys.platform == "linux" and _has_room(size):
            return _reserved(os.open(SHM, os.O_RDWR | os.O_TMPFILE, 0o600), size)
    return None


def _reserved_in_memory(size: int) -> int:
    fd = _reserved(memory_file(), size)
    notice(f"{SHM} has too little room, so tensors that do not fit there pass between processes in other memory.")
    return fd


def _reserved(fd: int, size: int) -> int:
    try:
        if sys.platform == "linux":
            os.posix_fallocate(fd, 0, size)
    except BaseException:
        os.close(fd)
        raise
    return fd
