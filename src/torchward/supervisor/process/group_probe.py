"""Tells a signal that was sent to the whole process group from one that was sent to `run` alone."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.supervisor.process import signals
from torchward.supervisor.process.process_tree import ProcessTree, is_suspended

_SPREAD_SECONDS = 0.03  # systemd and some schedulers signal the processes of a job one after another.

# Prints the number of each signal that it gets, and answers each line with an empty one. Its input ends only if `run`
# is killed. It then sends the job SIGTERM, so that the job saves and stops rather than run on unsupervised.
_SCRIPT = """
job=$1; shift
for number; do trap "echo $number; hit=1" "$number"; done
trap '' PIPE
while :; do hit=; if read -r line; then echo; elif [ -z "$hit" ]; then break; fi; done
kill "$job"
"""


class GroupProbe:
    """An idle shell in the process group that `run` and the job share.

    Ctrl-C, `killpg` and a scheduler reach all three processes, while `kill PID` reaches only `run`. The signal does not
    say which it was, and a second copy would interrupt the job's clean-up. So `run` asks whether the shell got it too.
    """

    def __init__(self, job: int, processes: ProcessTree) -> None:
        self._processes = processes
        self._process: subprocess.Popen[bytes] | None = None
        self._seen: set[int] = set()
        if sys.platform == "win32":
            return
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "signal-probe", str(job), *(str(int(n)) for n in signals.CATCHABLE)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                env={},
                preexec_fn=signals.child_setup(inherit=False),  # A shell cannot trap a signal that starts out ignored.
            )
        except OSError as error:
            debug("assuming that only keyboard signals go to the whole group: %s", error)
        else:
            processes.exclude(self._process.pid)

    def sent_to_group(self, numbers: Collection[int]) -> set[int]:
        """Return those of the signals that `run` has just caught which went to the whole group."""
        process = self._process
        if sys.platform == "win32" or process is None or process.stdin is None or process.stdout is None:
            return set(numbers) & signals.FROM_THE_KEYBOARD
        time.sleep(_SPREAD_SECONDS)
        if was_suspended := is_suspended(process.pid):
            process.send_signal(signal.SIGCONT)
        with suppress(OSError):
            os.write(process.stdin.fileno(), b"\n")
            while line := process.stdout.readline().strip():
                self._seen.add(int(line))
        if was_suspended:
            self._seen.discard(signal.SIGCONT)
        if process.poll() is not None:  # The signal came before the shell had set its traps.
            self._seen.add(-process.returncode)
            self.close()
        shared = self._seen.intersection(numbers)
        self._seen -= shared
        return shared

    def close(self) -> None:
        if self._process is not None:
            with self._process as process:
                process.kill()
            self._processes.forget(process.pid)
            self._process = None
