"""The machine's memory, regardless of cgroup limits."""

import os
import sys
from dataclasses import dataclass

from torchward.host.procfs import read_number, read_table, read_text

_STRICT_OVERCOMMIT = 2


@dataclass(frozen=True)
class Memory:
    """Sizes in bytes. None means that the system does not report the value.

    `commit_limit` is set only if allocations beyond it fail even when their pages are never touched: on Windows
    (memory plus the page file), and on Linux with `vm.overcommit_memory=2`. `commit_free` is what is left of it.
    """

    total: int
    available: int | None = None  # What can be allocated without swapping.
    swap_free: int | None = None
    commit_limit: int | None = None
    commit_free: int | None = None


def machine_memory(root: str = "/") -> Memory:
    if info := read_table(root, "proc/meminfo"):
        strict = read_number(root, "proc/sys/vm/overcommit_memory") == _STRICT_OVERCOMMIT
        commit = (info["CommitLimit"], max(0, info["CommitLimit"] - info["Committed_AS"])) if strict else (None, None)
        return Memory(info["MemTotal"], info.get("MemAvailable"), info.get("SwapFree"), *commit)
    if sys.platform == "win32":
        return _windows_memory()
    return Memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def machine_oom_kills(root: str = "/") -> int | None:
    """Count the out-of-memory kills since boot, in all cgroups. None before Linux 4.13."""
    return read_table(root, "proc/vmstat").get("oom_kill")


def boot_id(root: str = "/") -> str:
    """Return what tells this start of a Linux kernel from any other. All containers of a machine see the same."""
    return read_text(root, "proc/sys/kernel/random/boot_id").strip()


if sys.platform == "win32":

    def _windows_memory() -> Memory:
        import ctypes
        import struct

        # MEMORYSTATUSEX. Its "page file" fields are really the commit limit, and what is left of it.
        layout = struct.Struct("=II7Q")
        status = ctypes.create_string_buffer(layout.pack(layout.size, *[0] * 8), layout.size)
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        total, available, commit_limit, commit_free = layout.unpack(status.raw)[2:6]
        return Memory(total, available, None, commit_limit, commit_free)
