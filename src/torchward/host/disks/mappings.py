"""Whether this process has a file mapped into its memory."""

import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

_PROC_PIDREGIONPATHINFO = 8
# macOS's `struct proc_regionwithpathinfo` (sys/proc_info.h): a region's address and size, and its file's inode.
_REGION = struct.Struct("=80xQQ8xQ1160x")


def is_mapped(file: os.stat_result) -> bool:
    """Windows itself refuses to truncate a mapped file, so there the answer does not matter, and is False."""
    if sys.platform == "darwin":
        import ctypes

        call = ctypes.CDLL(None).proc_pidinfo
        call.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int)
        return is_in_a_region(file.st_ino, call)
    with suppress(OSError), open("/proc/self/maps", "rb") as maps:
        return any(line.split()[4] == b"%d" % file.st_ino for line in maps)
    return False


def is_in_a_region(inode: int, proc_pidinfo: Callable[..., int]) -> bool:
    """Walk this process's regions on macOS. If it shows none at all, take the file for mapped."""
    import ctypes

    region, address = ctypes.create_string_buffer(_REGION.size), 0
    while proc_pidinfo(os.getpid(), _PROC_PIDREGIONPATHINFO, address, region, _REGION.size) == _REGION.size:
        start, size, found = _REGION.unpack(region.raw)
        if found == inode or start + size <= address:
            return True
        address = start + size
    return address == 0
