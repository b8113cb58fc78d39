"""`multiprocessing`'s semaphores when `/dev/shm` is full, read-only or absent.

They are named ones, which glibc keeps there. An unnamed one in a memory file serves the same C code just as well.
"""

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import errno
import mmap
import os
from multiprocessing import reduction
from types import SimpleNamespace
from typing import Any

from torchward.guard.memory_files import has_memory_files, libc, memory_file
from torchward.guard.messages import notice
from torchward.guard.safety import contained

_SLOT = 64  # A `sem_t` takes 32 bytes.
_ARENA = 1 << 20
_NO_SHM = frozenset({errno.ENOSPC, errno.EROFS, errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOSYS})


class _Arena:
    """Slots are never given back: another process may hold one long after its maker has let go."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._memory = mmap.mmap(fd, _ARENA)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.free = iter(range(self.start, self.start + _ARENA, _SLOT))
        # Daemon threads may wait on a semaphore while the interpreter shuts down, so this is never unmapped.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._memory))
        _arenas.append(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (reduction.DupFd(self.fd),)


class _Handle:
    """Pickles as a semaphore's address in the process that reads it."""

    def __init__(self, arena: _Arena, address: int) -> None:
        self._place = (arena, address - arena.start)

    def __reduce__(self) -> tuple[Any, ...]:
        return _address, self._place


_arenas: list[_Arena] = []
_own: dict[int, _Arena] = {}  # By pid: a forked child must not hand out its parent's slots.


def install(synchronize: Any) -> None:
    # Closing a semaphore that it never opened is an error to glibc, but a wild write to musl.
    if not has_memory_files() or not hasattr(libc(), "gnu_get_libc_version"):
        return
    stock_state = synchronize.SemLock.__getstate__

    def getstate(self: Any) -> tuple[Any, ...]:
        handle, *rest = stock_state(self)
        arena = next((arena for arena in _arenas if arena.start <= handle < arena.start + _ARENA), None)
        return (handle if arena is None else _Handle(arena, handle), *rest)

    synchronize.SemLock.__getstate__ = getstate
    synchronize._multiprocessing = SimpleNamespace(**{**vars(_multiprocessing), "SemLock": _SemLock})


class _SemLock(_multiprocessing.SemLock):  # type: ignore[misc]
    """Only ever makes objects of its base class."""

    _rebuild = _multiprocessing.SemLock._rebuild

    def __new__(cls, kind: int, value: int, maxvalue: int, name: str, unlink: bool) -> Any:
        try:
            return _multiprocessing.SemLock(kind, value, maxvalue, name, unlink)
        except OSError as error:
            if error.errno in _NO_SHM:
                with contained("semaphores in a full /dev/shm"):
                    return cls._rebuild(_unnamed(value), kind, maxvalue, None)
            raise


def _unnamed(value: int) -> int:
    arena = _own.get(os.getpid())
    if arena is None or (address := next(arena.free, None)) is None:
        os.ftruncate(fd := memory_file(), _ARENA)
        _own[os.getpid()] = _Arena(fd)
        return _unnamed(value)
    if libc().sem_init(ctypes.c_void_p(address), 1, ctypes.c_uint(value)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    notice("/dev/shm takes no new file, so multiprocessing's semaphores are kept in other memory.")
    return address


def _attach(descriptor: Any) -> _Arena:
    return _Arena(descriptor.detach())


def _address(arena: _Arena, offset: int) -> int:
    return arena.start + offset
