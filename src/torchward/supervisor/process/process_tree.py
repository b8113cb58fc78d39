"""The job's processes, including those whose parents have died."""

import os
import signal
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from torchward.host.procfs import read_text

if TYPE_CHECKING:
    from psutil import Process

_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """Every descendant of `run`, except for its own helpers and for what earlier attempts left running."""

    def __init__(self) -> None:
        self._helpers: set[int] = set()
        self._released: set[Process] = set()
        self._known: set[Process] = set()

    def adopt_orphans(self) -> None:
        """Have Linux reparent orphans to `run`. Otherwise `torchrun`'s ranks, each in its own session, get lost."""
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def exclude(self, pid: int) -> None:
        """Leave out a helper process and its children. The caller waits for it, and then calls `forget`."""
        self._helpers.add(pid)

    def forget(self, pid: int) -> None:
        self._helpers.discard(pid)

    def release(self, processes: Iterable["Process"]) -> None:
        """Stop counting these processes and their children as part of the job."""
        self._released.update(processes)

    def reap(self, job: int) -> None:
        """Collect the orphans that have exited. The exit codes of `job` and of the helpers are left to their owners."""
        if sys.platform == "linux":
            with suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if ended.si_pid == job or ended.si_pid in self._helpers:
                        return
                    os.waitpid(ended.si_pid, 0)

    def members(self) -> list["Process"]:
        """List the live processes, oldest first. Outside Linux, an orphan is listed only if an earlier call saw it."""
        import psutil

        parents = {}
        for process in self._known | set(psutil.Process().children(recursive=True)):
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    parents[process] = process.ppid()
        excluded = self._helpers | {process.pid for process in self._released.intersection(parents)}
        while children := {process.pid for process, parent in parents.items() if parent in excluded} - excluded:
            excluded |= children
        self._known = {process for process in parents if process.pid not in excluded}
        return sorted(self._known, key=lambda process: (process.create_time(), process.pid))


def roots(processes: Collection["Process"]) -> list["Process"]:
    """Return the processes whose parent is not among `processes`."""
    import psutil

    pids, found = {process.pid for process in processes}, []
    for process in processes:
        with suppress(psutil.Error):
            if process.ppid() not in pids:
                found.append(process)
    return found


def send(processes: Iterable["Process"], number: int | None) -> None:
    """Send signal `number`, or kill if it is None. A pid that has been reused since is left alone."""
    import psutil

    for process in processes:
        with suppress(psutil.Error, ValueError):  # Windows sends few signals.
            if number is None:
                process.kill()
            else:
                process.send_signal(number)


def kill_groups(leaders: Iterable["Process"]) -> None:
    """Kill processes with the groups that they lead, as torchrun does its ranks."""
    for process in leaders:
        with suppress(OSError):
            if sys.platform != "win32":
                os.killpg(process.pid, signal.SIGKILL)
        send([process], None)


def is_suspended(pid: int) -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    return False


def ignores(pid: int, number: int) -> bool:
    """Whether a process ignores a signal. Only Linux tells."""
    return _in_mask(pid, "SigIgn", number)


def survives(pid: int, number: int) -> bool:
    """Whether a process ignores a signal or has a handler for it."""
    return ignores(pid, number) or _in_mask(pid, "SigCgt", number)


def _in_mask(pid: int, mask: str, number: int) -> bool:
    _, found, rest = read_text(f"/proc/{pid}/status").partition(f"\n{mask}:")
    return bool(found and int(rest.split()[0], 16) >> (number - 1) & 1)


def in_our_group(pid: int) -> bool:
    with suppress(OSError):
        return sys.platform == "win32" or os.getpgid(pid) == os.getpgrp()
    return False
