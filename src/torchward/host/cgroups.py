"""Read cgroups v1 and v2: the limits that a container or a scheduler sets, and the usage against them.

Call `find_cgroup` once for a process. Reading the group is then cheap, and still works after the process has died.
"""

import os
from dataclasses import dataclass
from typing import Literal

from torchward.host.disks.mounts import is_within, read_mounts
from torchward.host.procfs import read_number, read_table, read_text

# v1 writes "no limit" as the largest multiple of the page size that fits in 63 bits.
_UNLIMITED = 1 << 62
_MEMORY_FILES = {
    1: ("memory.usage_in_bytes", "memory.limit_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control"),
    2: ("memory.current", "memory.max", "memory.peak", "memory.events"),
}
_CACHE_KEYS = {1: ("total_active_file", "total_inactive_file"), 2: ("active_file", "inactive_file", "slab_reclaimable")}


@dataclass(frozen=True)
class Cgroup:
    """`folders` lists the process's own group, then each parent that is visible in this namespace."""

    version: Literal[1, 2]
    folders: tuple[str, ...]

    def numbers(self, name: str) -> dict[str, int]:
        """Read the file `name` in each folder, innermost first. Omit missing files and "no limit"."""
        numbers = ((folder, read_number(folder, name)) for folder in self.folders)
        return {folder: number for folder, number in numbers if number is not None and number < _UNLIMITED}


@dataclass(frozen=True)
class CgroupMemory:
    """Memory of the group with the tightest limit, which may be a parent, or of the process's own if none has one."""

    limit: int | None
    usage: int  # Includes the file cache, which the kernel drops before it kills a process.
    working_set: int  # Usage without the file cache. It includes tmpfs.
    peak: int | None  # The highest `usage` since the group was created.
    swap: int | None  # How much the group may swap out beyond `limit`. None means no limit.
    oom_kills: int | None  # Kills in the process's own group, caused by any limit, including the machine's memory.
    limit_file: str
    limit_hits: int | None = None  # How often the kernel could not stay within `limit`. Only v2 counts that.


def find_cgroup(controller: Literal["memory", "pids"], pid: int | None = None, root: str = "/") -> Cgroup | None:
    """Find the group of process `pid` (default: this one). Return None if there is none or it is not visible."""
    lines = (line.split(":", 2) for line in read_text(root, f"proc/{pid or 'self'}/cgroup").split("\n"))
    paths = {name: fields[2] for fields in lines if len(fields) == 3 for name in fields[1].split(",")}
    version: Literal[1, 2] = 1 if controller in paths else 2
    path = paths.get(controller if version == 1 else "")
    if path is None or is_within(path, "/.."):
        return None
    mounts = [
        mount
        for mount in read_mounts(root)
        if (mount.type == "cgroup" and controller in mount.options if version == 1 else mount.type == "cgroup2")
        and is_within(path, mount.root)
    ]
    if not mounts:
        return None
    mount = min(reversed(mounts), key=lambda mount: len(mount.root))
    names = [name for name in path[len(mount.root) :].split("/") if name]
    folders = (os.path.join(root, mount.point[1:], *names[:depth]) for depth in range(len(names), -1, -1))
    return Cgroup(version, tuple(folders))


def cgroup_memory(cgroup: Cgroup) -> CgroupMemory | None:
    """Return None if no group has memory accounting, as in the root group of v2."""
    usage_file, limit_file, peak_file, events_file = _MEMORY_FILES[cgroup.version]
    if not (usages := cgroup.numbers(usage_file)):
        return None
    own = next(iter(usages))  # A group without the controller is charged to its nearest parent that has it.
    limits = cgroup.numbers(limit_file)
    folder = min(reversed(limits), key=limits.__getitem__, default=own)  # In a tie, the outermost group fills first.
    limit, usage, stat = limits.get(folder, _UNLIMITED), usages.get(folder, 0), read_table(folder, "memory.stat")
    if cgroup.version == 2:
        swap = min(cgroup.numbers("memory.swap.max").values(), default=None)
    else:
        # These two also cover parent groups that are not visible in a container.
        inherited = stat.get("hierarchical_memory_limit", _UNLIMITED)
        with_swap = stat.get("hierarchical_memsw_limit", _UNLIMITED)
        if inherited < limit:
            limit, limit_file = inherited, "memory.stat"
        swap = max(0, with_swap - limit) if with_swap < _UNLIMITED else None
    return CgroupMemory(
        limit=limit if limit < _UNLIMITED else None,
        usage=usage,
        working_set=max(0, usage - sum(stat.get(key, 0) for key in _CACHE_KEYS[cgroup.version])),
        peak=read_number(folder, peak_file),
        swap=swap,
        oom_kills=read_table(own, events_file).get("oom_kill"),
        limit_file=os.path.join(folder, limit_file),
        limit_hits=read_table(folder, events_file).get("oom"),
    )


def killed_as_a_whole(cgroup: Cgroup | None) -> str | None:
    """Return the folder of the group whose processes an OOM kill ends all at once, as Kubernetes has it on v2."""
    flags = cgroup.numbers("memory.oom.group") if cgroup else {}
    return next((folder for folder, flag in flags.items() if flag), None)


def group_oom_kills(folder: str) -> int | None:
    """Count the processes of a v2 group that have been killed for memory. None if the group is gone."""
    return read_table(folder, "memory.events").get("oom_kill")
