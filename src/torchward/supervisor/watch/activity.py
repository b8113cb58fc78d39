"""Whether a job is making progress. In doubt it is: to end a working job is worse than to miss a hang."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

# Waiting is not free. torchrun's agent and gloo poll at about 0.5% of a core, and a thread of the agent's store reads
# and writes about 1 kB of heartbeats a second for each node.
BUSY_SHARE_OF_A_CORE = 0.03
BUSY_BYTES_PER_SECOND = 100_000

_CLOCK_TICK_SECONDS = 0.01
_LONGEST_INTERVAL_SECONDS = 10.0
_LOOKS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class Usage:
    """One process's totals so far."""

    cpu_seconds: float
    moved: int
    moved_by_main_thread: int


def progressed(before: Mapping[int, Usage], after: Mapping[int, Usage], seconds: float) -> bool:
    """Whether any process has started, ended, computed, read or written between two looks."""
    busy = max(BUSY_SHARE_OF_A_CORE * seconds, 2.5 * _CLOCK_TICK_SECONDS)
    return before.keys() != after.keys() or any(
        usage.cpu_seconds - before[pid].cpu_seconds > busy
        or usage.moved - before[pid].moved > BUSY_BYTES_PER_SECOND * seconds
        or usage.moved_by_main_thread != before[pid].moved_by_main_thread
        for pid, usage in after.items()
    )


class Activity:
    """Counts how long a job has been still."""

    def __init__(self, timeout: float) -> None:
        self.still_seconds = 0.0
        self.looked_at = time.monotonic()
        self._interval = min(timeout / _LOOKS_PER_TIMEOUT, _LONGEST_INTERVAL_SECONDS)
        self._usage: dict[int, Usage] = {}
        self._output = _output()

    def due(self) -> bool:
        return time.monotonic() - self.looked_at >= self._interval

    def look(self, processes: Iterable["Process"], *, heard: bool) -> None:
        now, usage, output = time.monotonic(), _usage_of(processes), _output()
        seconds = now - self.looked_at
        if heard or output != self._output or progressed(self._usage, usage, seconds):
            self.still_seconds = 0
        else:  # A long gap means that we were suspended, and the job with us.
            self.still_seconds += min(seconds, self._interval + 1)
        self.looked_at, self._usage, self._output = now, usage, output


def _usage_of(processes: Iterable["Process"]) -> dict[int, Usage]:
    import psutil

    usage = {}
    for process in processes:
        with suppress(psutil.Error):
            cpu, task = process.cpu_times(), f"/proc/{process.pid}"
            usage[process.pid] = Usage(cpu.user + cpu.system, _moved(task), _moved(f"{task}/task/{process.pid}"))
    return usage


def _moved(task: str) -> int:
    """The bytes that a Linux process or thread has read and written."""
    with suppress(OSError), open(f"{task}/io", "rb") as counters:
        return sum(int(line.split()[1]) for line in counters if line.startswith((b"rchar", b"wchar")))
    return 0


def _output() -> object:
    """Where I/O is not counted, printing still shows in the size and time of standard output."""
    info = os.fstat(1)
    return info.st_size, info.st_mtime
