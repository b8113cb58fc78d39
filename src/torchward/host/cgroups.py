"""Read cgroups v1 and v2: the limits that a container or a scheduler sets, and the usage against them.

Call `find_cgroup` once for a process. Reading the group is then cheap, and still works after the process has died.
"""

import os
from dataclasses import dataclass
from typing import Literal

from torchward.host.mounts import is_within, read_mounts
from torchward.host.procfs import read_number, read_table, read_text

# v1 writes "no limit" as the largest multiple of the page size that fits in 63 bits.
_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Cgroup:
    """`folders` lists the process's own group, then each parent that is visible in this namespace."""

    version: Literal[1, 2]
    folders: tuple[str, ...]


@dataclass(frozen=True)
class CgroupMemory:
    """Memory of the group with the tightest limit, which may be a parent, or of the process's own if none is limited.

    Attributes:
        usage: Includes the file cache, which the kernel drops before it kills a process.
        working_set: Usage without the file cache. It includes tmpfs.
        peak: The highest `usage` since the group was created.
        swap: How much the group may swap out beyond `limit`. None means no limit.
        oom_kills: Kills in the process's own group, caused by any limit, including the machine's memory.
    """

    limit: int | None
    usage: int
    working_set: int
    peak: int | None
    swap: int | None
    oom_kills: int | None
    limit_file: str


@dataclass(frozen=True)
class CgroupTasks:
    """The limit on processes and threads that has the least room left."""

    limit: int
    current: int
    limit_file: str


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
    return _memory_v1(cgroup.folders) if cgroup.version == 1 else _memory_v2(cgroup.folders)


def cgroup_tasks(cgroup: Cgroup) -> CgroupTasks | None:
    """Return None if no group limits the number of tasks."""
    limits = [
        CgroupTasks(limit, read_number(folder, "pids.current") or 0, os.path.join(folder, "pids.max"))
        for folder, limit in _numbers(cgroup.folders, "pids.max").items()
    ]
    return min(limits, key=lambda tasks: tasks.limit - tasks.current, default=None)


def _memory_v2(folders: tuple[str, ...]) -> CgroupMemory | None:
    if not (usages := _numbers(folders, "memory.current")):
        return None
    own = next(iter(usages))  # A group without the controller is charged to its nearest parent that has it.
    limits = _numbers(folders, "memory.max")
    folder = _tightest(limits) or own
    stat = read_table(folder, "memory.stat")
    usage = usages.get(folder, 0)
    return CgroupMemory(
        limit=limits.get(folder),
        usage=usage,
        working_set=max(0, usage - sum(stat.get(k, 0) for k in ("active_file", "inactive_file", "slab_reclaimable"))),
        peak=read_number(folder, "memory.peak"),
        swap=min(_numbers(folders, "memory.swap.max").values(), default=None),
        oom_kills=read_table(own, "memory.events").get("oom_kill"),
        limit_file=os.path.join(folder, "memory.max"),
    )


def _memory_v1(folders: tuple[str, ...]) -> CgroupMemory | None:
    if not (usages := _numbers(folders, "memory.usage_in_bytes")):
        return None
    own = next(iter(usages))
    limits = _numbers(folders, "memory.limit_in_bytes")
    folder = _tightest(limits) or own
    stat = read_table(folder, "memory.stat")
    usage = usages.get(folder, 0)
    # These two also cover parent groups that are not visible in a container.
    inherited = stat.get("hierarchical_memory_limit", _UNLIMITED)
    with_swap = stat.get("hierarchical_memsw_limit", _UNLIMITED)
    limit = min(limits.get(folder, _UNLIMITED), inherited)
    return CgroupMemory(
        limit=limit if limit < _UNLIMITED else None,
        usage=usage,
        working_set=max(0, usage - stat.get("total_active_file", 0) - stat.get("total_inactive_file", 0)),
        peak=read_number(folder, "memory.max_usage_in_bytes"),
        swap=max(0, with_swap - limit) if with_swap < _UNLIMITED else None,
        oom_kills=read_table(own, "memory.oom_control").get("oom_kill"),
        limit_file=os.path.join(
            folder, "memory.stat" if limit < limits.get(folder, _UNLIMITED) else "memory.limit_in_bytes"
        ),
    )


def _numbers(folders: tuple[str, ...], name: str) -> dict[str, int]:
    """Read the file `name` in each folder, innermost first. Omit missing files and "no limit"."""
    numbers = ((folder, read_number(folder, name)) for folder in folders)
    return {folder: number for folder, number in numbers if number is not None and number < _UNLIMITED}


def _tightest(limits: dict[str, int]) -> str | None:
    """Return the folder with the lowest limit. In a tie, the outermost group fills first."""
    return min(reversed(limits), key=limits.__getitem__, default=None)
