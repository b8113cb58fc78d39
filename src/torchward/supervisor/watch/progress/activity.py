"""Measures whether a job makes progress. In doubt it does, since ending a working job is worse than missing a hang."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from torchward.diagnosis.events import Frame
from torchward.host.procfs import read_table, read_text
from torchward.supervisor.watch.progress import waits

# A waiting job still uses resources. torchrun's agent and gloo poll at about 0.5% of a core, and a thread of the
# agent's store reads and writes about 1 kB of heartbeats a second for each node.
BUSY_SHARE_OF_A_CORE = 0.03
BUSY_BYTES_PER_SECOND = 100_000

_CLOCK_TICK_SECONDS = 0.01
_STARVED_SHARE = 0.7  # A process that waits for a core for this much of the time has work to do.
_FILTERS = ("tee", "ts", "sed", "awk", "gawk", "mawk", "grep")  # They only pass on what another process prints.


@dataclass(frozen=True)
class MainThread:
    """What the guard has said of a process's main thread: see `events.Position`."""

    frames: tuple[Frame, ...]
    is_blocked: bool
    uses_cuda: bool
    other_threads: tuple[int, ...]
    is_in_collective: bool

    @property
    def spins(self) -> bool:
        """Whether the CPU time that it uses goes to waiting."""
        if not self.is_blocked:
            return waits.loop_around(self.frames) == "spins"
        return self.is_in_collective or waits.is_waiting_for_device(self.frames, uses_cuda=self.uses_cuda)


@dataclass(frozen=True)
class ProcessUsage:
    """One process's CPU time, and the bytes that it has read and written, since it started.

    `own_io_bytes` leaves out a Python process's other threads, which may only be a heartbeat. It is None where the
    system does not tell.
    """

    parent: int
    name: str
    cpu_seconds: float
    thread_seconds: Mapping[int, float]
    io_bytes: int
    own_io_bytes: int | None
    delayed_seconds: float = 0.0  # For which its main thread has waited for a core.


_UNUSED = ProcessUsage(0, "", 0.0, {}, 0, 0)


class Activity:
    """Counts how long a job has been idle. With `counts_open_loops`, a slow loop that may never end is not idle."""

    def __init__(self, interval: float, *, counts_open_loops: bool) -> None:
        self.idle_seconds = 0.0
        self.measured_at = time.monotonic()
        self._interval, self._counts_open_loops = interval, counts_open_loops
        self._usage: dict[int, ProcessUsage] = {}
        self._places: set[tuple[int, tuple[Frame, ...]]] = set()
        self._stdout = _stdout_state()

    def due(self) -> bool:
        return time.monotonic() - self.measured_at >= self._interval

    def reset(self) -> None:
        """Note progress that needs no measuring, such as a step."""
        self.idle_seconds, self.measured_at, self._usage = 0.0, time.monotonic(), {}
        self._places.clear()

    def measure(self, processes: Iterable[psutil.Process], threads: Mapping[int, MainThread], *, printed: bool) -> None:
        """`threads` has the main threads that the guard can see, by pid."""
        now, usage, stdout = time.monotonic(), _usage_of(processes, threads), _stdout_state()
        seconds = now - self.measured_at
        # Where I/O is not counted for each thread, nothing tells a heartbeat's lines from the job's.
        has_printed = (printed or stdout != self._stdout) and any(each.own_io_bytes is None for each in usage.values())
        if has_worked := has_printed or not self._usage or self._has_worked(usage, threads, seconds):
            self._places.clear()
        if self._has_moved_on(threads) or has_worked:
            self.idle_seconds = 0
        else:
            # A long gap means that `run` was suspended together with the job.
            self.idle_seconds += min(seconds, self._interval + 1)
        self.measured_at, self._usage, self._stdout = now, usage, stdout

    def is_joining_other_nodes(self, threads: Mapping[int, MainThread]) -> bool:
        """Whether this node's launcher, or each of its ranks, waits for the rest of the job to start."""
        joining = {pid for pid in threads.keys() & self._usage.keys() if waits.is_joining(threads[pid].frames)}
        launchers = joining | {self._usage[pid].parent for pid in joining}  # With Lightning, rank 0 starts the others.
        commands = set(map(_command_of, joining))  # A forked rank does not report before it joins.
        others = (pid for pid, usage in self._usage.items() if usage.parent in launchers and pid not in joining)
        if any(pid in threads or _command_of(pid) in commands for pid in others):
            return False
        return any(map(_may_have_other_nodes, joining))

    def _has_moved_on(self, threads: Mapping[int, MainThread]) -> bool:
        """Whether a main thread is at a place where it has not been since the job last worked."""
        places = {(pid, waits.place_in(thread.frames)) for pid, thread in threads.items()}
        is_new = bool(self._places) and not places <= self._places
        self._places |= places
        loops = {waits.slow_loop_at(thread.frames) for thread in threads.values() if not thread.is_blocked}
        return is_new or "works" in loops or (self._counts_open_loops and "may work" in loops)

    def _has_worked(self, usage: Mapping[int, ProcessUsage], threads: Mapping[int, MainThread], seconds: float) -> bool:
        if any(_is_awaited(pid, self._usage, threads) for pid in self._usage.keys() - usage.keys()):
            return True
        for pid, new in usage.items():
            thread, old = threads.get(pid), self._usage.get(pid)
            if _is_busy(old or _UNUSED, new, seconds, spins=bool(thread and thread.spins)):
                return True
            is_active = old is None or (new.own_io_bytes != old.own_io_bytes and new.name not in _FILTERS)
            polls = thread and waits.loop_around(thread.frames) in ("polls", "spins")
            if is_active and not polls and _is_awaited(pid, usage, threads):
                return True
        return False


