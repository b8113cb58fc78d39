"""The bytes of CPU storages as Python buffers."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable

import torch

from torchward.storage.files.stream import address_of

CPU = torch.device("cpu")

_WRITABLE = 0x200  # PyBUF_WRITE
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)
# Slicing one view of all memory takes a fifth of the time of any ctypes call. Python refuses a view at address 0.
_FROM_ADDRESS_1: memoryview = _view(("PyMemoryView_FromMemory", ctypes.pythonapi))(1, sys.maxsize, _WRITABLE)


def bytes_of(storage: torch.UntypedStorage, size: int) -> memoryview:
    """Return the memory of a CPU storage of `size` bytes, which is not 0. The caller keeps the storage alive."""
    if storage.nbytes() != size or not (address := storage.data_ptr()):
        raise RuntimeError("A storage was resized or freed while it was being saved.")
    return _FROM_ADDRESS_1[address - 1 : address - 1 + size]


def advise(memory: memoryview, advice: int) -> bool:
    """Call madvise(2) on Linux, without the GIL, for the pages that hold `memory`. Return whether that worked."""
    into_page = (address := address_of(memory)) % mmap.PAGESIZE
    return sys.platform == "linux" and _madvise()(address - into_page, len(memory) + into_page, advice) == 0


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise
