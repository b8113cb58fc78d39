"""The kernel's counts of out-of-memory kills, as they stand before a job starts."""

from typing import NamedTuple

from torchward.host.cgroups import CgroupMemory, cgroup_memory, find_cgroup, killed_as_a_whole
from torchward.host.memory import machine_oom_kills


class OomCounters(NamedTuple):
    """`takes_all` means that a kill in this process's cgroup would end every process of it."""

    cgroup: CgroupMemory | None
    machine_kills: int | None
    takes_all: bool


def read_oom_counters() -> OomCounters:
    cgroup = find_cgroup("memory")
    memory = cgroup_memory(cgroup) if cgroup else None
    return OomCounters(memory, machine_oom_kills(), killed_as_a_whole(cgroup) is not None)
