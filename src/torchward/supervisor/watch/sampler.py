"""Take one sample of a job's processes, memory limits and GPUs."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from torchward.host.cgroups import CgroupMemory, cgroup_memory, find_cgroup
from torchward.host.disks import mounts
from torchward.host.gpus import read_gpus, visible_gpus
from torchward.host.memory import machine_memory, machine_oom_kills
from torchward.host.oom_counters import OomCounters
from torchward.record import gauges
from torchward.record.gauges import Reading
from torchward.supervisor.watch.processes import Process, ProcessSampler


@dataclass(frozen=True)
class KillCounts:
    """Counts of out-of-memory kills. None if the kernel does not report one."""

    cgroup: int | None
    machine: int | None


@dataclass(frozen=True)
class Sample:
    """`holders` maps each per-process limit to the process that is closest to it."""

    time: float
    gauges: Mapping[str, Reading]
    processes: tuple[Process, ...]
    kills: KillCounts
    holders: Mapping[str, Process]
    cgroup: CgroupMemory | None = None


class Sampler:
    """Samples one attempt. Memory limits are read from /proc and /sys under `root`."""

    def __init__(self, pid: int, root: str) -> None:
        self.tree = ProcessSampler(pid)
        self._root = root
        self._cgroup = find_cgroup("memory", pid, root) or find_cgroup("memory", None, root)

    def cgroup(self) -> CgroupMemory | None:
        return cgroup_memory(self._cgroup) if self._cgroup else None

    def kill_counts(self, cgroup: CgroupMemory | None) -> KillCounts:
        return KillCounts(cgroup.oom_kills if cgroup else None, machine_oom_kills(self._root))

    def at_start(self, before: OomCounters | None) -> tuple[KillCounts, CgroupMemory | None]:
        """Return the counts and the cgroup as they were `before` the job started, unless it has left `run`'s cgroup."""
        if before is not None and self._cgroup == find_cgroup("memory", None, self._root):
            return KillCounts(before.cgroup.oom_kills if before.cgroup else None, before.machine_kills), before.cgroup
        cgroup = self.cgroup()
        return self.kill_counts(cgroup), cgroup

    def sample(self, disks: Mapping[str, Reading]) -> Sample:
        processes = self.tree.read()
        cgroup = self.cgroup()
        readings = self._memory(processes, cgroup) | _gpus() | _shared_memory() | dict(disks)
        holders = {}
        for name, each in (
            (gauges.DESCRIPTORS, [(p.descriptors, p) for p in processes if p.descriptors]),
            (gauges.ADDRESS_SPACE, [(p.address_space, p) for p in processes if p.address_space]),
        ):
            if each:
                readings[name], holders[name] = max(each, key=lambda pair: pair[0].share)
        return Sample(time.monotonic(), readings, tuple(processes), self.kill_counts(cgroup), holders, cgroup)

    def _memory(self, processes: list[Process], cgroup: CgroupMemory | None) -> dict[str, Reading]:
        machine = machine_memory(self._root)
        available = psutil.virtual_memory().available if machine.available is None else machine.available
        readings = {gauges.MACHINE_MEMORY: Reading(machine.total - available, machine.total)}
        limit = machine.total
        if cgroup and cgroup.limit and cgroup.limit < machine.total:
            limit = cgroup.limit
            readings[gauges.CGROUP_MEMORY] = Reading(cgroup.working_set, limit)
        if processes:
            used = max(sum(p.own for p in processes), *(p.resident for p in processes))
            readings[gauges.JOB_MEMORY] = Reading(min(used, limit), limit)
        return readings


def _gpus() -> dict[str, Reading]:
    return {f"{gauges.GPU}:{gpu.index}": Reading(gpu.used, gpu.total) for gpu in visible_gpus(read_gpus(), os.environ)}


def _shared_memory() -> dict[str, Reading]:
    with suppress(OSError):
        if os.path.isdir(mounts.SHM) and (space := mounts.space_at(mounts.SHM)).total:
            return {gauges.SHM: Reading(space.total - space.free, space.total)}
    return {}
