"""The processes above `run`, which decide whether a scheduler's signal can reach it."""

import os
import signal
import sys
from contextlib import suppress

import psutil

from torchward.supervisor.process import process_tree

_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "busybox"})


def shell_that_keeps_signals(signalled_pid: str) -> str | None:
    """Name a shell with no trap for SIGTERM, from `run`'s parent up to the process that the scheduler signals.

    On a terminal there is none to name: the user is there, and Ctrl-C reaches the job.
    """
    with suppress(psutil.Error):
        process, shells = psutil.Process(), []
        if sys.platform == "win32" or process.terminal():
            return None
        while str(process.pid) != signalled_pid:
            if (parent := process.parent()) is None:
                return None
            process = parent
            name = os.path.basename(process.exe())  # `name()` would be the script's.
            if name in _SHELLS and not process_tree.survives(process.pid, signal.SIGTERM):
                shells.append(name)
        return next(iter(shells), None)
    return None
