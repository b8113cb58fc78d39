"""Match the OOM kills that the kernel counts with the job's processes that ended at the same time.

The count alone proves nothing, because the victim may have been a notebook or another job in the same container.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from torchward.diagnosis.rank.observations import NEARLY_FULL, CountedKill, MemoryFacts, ProcessMemory
from torchward.findings import Finding
from torchward.host.cgroups import CgroupMemory
from torchward.host.platforms import current_platforms
from torchward.record import gauges
from torchward.record.gauges import Reading
from torchward.supervisor.watch.sampler import KillCounts, Sample

_HISTORY_SECONDS = 60.0
_RECENT_SECONDS = 3600.0  # After one rank is killed, the others may wait this long before they fail.
_DYING_SECONDS = 5.0  # The count rises first, and a large process takes a while to release its memory.
_SURVIVED_SECONDS = 15.0  # A job that is still running this long after a kill is told of it at once.


class OomKillTracker:
    """Tracks one attempt. The arguments are the kill counts and the cgroup at its start, and its main process."""

    def __init__(self, counts: KillCounts, cgroup: CgroupMemory | None, pid: int = 0) -> None:
        self._pid, self._counts, self._first = pid, counts, cgroup
        self._has_warned = False
        self._processes: tuple[ProcessMemory, ...] = ()
        self._readings: deque[tuple[float, Reading]] = deque()
        self._rose_at: float | None = None
        self._any_rose_at = float("-inf")
        self._kill: tuple[float, CountedKill] | None = None

    def add(self, sample: Sample) -> list[Finding]:
        """Take a sample into account, and return a warning if the job has outlived a kill."""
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
        if self._has_warned or self._kill is None or sample.time - self._kill[0] < _SURVIVED_SECONDS:
            return []
        from torchward.diagnosis.rank.memory import survived_kill

        outcome = "The job is still running. Unless it has replaced that process, it may lack its results, or hang."
        warning = survived_kill(self._facts(sample.time, sample.cgroup), outcome, current_platforms())
        self._has_warned = warning is not None
        return [warning] if warning else []

    def facts(
        self, now: float, counts: KillCounts, cgroup: CgroupMemory | None, got_sigkill: bool = False
    ) -> MemoryFacts:
        """Return what is known about memory once the attempt has ended. `got_sigkill` is about its main process."""
        self._match(now, counts, self._processes, ended=True)
        if self._kill:
            when, kill = self._kill
            if got_sigkill:
                self._kill = when, replace(kill, main=self._pid)
            else:
                self._kill = when, replace(kill, gone=tuple(p for p in kill.gone if p.pid != self._pid))
        return self._facts(now, cgroup)

    def _facts(self, now: float, cgroup: CgroupMemory | None) -> MemoryFacts:
        counts = self._counts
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
            if in_cgroup and not (self._kill and self._kill[1].is_matched):  # It may have lived between two samples.
                self._kill = self._rose_at, CountedKill(0.0, True, (), self._fullest(), is_matched=False)
            self._rose_at = None

    def _fullest(self) -> Reading | None:
        """Return the highest reading of the smallest limit, which a spike hits first, or of a nearly full limit."""
        readings = [reading for _, reading in self._readings]
        smallest = min((reading.limit for reading in readings), default=None)
        suspects = (reading for reading in readings if reading.limit == smallest or reading.share >= NEARLY_FULL)
        return max(suspects, key=lambda reading: reading.share, default=None)

    def _exact_peak(self, cgroup: CgroupMemory) -> Reading | None:
        """Return this attempt's peak as the kernel saw it, which catches spikes between samples."""
        if self._first is None or not cgroup.limit:
            return None
        if _rose(self._first.limit_hits, cgroup.limit_hits):
            return Reading(cgroup.limit, cgroup.limit)
        if cgroup.peak and _rose(self._first.peak, cgroup.peak):
            return Reading(min(cgroup.peak, cgroup.limit), cgroup.limit)
        return None


def _rose(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after > before
