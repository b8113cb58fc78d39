"""Files that live in memory, outside `/dev/shm` and its limit. Linux only."""

import ctypes
import functools
import os
import sys
from typing import Any

_MFD_CLOEXEC = 1


def has_memory_files() -> bool:
    return sys.platform == "linux" and hasattr(libc(), "memfd_create")


def memory_file() -> int:
    """Create a memory file and return its descriptor. `os.memfd_create` is missing from conda's builds of Python."""
    if (fd := int(libc().memfd_create(b"torchward", _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


@functools.cache
def libc() -> Any:
    return ctypes.CDLL(None, use_errno=True)
