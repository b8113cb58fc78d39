"""Match the OOM kills that the kernel counts with the job's processes that ended at the same time.

The count alone proves nothing, because the victim may have been a notebook or another job in the same container.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from torchward.diagnosis.rank.observations import NEARLY_FULL, CountedKill, MemoryFacts, ProcessMemory
from torchward.host.cgroups import CgroupMemory
from torchward.record import gauges
from torchward.record.gauges import Reading
from torchward.supervisor.watch.sampler import KillCounts, Sample

_HISTORY_SECONDS = 60.0
_RECENT_SECONDS = 3600.0  # After one rank is killed, the others may wait this long before they fail.
_DYING_SECONDS = 5.0  # The count rises first, and a large process takes a while to release its memory.


class OomKillTracker:
    """Tracks one attempt. The arguments are the kill counts and the cgroup at its start."""

    def __init__(self, counts: KillCounts, cgroup: CgroupMemory | None) -> None:
        self._counts = counts
        self._first_peak = cgroup.peak if cgroup else None
        self._processes: tuple[ProcessMemory, ...] = ()
        self._readings: deque[tuple[float, Reading]] = deque()
        self._rose_at: float | None = None
        self._any_rose_at = float("-inf")
        self._kill: tuple[float, CountedKill] | None = None

    def add(self, sample: Sample) -> None:
        alive = {process.pid for process in sample.processes}
        gone = [process for process in self._processes if process.pid not in alive]
        self._readings += [
            (sample.time, sample.gauges[name])
            for name in (gauges.CGROUP_MEMORY, gauges.MACHINE_MEMORY)
            if name in sample.gauges
        ]
        self._match(sample.time, sample.kills, gone, ended=False)
        while self._readings and self._readings[0][0] < sample.time - _HISTORY_SECONDS:
            self._readings.popleft()
        self._processes = tuple(ProcessMemory(p.pid, p.name, p.resident) for p in sample.processes) or self._processes

    def facts(self, now: float, counts: KillCounts, cgroup: CgroupMemory | None) -> MemoryFacts:
        """Return what is known about memory, once the attempt has ended."""
        self._match(now, counts, self._processes, ended=True)
        kill = replace(self._kill[1], seconds_before_end=now - self._kill[0]) if self._kill else None
        limited = cgroup if cgroup and cgroup.limit else None
        if kill and limited and (peak := self._exact_peak(limited)) and peak.share >= NEARLY_FULL:
            kill = replace(kill, peak=peak)
        fullest = self._fullest()
        shown = kill.peak if kill else fullest
        return MemoryFacts(
            kill=kill,
            counts_kills=counts.cgroup is not None or counts.machine is not None,
            any_recent_kill=now - self._any_rose_at < _RECENT_SECONDS,
            fullest=fullest,
            processes=self._processes,
            limit_file=limited.limit_file if limited and shown and shown.limit == limited.limit else None,
        )

    def _match(self, now: float, counts: KillCounts, gone: Sequence[ProcessMemory], *, ended: bool) -> None:
        in_cgroup = counts.cgroup is not None
        ours, anyones = _rose(self._counts.cgroup, counts.cgroup), _rose(self._counts.machine, counts.machine)
        if ours or anyones:
            self._any_rose_at = now
        if ours or (anyones and not in_cgroup):
            self._rose_at = now
        self._counts = counts
        if self._rose_at is None:
            return
        if gone or ended:
            self._kill, self._rose_at = (now, CountedKill(0.0, in_cgroup, tuple(gone), self._fullest())), None
        elif now - self._rose_at > _DYING_SECONDS:
            self._rose_at = None

    def _fullest(self) -> Reading | None:
        """Return the highest reading of the smallest limit, which a spike hits first, or of a nearly full limit."""
        readings = [reading for _, reading in self._readings]
        smallest = min((reading.limit for reading in readings), default=None)
        suspects = (reading for reading in readings if reading.limit == smallest or reading.share >= NEARLY_FULL)
        return max(suspects, key=lambda reading: reading.share, default=None)

    def _exact_peak(self, cgroup: CgroupMemory) -> Reading | None:
        """Return the kernel's own peak, which catches spikes between samples, if it rose during this attempt."""
        if cgroup.limit and cgroup.peak and _rose(self._first_peak, cgroup.peak):
            return Reading(min(cgroup.peak, cgroup.limit), cgroup.limit)
        return None


def _rose(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after > before
