"""Prepare for an OOM kill that takes `run` along with the job, as it does where `memory.oom.group` is set.

Nothing can be said or written afterwards. So the limit is watched between samples too, the user is warned early, and
the record gets at once what `diagnosis.rank.cut_off` will need.
"""

import os

from torchward import causes
from torchward.diagnosis.rank.observations import NEARLY_FULL
from torchward.findings import Finding, Fix
from torchward.findings.units import format_size
from torchward.host.cgroups import cgroup_memory, find_cgroup, group_oom_kills, killed_as_a_whole
from torchward.host.memory import boot_id, machine_memory, machine_oom_kills
from torchward.host.platforms import current_platforms
from torchward.record import folders, gauges
from torchward.record.gauges import Reading
from torchward.record.writer import RecordWriter

_RECORDED_FROM, _RECORDED_RISE = 0.5, 0.02  # Of the limit.
_EARLIEST_WARNING = 0.75  # Of the limit, for use that rises so fast that the next look would be too late.


class GroupKillWatch:
    """Watches the cgroup of `run` itself. It does nothing unless that group is killed as a whole."""

    def __init__(self, record: RecordWriter, root: str = "/") -> None:
        self._record, self._root = record, root
        self._cgroup = find_cgroup("memory", None, root)
        self._folder = killed_as_a_whole(self._cgroup)
        self._counts: tuple[int | None, int | None] | None = None
        self._last_used: int | None = None
        self._recorded_low = 0  # The lowest use since the last entry.
        self._has_warned = False

    def check(self) -> list[Finding]:
        """Look at the group, and return the warning when it is due. Call this several times a second."""
        if not (self._cgroup and self._folder and (memory := cgroup_memory(self._cgroup))):
            return []
        reading = Reading(memory.working_set, memory.limit or 0)
        rise = 0 if self._last_used is None else max(0, reading.used - self._last_used)
        self._last_used, self._recorded_low = reading.used, min(self._recorded_low, reading.used)
        counts = group_oom_kills(self._folder), machine_oom_kills(self._root)
        has_risen = (
            reading.share >= _RECORDED_FROM and reading.used - self._recorded_low >= _RECORDED_RISE * reading.limit
        )
        if has_risen or counts != self._counts:
            self._counts, self._recorded_low = counts, reading.used
            if reading.limit:
                self._record.note("sample", gauges={gauges.CGROUP_MEMORY: reading})
            self._record.note(  # Unlike a sample, this writes all that is waiting.
                "memory",
                boot=boot_id(self._root),
                cgroup=self._folder,
                cgroup_id=os.stat(self._folder).st_ino,
                cgroup_kills=counts[0],
                machine_kills=counts[1],
            )
        is_close = reading.share >= _EARLIEST_WARNING and reading.used + rise >= NEARLY_FULL * reading.limit
        if self._has_warned or not is_close or (memory.swap != 0 and machine_memory(self._root).swap_free):
            return []
        self._has_warned = True
        return [self._warning(reading)]

    def _warning(self, reading: Reading) -> Finding:
        used, limit = map(format_size, reading)
        is_lost = self._record.folder is None or folders.ends_with_container(self._record.folder)
        return causes.finding(
            "oom-killed",
            f"The job is close to its memory limit: {used} of {limit} is in use.",
            confidence="possible",
            severity="warning",
            situation=causes.Situation(current_platforms(), available=reading.limit),
            details=[
                "At the limit the kernel kills every process at once, torchward too (memory.oom.group is set). "
                "If the output ends here without an error, that is why."
            ],
            fixes=[Fix("This run's record will be lost with the container. Give --record a folder on a volume.")]
            * is_lost,
        )
