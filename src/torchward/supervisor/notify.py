"""`--notify`: the user's command, run beside the job, so that a slow one holds nothing up."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from torchward.findings.units import format_time
from torchward.supervisor.process.console import STDERR, Console
from torchward.supervisor.process.process_tree import ProcessTree

LONGEST_SECONDS = 60


class Notifier:
    def __init__(self, console: Console, family: ProcessTree) -> None:
        self._console, self._family = console, family
        self._threads: list[threading.Thread] = []

    def notify(self, command: str, document: Mapping[str, object]) -> None:
        """Start `command`. Nothing of the job goes into its command line: it reads `document` as JSON."""
        process = subprocess.Popen(command, shell=True, stdin=subprocess.PIPE, stdout=STDERR, start_new_session=True)
        self._family.exclude(process.pid)
        thread = threading.Thread(target=self._attend, args=(process, json.dumps(document) + "\n"), daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def _attend(self, process: subprocess.Popen[bytes], document: str) -> None:
        try:
            process.communicate(document.encode(), LONGEST_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._console.say_once(f"the --notify command was stopped after {format_time(LONGEST_SECONDS)}")
        else:
            if process.returncode:
                self._console.say_once(f"the --notify command failed with exit code {process.returncode}")
        self._family.forget(process.pid)
