"""Find the job's processes and measure their memory and file descriptors."""

import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import psutil

from torchward.host.limits import rlimit
from torchward.host.procfs import read_table
from torchward.record.gauges import Reading
from torchward.supervisor.watch.pace import Pace

_SHARING_CORE_SHARE = 0.001


@dataclass(frozen=True)
class Process:
    """`own` is `resident` memory with a page that N processes share counted as 1/N."""

    pid: int
    name: str
    resident: int
    own: int
    descriptors: Reading | None = None
    address_space: Reading | None = None

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


@dataclass
class _TrackedProcess:
    handle: psutil.Process
    name: str
    resident: int = 0
    shared: int = 0  # The part of `resident` that counts toward other processes.


class ProcessSampler:
    """A process and its descendants, including those that were orphaned after they were first seen."""

    def __init__(self, pid: int) -> None:
        self._members: dict[int, _TrackedProcess] = {}
        self._seen: set[int] = set()
        self._sharing_queue: deque[int] = deque()
        self._sharing_pace = Pace(_SHARING_CORE_SHARE)
        self._track(pid, parent=None)

    def read(self) -> list[Process]:
        self._discover()
        return [process for pid in list(self._members) if (process := self._read(pid))]

    def measure_sharing(self) -> None:
        """Measure the shared memory of the next few processes.

        Adding up resident sizes would count a forked trainer once per worker. The kernel has to walk the page tables
        to report sharing, about 10 ms per gigabyte, so the processes take turns.
        """
        if len(self._members) == 1 or sys.platform != "linux":
            return
        self._sharing_queue = self._sharing_queue or deque(self._members)
        while self._sharing_queue and self._sharing_pace.allows():
            if member := self._members.get(pid := self._sharing_queue.popleft()):
                with self._sharing_pace.charging():
                    sizes = read_table(f"/proc/{pid}/smaps_rollup")
                if "Pss" in sizes:
                    member.shared = sizes["Rss"] - sizes["Pss"]

    def _discover(self) -> None:
        """Track new descendants. Only processes that appeared since the last call are examined."""
        pids = set(psutil.pids())
        children: dict[int, list[int]] = {}
        for pid in pids - self._seen:
            with suppress(psutil.Error):
                children.setdefault(psutil.Process(pid).ppid(), []).append(pid)
        self._seen = pids
        parents = list(self._members)
        for parent in parents:
            parents += [pid for pid in children.pop(parent, ()) if self._track(pid, self._members[parent])]

    def _track(self, pid: int, parent: _TrackedProcess | None) -> bool:
        try:
            handle = psutil.Process(pid)
            member = _TrackedProcess(handle, handle.name(), handle.memory_info().rss)
            if parent is not None and handle.cmdline() == parent.handle.cmdline():
                member.shared = member.resident  # Assume that a fork shares everything until it is measured.
        except psutil.Error:
            return False
        self._members[pid] = member
        return True

    def _read(self, pid: int) -> Process | None:
        member = self._members[pid]
        try:
            memory = member.handle.memory_info()
            if memory.rss > 2 * member.resident:  # It may have been a shell or a launcher when it was first seen.
                member.name = member.handle.name()
        except psutil.Error:
            memory = None
        if memory is None or not memory.rss:  # A zombie has no pages.
            del self._members[pid]
            return None
        member.resident = memory.rss
        shared = member.shared if len(self._members) > 1 else 0
        limit = rlimit("AS", pid).soft
        address_space = Reading(memory.vms, limit) if limit and sys.platform == "linux" else None
        own = max(0, memory.rss - shared)
        return Process(pid, member.name, memory.rss, own, _descriptors(member.handle), address_space)


def _descriptors(handle: psutil.Process) -> Reading | None:
    if sys.platform != "linux":  # Only Linux reports another process's limit.
        return None
    try:
        limit = rlimit("NOFILE", handle.pid).soft
        return Reading(handle.num_fds(), limit) if limit else None
    except psutil.Error:
        return None
