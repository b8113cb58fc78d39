"""Measures whether a job makes progress. In doubt it does, since ending a working job is worse than missing a hang."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchward.host.procfs import read_table

if TYPE_CHECKING:
    from psutil import Process

# A waiting job still uses resources. torchrun's agent and gloo poll at about 0.5% of a core, and a thread of the
# agent's store reads and writes about 1 kB of heartbeats a second for each node.
BUSY_SHARE_OF_A_CORE = 0.03
BUSY_BYTES_PER_SECOND = 100_000

_CLOCK_TICK_SECONDS = 0.01
_LONGEST_INTERVAL_SECONDS = 10.0
_MEASUREMENTS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class ProcessUsage:
    """One process's CPU time, and the bytes that it has read and written, since it started."""

    cpu_seconds: float
    io_bytes: int
    main_thread_io_bytes: int


def progressed(before: Mapping[int, ProcessUsage], after: Mapping[int, ProcessUsage], seconds: float) -> bool:
    """Whether any process has started, ended, computed, read or written between two measurements."""
    busy = max(BUSY_SHARE_OF_A_CORE * seconds, 2.5 * _CLOCK_TICK_SECONDS)
    return before.keys() != after.keys() or any(
        usage.cpu_seconds - before[pid].cpu_seconds > busy
        or usage.io_bytes - before[pid].io_bytes > BUSY_BYTES_PER_SECOND * seconds
        or usage.main_thread_io_bytes != before[pid].main_thread_io_bytes
        for pid, usage in after.items()
    )


class Activity:
    """Counts how long a job has been idle."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.idle_seconds = 0.0
        self.measured_at = time.monotonic()
        self._interval = min(timeout / _MEASUREMENTS_PER_TIMEOUT, _LONGEST_INTERVAL_SECONDS)
        self._usage: dict[int, ProcessUsage] = {}
        self._stdout = _stdout_state()

    def due(self) -> bool:
        return time.monotonic() - self.measured_at >= self._interval

    def measure(self, processes: Iterable["Process"], *, printed: bool) -> None:
        now, usage, stdout = time.monotonic(), _usage_of(processes), _stdout_state()
        seconds = now - self.measured_at
        if printed or stdout != self._stdout or progressed(self._usage, usage, seconds):
            self.idle_seconds = 0
        else:  # A long gap means that `run` was suspended together with the job.
            self.idle_seconds += min(seconds, self._interval + 1)
        self.measured_at, self._usage, self._stdout = now, usage, stdout


def _usage_of(processes: Iterable["Process"]) -> dict[int, ProcessUsage]:
    import psutil

    usage = {}
    for process in processes:
        with suppress(psutil.Error):
            cpu, task = process.cpu_times(), f"/proc/{process.pid}"
            usage[process.pid] = ProcessUsage(
                cpu.user + cpu.system, _io_bytes(task), _io_bytes(f"{task}/task/{process.pid}")
            )
    return usage


def _io_bytes(task: str) -> int:
    """Return the bytes that a Linux process or thread has read and written."""
    counters = read_table(task, "io")
    return counters.get("rchar", 0) + counters.get("wchar", 0)


def _stdout_state() -> object:
    """Return the size and time of standard output, which show printing on systems that do not count I/O."""
    info = os.fstat(1)
    return info.st_size, info.st_mtime
