"""Filling a temporary file at the speed of its disk: one buffer is filled while threads write out the others.

A file that will be synced goes past the page cache (`O_DIRECT`). That saves a copy, leaves fsync nothing to wait for,
and does not push the job's data set out of memory.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from torchward.storage import syscalls
from torchward.storage.files.thread_pool import ThreadPool

if TYPE_CHECKING:  # Every guarded job imports this module for its loads.
    from torchward.storage.files.commit import TempFile

Write = Callable[[bytes | memoryview], object]
"""Takes all of the bytes, and is done with them when it returns."""

_BUFFER = 8 << 20
_BUFFERS = 4
_DIRECT_WRITERS = 3
_BLOCK = 4096  # Direct writes are aligned to it, in memory and in the file.
_MADV_WIPEONFORK = 18  # Linux 4.14. The mmap module has no name for it.


def allocate(size: int) -> memoryview:
    """Return page-aligned memory that a forked child does not share, so a fork is safe during a direct write."""
    if sys.platform == "win32":
        return memoryview(mmap.mmap(-1, size))
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
            with suppress(OSError):
                memory.madvise(advice)
    return memoryview(memory)


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


@contextmanager
def stream(temp: TempFile) -> Iterator[Write]:
    """Yield a function that appends to a fresh `temp`. All is written, or an error raised, by the end of the block."""
    if temp.size is not None and temp.size <= _BUFFER:
        yield temp.write
        return
    direct = temp.durable and _is_reserved(temp) and _set_direct(temp.fd, True)
    with ThreadPool(_DIRECT_WRITERS if direct else 1) as pool:
        pipeline = _Pipeline(temp, pool, direct)
        yield pipeline
        pipeline.finish()


def write_copy(write: Write, data: memoryview) -> Iterator[bytes | memoryview]:
    """Write memory that may change meanwhile. Yield what was written, in pieces that each last until the next."""
    if isinstance(write, _Pipeline):
        yield from write.copy(data)
    else:
        write(copy := data.tobytes())
        yield copy


class _Pipeline:
    def __init__(self, temp: TempFile, pool: ThreadPool, direct: bool) -> None:
        self._temp = temp
        self._pool = pool
        self._direct = direct
        self._buffers = deque(allocate(_BUFFER) for _ in range(_BUFFERS))
        self._writes: deque[Future[None]] = deque()
        self._filled = 0
        self._offset = 0

    def __call__(self, data: bytes | memoryview) -> None:
        view = memoryview(data).cast("B")
        if len(view) >= _BUFFER and not self._filled and not view.readonly and address_of(view) % _BLOCK == 0:
            view = self._write_in_place(view)
        for _ in self.copy(view):
            pass

    def copy(self, view: memoryview) -> Iterator[memoryview]:
        while view:
            part, view = view[: _BUFFER - self._filled], view[_BUFFER - self._filled :]
            copy = self._buffers[0][self._filled : self._filled + len(part)]
            copy[:] = part
            yield copy
            self._filled += len(part)
            if self._filled == _BUFFER:
                self._start(self._buffers[0])
                self._buffers.rotate(-1)
                self._filled = 0

    def finish(self) -> None:
        rest = self._buffers[0][: self._filled]
        blocks = len(rest) - len(rest) % _BLOCK
        self._start(rest[:blocks])
        self._wait(leaving=0)
        if self._direct:
            _set_direct(self._temp.fd, False)  # The last block is short, and padding it could break `ulimit -f`.
        self._write_at(self._offset, rest[blocks:])

    def _write_in_place(self, view: memoryview) -> memoryview:
        """Write aligned memory without copying it. Returns what is left over."""
        while len(view) >= _BUFFER:
            self._start(view[:_BUFFER])
            view = view[_BUFFER:]
        self._wait(leaving=0)
        return view

    def _start(self, data: memoryview) -> None:
        self._writes.append(self._pool.submit(self._write_at, self._offset, data))
        self._offset += len(data)
        self._wait(leaving=_BUFFERS - 1)

    def _wait(self, leaving: int) -> None:
        while len(self._writes) > leaving:
            self._writes.popleft().result()

    def _write_at(self, offset: int, data: memoryview) -> None:
        if not self._direct:
            self._temp.write(data)  # In order, from one thread: pipes and mounted object stores take nothing else.
            return
        refused = False
        while data:
            try:
                written = syscalls.pwrite(self._temp.fd, data, offset)
            except OSError as error:
                # Some file systems take the flag and refuse the write. So do all, once a short write has misaligned it.
                if refused or error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                refused = True
                _set_direct(self._temp.fd, False)
            else:
                data, offset = data[written:], offset + written


def _is_reserved(temp: TempFile) -> bool:
    """Direct writes that have to extend a file wait for one another, and lose to the page cache."""
    return not temp.target.is_special and temp.size is not None and os.fstat(temp.fd).st_size >= temp.size


def _set_direct(fd: int, on: bool) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT | (os.O_DIRECT if on else 0))
    except OSError:
        return False
    return True
