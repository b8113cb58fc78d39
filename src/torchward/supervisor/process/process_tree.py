"""The job's processes, also those whose parents have died."""

import os
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from psutil import Process

_PR_SET_CHILD_SUBREAPER = 36


class ProcessTree:
    """Every descendant of `run`, less the processes that it started for its own ends, which `exclude` names."""

    def __init__(self) -> None:
        self._own: set[int] = set()
        self._known: set[Process] = set()

    def adopt_orphans(self) -> None:
        """Have Linux hand orphans to us, not to init: `torchrun` gives each rank a session, and so hides it."""
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def exclude(self, pid: int) -> None:
        self._own.add(pid)

    def forget(self, pid: int) -> None:
        self._own.discard(pid)

    def reap(self, job: int) -> None:
        """Collect the orphans that have ended, and leave every other exit code to the code that waits for it."""
        if sys.platform == "linux":
            with suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if ended.si_pid == job or ended.si_pid in self._own:
                        return
                    os.waitpid(ended.si_pid, 0)

    def members(self) -> list["Process"]:
        """The live ones, oldest first. Outside Linux, an orphan is among them only if an earlier call saw it."""
        import psutil

        found = self._known | set(psutil.Process().children(recursive=True))
        parents = {}
        for process in found:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    parents[process] = process.ppid()
        own = set(self._own)
        while theirs := {process.pid for process, parent in parents.items() if parent in own} - own:
            own |= theirs
        self._known = {process for process in parents if process.pid not in own}
        return sorted(self._known, key=lambda process: (process.create_time(), process.pid))


def heads(processes: Collection["Process"]) -> list["Process"]:
    """Those whose parent is not among them. Each is the one to stop its own children, in good order."""
    import psutil

    pids, found = {process.pid for process in processes}, []
    for process in processes:
        with suppress(psutil.Error):
            if process.ppid() not in pids:
                found.append(process)
    return found


def send(processes: Iterable["Process"], number: int | None) -> None:
    """Signal each that is still the same process. None kills."""
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            if number is None:
                process.kill()
            else:
                process.send_signal(number)


def in_our_group(pid: int) -> bool:
    with suppress(OSError):
        return sys.platform == "win32" or os.getpgid(pid) == os.getpgrp()
    return False


def in_our_session(pid: int) -> bool:
    with suppress(OSError):
        return sys.platform == "win32" or os.getsid(pid) == os.getsid(0)
    return False
