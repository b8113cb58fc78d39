"""Whether a job is making progress. In doubt it is: to end a working job is worse than to miss a hang."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

BUSY_SHARE = 0.05
"""Of one core. Waiting is not free: torchrun's agent and gloo's event loop poll, at up to 2%."""

_CLOCK_TICK_SECONDS = 0.01
_LONGEST_INTERVAL_SECONDS = 10.0
_LOOKS_PER_TIMEOUT = 4


@dataclass(frozen=True)
class Usage:
    """One process's totals so far."""

    cpu_seconds: float
    transferred: tuple[float, ...]


def progressed(before: Mapping[int, Usage], after: Mapping[int, Usage], seconds: float) -> bool:
    """Whether any process has started, ended, computed, read or written between two looks."""
    busy = max(BUSY_SHARE * seconds, 2.5 * _CLOCK_TICK_SECONDS)
    return before.keys() != after.keys() or any(
        usage.cpu_seconds - before[pid].cpu_seconds > busy or usage.transferred != before[pid].transferred
        for pid, usage in after.items()
    )


class Activity:
    """Counts how long a job has been still."""

    def __init__(self, timeout: float) -> None:
        self.still_seconds = 0.0
        self.looked_at = time.monotonic()
        self._interval = min(timeout / _LOOKS_PER_TIMEOUT, _LONGEST_INTERVAL_SECONDS)
        self._usage: dict[int, Usage] = {}

    def due(self) -> bool:
        return time.monotonic() - self.looked_at >= self._interval

    def look(self, processes: Iterable["Process"], *, heard: bool) -> None:
        now, usage = time.monotonic(), _usage_of(processes)
        seconds = now - self.looked_at
        if heard or progressed(self._usage, usage, seconds):
            self.still_seconds = 0
        else:  # A long gap means that we were suspended, and the job with us.
            self.still_seconds += min(seconds, self._interval + 1)
        self.looked_at, self._usage = now, usage


def _usage_of(processes: Iterable["Process"]) -> dict[int, Usage]:
    import psutil

    usage = {}
    for process in processes:
        with suppress(psutil.Error):
            cpu = process.cpu_times()
            usage[process.pid] = Usage(cpu.user + cpu.system, _transferred(process))
    return usage


def _transferred(process: "Process") -> tuple[float, ...]:
    import psutil

    with suppress(AttributeError, psutil.AccessDenied, ValueError, RuntimeError):
        return tuple(process.io_counters())
    output = os.fstat(1)  # macOS counts no process's I/O, but printing shows in the output's own size and time.
    return output.st_size, output.st_mtime
