"""The processes above `run`, which decide whether a scheduler's signal can reach it."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

import psutil

from torchward.supervisor.process import process_tree

_SHELLS = frozenset({"sh", "ash", "bash", "dash", "ksh", "zsh", "csh", "tcsh", "busybox"})


def shell_that_keeps_signals(is_signalled: Callable[[psutil.Process], bool]) -> str | None:
    """Name a shell between `run` and the process that the scheduler signals, inclusive, that has no trap for SIGTERM.

    On a terminal there is none to name: the user is there, and Ctrl-C reaches the job.
    """
    with suppress(psutil.Error):
        own = psutil.Process()
        chain = [own, *own.parents()]
        top = next((index for index, process in enumerate(chain) if is_signalled(process)), 0)
        for process in () if own.terminal() else chain[1 : top + 1]:
            name = os.path.basename(process.exe())  # `name()` would be the script's.
            if name in _SHELLS and not process_tree.survives(process.pid, signal.SIGTERM):
                return name
    return None
