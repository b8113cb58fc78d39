"""Providing `multiprocessing`'s semaphores when `/dev/shm` is full, read-only or absent.

Python uses named semaphores, which glibc stores in `/dev/shm`. The same C code works with an unnamed semaphore in
`memfd` memory.
"""

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import errno
import mmap
import os
import sys
from multiprocessing import reduction
from types import SimpleNamespace
from typing import Any

from torchward.findings.debug import debug
from torchward.guard.memory_files import has_memory_files, libc, memory_file
from torchward.guard.safety import contained
from torchward.record.messages import notice

_SLOT_BYTES = 64  # A `sem_t` takes 32 bytes.
_ARENA_BYTES = 1 << 20
_SHM_UNUSABLE = frozenset({errno.ENOSPC, errno.EROFS, errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOSYS})


class _SemaphoreArena:
    """Shared memory with slots for semaphores. A slot is never reused, because another process may still hold it."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = mmap.mmap(fd, _ARENA_BYTES)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.free = iter(range(self.start, self.start + _ARENA_BYTES, _SLOT_BYTES))
        # Daemon threads may wait on a semaphore while the interpreter shuts down, so this is never unmapped.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        _arenas.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            raise NotImplementedError
        return _attach, (reduction.DupFd(self.fd),)


class _SemaphoreHandle:
    """Unpickles as the address that a semaphore has in the receiving process."""

    def __init__(self, arena: _SemaphoreArena, address: int) -> None:
        self._place = (arena, address - arena.start)

    def __reduce__(self) -> tuple[Any, ...]:
        return _address, self._place


_arenas: list[_SemaphoreArena] = []
_arena_by_pid: dict[int, _SemaphoreArena] = {}  # A forked child must not allocate from its parent's arena.


def install(synchronize: Any) -> None:
    # Python calls `sem_close` on the unnamed semaphore. glibc returns an error, but musl writes out of bounds.
    if not has_memory_files() or not hasattr(libc(), "gnu_get_libc_version"):
        debug("semaphores stay in /dev/shm, because the fallback needs memfd and glibc")
        return
    original_getstate = synchronize.SemLock.__getstate__

    def getstate(self: Any) -> tuple[Any, ...]:
        handle, *rest = original_getstate(self)
        arena = next((arena for arena in _arenas if arena.start <= handle < arena.start + _ARENA_BYTES), None)
        return (handle if arena is None else _SemaphoreHandle(arena, handle), *rest)

    synchronize.SemLock.__getstate__ = getstate
    synchronize._multiprocessing = SimpleNamespace(**{**vars(_multiprocessing), "SemLock": _SemLockFactory})


class _SemLockFactory(_multiprocessing.SemLock):  # type: ignore[misc]
    """A factory for `SemLock` objects that falls back to an unnamed semaphore. It has no instances of its own."""

    _rebuild = _multiprocessing.SemLock._rebuild

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        try:
            return _multiprocessing.SemLock(kind, value, maxvalue, name, unlink)
        except OSError as error:
            if error.errno in _SHM_UNUSABLE:
                with contained("semaphores in a full /dev/shm"):
                    return cls._rebuild(_new_unnamed_semaphore(value), kind, maxvalue, None)
            raise


def _new_unnamed_semaphore(value: int) -> int:
    arena = _arena_by_pid.get(os.getpid())
    if arena is None or (address := next(arena.free, None)) is None:
        os.ftruncate(fd := memory_file(), _ARENA_BYTES)
        _arena_by_pid[os.getpid()] = _SemaphoreArena(fd)
        return _new_unnamed_semaphore(value)
    if libc().sem_init(ctypes.c_void_p(address), 1, ctypes.c_uint(value)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    notice("/dev/shm takes no new file, so multiprocessing's semaphores are kept in other memory.")
    return address


def _attach(descriptor: Any) -> _SemaphoreArena:
    return _SemaphoreArena(descriptor.detach())


def _address(arena: _SemaphoreArena, offset: int) -> int:
    return arena.start + offset