def _is_busy(old: ProcessUsage, new: ProcessUsage, seconds: float, *, spins: bool) -> bool:
    """If the main thread `spins`, only the other Python threads count, because NCCL's own threads spin with it."""
    cpu, io = new.cpu_seconds - old.cpu_seconds, new.io_bytes - old.io_bytes
    if spins:
        cpu = sum(spent - old.thread_seconds.get(thread, 0) for thread, spent in new.thread_seconds.items())
        io -= (new.own_io_bytes or 0) - (old.own_io_bytes or 0)
    elif new.delayed_seconds - old.delayed_seconds > _STARVED_SHARE * seconds:
        return True
    return cpu > max(BUSY_SHARE_OF_A_CORE * seconds, 2.5 * _CLOCK_TICK_SECONDS) or io > BUSY_BYTES_PER_SECOND * seconds


def _is_awaited(pid: int, usage: Mapping[int, ProcessUsage], threads: Mapping[int, MainThread]) -> bool:
    """Whether slight activity of this process is progress. It is not in a helper, such as a heartbeat or a logger.

    A helper is a process whose nearest guarded ancestor is waiting for something else.
    """
    if pid in threads:
        return True
    for _ in usage:
        if (pid := usage[pid].parent) not in usage:
            break
        if pid in threads:
            return waits.is_waiting_for_child(threads[pid].frames)
    return True


def _command_of(pid: int) -> str:
    return read_text(f"/proc/{pid}/cmdline")


def _may_have_other_nodes(pid: int) -> bool:
    """Only torchrun's ranks are told how many of them are on their own node."""
    with suppress(psutil.Error, KeyError):
        environment = psutil.Process(pid).environ()
        return bool(environment["LOCAL_WORLD_SIZE"] != environment["WORLD_SIZE"])
    return True


def _usage_of(processes: Iterable[psutil.Process], threads: Mapping[int, MainThread]) -> dict[int, ProcessUsage]:
    usage = {}
    for process in processes:
        with suppress(psutil.Error):
            pid, name, cpu = process.pid, process.name(), process.cpu_times()
            watched = threads[pid].other_threads if pid in threads else ()
            listed = process.threads() if watched else []
            by_thread = {each.id: each.user_time + each.system_time for each in listed if each.id in watched}
            total = _io_bytes(f"/proc/{pid}")
            is_python = pid in threads or name.lower().startswith(("python", "pt_", "torchrun"))
            own = _io_bytes(f"/proc/{pid}/task/{pid}") if is_python else total
            delayed = sum(map(int, read_text(f"/proc/{pid}/schedstat").split()[1:2])) / 1e9
            usage[pid] = ProcessUsage(process.ppid(), name, cpu.user + cpu.system, by_thread, total or 0, own, delayed)
    return usage


def _io_bytes(task: str) -> int | None:
    """Return the bytes that a Linux process or thread has read and written. `read_bytes` shows mapped files."""
    counters = read_table(task, "io")
    return sum(counters.get(key, 0) for key in ("rchar", "wchar", "read_bytes")) if "rchar" in counters else None


def _stdout_state() -> object:
    """Return the size and time of standard output, which show printing on systems that do not count I/O."""
    info = os.fstat(1)
    return info.st_size, info.st_mtime
