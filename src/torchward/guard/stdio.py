"""Lets Python code sync, seek and truncate a standard stream that the user redirected to a file.

`run` puts a pipe in front of that file, and on a pipe `os.fsync(sys.stdout.fileno())` or `sys.stdout.buffer.seek(0)`
raises. These calls are made on the file itself instead, which the relay process lends once it has emptied the pipe.

`boot/sitecustomize.py` loads this file by its path into every Python process of a job, so it imports next to nothing.
"""

import os
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

RELAYS_VARIABLE = "_TORCHWARD_RELAYS"
"""The names of the relays' abstract Unix sockets. Each ends in `-` and the inode number of the relay's pipe."""

STDOUT_VARIABLE = "_TORCHWARD_STDOUT"
"""For `printing.py`: the device and the inode of the job's standard output."""


def install(open_hook_state: "Any") -> None:
    sockets = {int(name.rpartition("-")[2]): name for name in os.environ[RELAYS_VARIABLE].split()}
    for name in ("fsync", "fdatasync", "lseek", "ftruncate"):
        setattr(os, name, _FileCall(getattr(os, name), sockets))
    type(open_hook_state).open_stream = staticmethod(lambda *arguments: _open_stream(sockets, *arguments))
    for stream in filter(None, (sys.stdout, sys.stderr)):
        if _relay_behind(stream.fileno(), sockets):
            _add_positioning(stream)
            _add_positioning(stream.buffer)


class _FileCall:
    """Wraps a function of `os` that takes a descriptor. Like a built-in function, it is not bound as a method."""

    def __init__(self, original: "Callable[..., Any]", sockets: dict[int, str]) -> None:
        self.__wrapped__, self.__name__, self.__doc__ = original, original.__name__, original.__doc__
        self.__module__, self._sockets = "os", sockets

    def __reduce__(self) -> str:
        return self.__name__  # Pickled by name, as the original is.

    def __call__(self, fd: "Any", *arguments: int) -> "Any":
        try:
            return self.__wrapped__(fd, *arguments)
        except OSError:
            if (name := _relay_behind(fd if isinstance(fd, int) else fd.fileno(), self._sockets)) is None:
                raise
        file, error = _borrow_file(name)
        try:
            if error and arguments:  # Output still waits for space, so the file's offset and size are not yet right.
                raise OSError(error, os.strerror(error))
            return self.__wrapped__(file, *arguments)
        finally:
            os.close(file)


def _open_stream(sockets: dict[int, str], open: "Any", file: "Any", mode: str, *arguments: "Any") -> "Any":
    """Open `/dev/stdout` or descriptor 1 for writing so that it can seek. Return None for any other file."""
    if isinstance(file, int):
        if _relay_behind(file, sockets) is None:
            return None
        _add_positioning(stream := open(file, mode, *arguments))
        return stream
    if not str(file).startswith(("/dev/", "/proc/")) or (name := _relay_behind(file, sockets)) is None:
        return None
    real, _ = _borrow_file(name)
    try:
        return open(f"/proc/self/fd/{real}", mode, *arguments) if stat.S_ISREG(os.fstat(real).st_mode) else None
    finally:
        os.close(real)


def _relay_behind(fd: "int | str", sockets: dict[int, str]) -> "str | None":
    try:
        status = os.stat(fd)
    except (OSError, ValueError):
        return None
    return sockets.get(status.st_ino) if stat.S_ISFIFO(status.st_mode) else None


def _borrow_file(name: str) -> tuple[int, int]:
    """Return a descriptor that shares its offset with the relay's, and the errno that holds back output, or 0."""
    import socket

    if sys.platform != "linux":
        raise NotImplementedError
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(None)
        link.connect(f"\0{name}")
        error, files, _, _ = socket.recv_fds(link, 16, 1)
    if not files:
        raise PermissionError("the file behind this stream belongs to another user")
    return files[0], int(error)


def _add_positioning(stream: "Any") -> None:
    """`seekable()` stays false. Code that asks first, as `io.TextIOWrapper` does, works with a pipe anyway."""

    def seek(offset: int, whence: int = os.SEEK_SET) -> int:
        stream.flush()
        return os.lseek(stream.fileno(), offset, whence)

    def tell() -> int:
        return seek(0, os.SEEK_CUR)

    def truncate(size: "int | None" = None) -> int:
        position = tell()
        os.ftruncate(stream.fileno(), size := position if size is None else size)
        return size

    stream.seek, stream.tell, stream.truncate = seek, tell, truncate
