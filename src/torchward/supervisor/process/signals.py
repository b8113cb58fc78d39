"""Signals sent to `run`: catching them, and knowing whether the job has had them too."""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
PASSED_ON = frozenset(getattr(signal, name) for name in _NAMES if hasattr(signal, name))
FROM_THE_KEYBOARD = frozenset(number for number in PASSED_ON if number.name in ("SIGINT", "SIGQUIT", "SIGBREAK"))
ADVANCE_WARNINGS = frozenset(number for number in PASSED_ON if number.name in ("SIGUSR1", "SIGUSR2", "SIGXCPU"))
"""A scheduler sends these ahead of time, and a job may handle one and go on."""

WINDOW_CHANGE: int | None = getattr(signal, "SIGWINCH", None)

_SPREAD_SECONDS = 0.03  # Slurm and systemd signal the processes of a job one after another.

# Prints the number of each signal that it gets, and answers a line with an empty one. Its input ends only if `run`
# is killed outright, and then the job is not left to run on unseen.
_WITNESS = """
job=$1; shift
for number; do trap "echo $number; hit=1" "$number"; done
while :; do hit=; if read -r line; then echo; elif [ -z "$hit" ]; then break; fi; done
kill "$job"
"""


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def catch(wake_fd: int) -> deque[int]:
    """From now on, queue signals instead of dying of them. One that is ignored (`nohup`) stays so, for the job too."""
    caught: deque[int] = deque()
    for number in [*PASSED_ON, *filter(None, [WINDOW_CHANGE])]:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, frame: caught.append(number))
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Ignored, it would make the kernel discard the exit code.
    signal.set_wakeup_fd(wake_fd, warn_on_full_buffer=False)
    return caught


def interrupt_the_shell() -> None:
    """Die of Ctrl-C, as the job did. A shell takes a plain exit of 130 for "handled", and goes on with its loop."""
    if sys.platform != "win32" and os.getsid(0) != os.getpid():  # The leader of a session has no shell above it.
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)


class Witness:
    """An idle process beside the job, in the process group that `run` and the job share.

    A terminal's Ctrl-C, `killpg` and a scheduler reach all three, and `kill PID` only `run`. Nothing in a signal says
    which it was, and passing on one that the job has had would interrupt its clean-up. So `run` asks the witness.
    """

    def __init__(self, job: int) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._seen: set[int] = set()
        if sys.platform != "win32":
            with suppress(OSError):
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _WITNESS, "witness", str(job), *(str(int(number)) for number in PASSED_ON)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    env={},
                )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def saw(self, number: int) -> bool:
        """Whether the signal that `run` has just caught went to its whole process group."""
        if (process := self._process) is None or process.stdin is None or process.stdout is None:
            return number in FROM_THE_KEYBOARD
        time.sleep(_SPREAD_SECONDS)
        with suppress(OSError):
            os.write(process.stdin.fileno(), b"\n")
            while line := process.stdout.readline().strip():
                self._seen.add(int(line))
        if process.poll() is not None:  # Most likely of this signal, before it had set its traps.
            self.dismiss()
            return process.returncode == -number
        seen = number in self._seen
        self._seen.discard(number)
        return seen

    def dismiss(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._process = None
