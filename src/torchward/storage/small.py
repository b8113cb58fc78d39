"""A small new file in four system calls, for scripts that save a hundred thousand of them."""

import os

from torchward.storage import syscalls, tempfiles

_FLAGS = os.O_WRONLY | getattr(os, "O_TMPFILE", 0)


def create(path: str, data: bytes) -> bool:
    """Make `path` appear with all of `data`, unsynced. False, with nothing changed, where it takes a full `commit`.

    That is so if the path is taken, if the file system has no unnamed files, and after any error.
    """
    if _FLAGS == os.O_WRONLY:
        return False
    tempfiles.sweep(folder := os.path.dirname(path) or os.curdir)
    try:
        fd = syscalls.open(folder, _FLAGS, 0o666)
        try:
            if syscalls.write(fd, data) < len(data):
                return False
            syscalls.link(fd, path)
        finally:
            syscalls.close(fd)
    except OSError as error:
        if error.errno is None:  # A signal handler's `TimeoutError`.
            raise
        return False
    return True
