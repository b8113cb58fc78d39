"""Files that the job has open for writing. Their writes are journaled, and they are moved from copy to real file."""

import gc
import io
import os
import shutil
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.findings.debug import debug
from torchward.resume.files import posix, scope

_ARCHIVERS = frozenset({"bz2", "lzma", "tarfile", "zipfile"})


class OpenFile:
    """A writable descriptor of one of the job's files.

    Attributes:
        is_changing: The journal has the old contents, so single writes need no record until the next snapshot.
        is_archive: A compressor or an index in memory belongs to the file, so no other process can continue it.
        phase: The phase of catching up in which the descriptor was last pointed at its file.
    """

    def __init__(self, path: str, fd: int, flags: int, phase: int) -> None:
        self.path, self.fd, self.phase = path, fd, phase
        self.appends = bool(flags & os.O_APPEND)
        self.is_changing = self.is_archive = False
        self._flags = flags & (posix.O_ACCMODE | os.O_APPEND)
        self._identity = os.fstat(fd)
        self._object: Callable[[], Any] = lambda: None
        self._gzip: Callable[[], Any] = lambda: None

    def set_object(self, file: Any) -> None:
        self._object = weakref.ref(file)
        frame = scope.direct_caller()
        self.is_archive = frame.f_globals.get("__name__") in _ARCHIVERS
        if frame.f_globals.get("__name__") == "gzip":
            self._gzip = weakref.ref(frame.f_locals["self"])

    def is_open(self) -> bool:
        """A descriptor can be closed, and its number used again, without any hook seeing it."""
        try:
            return os.path.samestat(os.fstat(self.fd), self._identity)
        except OSError:
            return False

    def flush(self) -> None:
        """Write out what is buffered, so that the file is complete up to this moment."""
        file, gzip = self._object(), self._gzip()
        if file is None:
            return
        with suppress(OSError, ValueError, RuntimeError):  # The job meets a full disk at its own next flush.
            if not isinstance(file, io.TextIOWrapper):
                for wrapper in gc.get_referrers(gzip or file):
                    if type(wrapper) is io.TextIOWrapper:
                        wrapper.flush()
            if gzip is not None:  # What follows must not refer back to earlier data.
                gzip.flush(sys.modules["zlib"].Z_FULL_FLUSH)
            file.flush()

    def capture(self) -> dict[str, Any]:
        position, gzip = os.lseek(self.fd, 0, os.SEEK_CUR), self._gzip()
        return {
            "position": position if not self.appends and position < os.fstat(self.fd).st_size else None,
            "gzip": None if gzip is None else [gzip.crc, gzip.size],
        }

    def restore(self, captured: dict[str, Any]) -> None:
        file, gzip = self._object(), self._gzip()
        if gzip is not None and captured.get("gzip"):
            gzip.crc, gzip.size = captured["gzip"]
            gzip.offset = gzip.size
        if file is not None:
            file.seek(0, os.SEEK_END)  # This also drops what has been read ahead, and a byte order mark still to come.
        if (position := captured.get("position")) is not None:
            os.lseek(self.fd, position, os.SEEK_SET) if file is None else file.seek(position)

    def copy_to(self, location: str) -> None:
        with open(location, "wb") as copy, suppress(OSError), open(f"/dev/fd/{self.fd}", "rb") as old:
            shutil.copyfileobj(old, copy)

    def point_at(self, location: str) -> None:
        """Make the descriptor and its duplicates, such as a redirected standard output, write to another file."""
        new = os.open(location, self._flags)
        try:
            if os.path.samestat(os.fstat(new), self._identity):
                return
            position = self.capture()["position"]
            os.lseek(new, position or 0, os.SEEK_END if position is None else os.SEEK_SET)
            tracked = by_descriptor.keys() - {self.fd}
            for fd in {self.fd, *map(int, os.listdir("/dev/fd"))} - tracked:
                with suppress(OSError):
                    if os.path.samestat(os.fstat(fd), self._identity) and _is_writable(fd):
                        os.dup2(new, fd, os.get_inheritable(fd))
            self._identity = os.fstat(new)
        finally:
            os.close(new)


by_descriptor: dict[int, OpenFile] = {}


def all_open() -> list[OpenFile]:
    return [file for file in list(by_descriptor.values()) if file.is_open()]


def _is_writable(fd: int) -> bool:
    return bool(posix.fcntl(fd, posix.F_GETFL) & posix.O_ACCMODE != os.O_RDONLY)


def shared_mappings() -> list[tuple[int, int, int, str]]:
    """Return the start, end, file offset and file of each writable memory map, such as a `numpy.memmap`."""
    mappings = []
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            span, access, offset, _, _, *name = line.rstrip(b"\n").split(None, 5)
            if access == b"rw-s" and name:
                start, end = (int(address, 16) for address in span.split(b"-"))
                mappings.append((start, end, int(offset, 16), os.fsdecode(name[0]).removesuffix(" (deleted)")))
    return mappings


def map_again(start: int, end: int, offset: int, path: str) -> None:
    """Put the file `path` under an existing memory map, at the same addresses."""
    import ctypes
    import mmap

    call = ctypes.CDLL(None, use_errno=True).mmap
    call.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    call.restype = ctypes.c_void_p
    map_fixed = 0x10
    with open(path, "a+b") as file:
        if os.fstat(file.fileno()).st_size <= offset + end - start - mmap.PAGESIZE:  # Else a write gets SIGBUS.
            file.truncate(offset + end - start)
        protection, flags = posix.PROT_READ | posix.PROT_WRITE, posix.MAP_SHARED | map_fixed
        if call(start, end - start, protection, flags, file.fileno(), offset) != start:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    debug("the memory map at %x now writes to %s", start, path)
