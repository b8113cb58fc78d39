"""Runs the user's `--notify` command in the background, so that a slow one does not delay the job."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from torchward.findings.units import format_time
from torchward.supervisor.process import signals
from torchward.supervisor.process.console import Console
from torchward.supervisor.process.process_tree import ProcessTree
from torchward.supervisor.process.relay import STDERR

TIMEOUT_SECONDS = 60


class Notifier:
    def __init__(self, console: Console, processes: ProcessTree) -> None:
        self._console, self._processes = console, processes
        self._threads: list[threading.Thread] = []

    def notify(self, command: str, document: Mapping[str, object]) -> None:
        """Start `command` with `document` as JSON on its standard input. No text of the job reaches the shell."""
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=STDERR,
            start_new_session=True,
            preexec_fn=signals.child_setup(),
        )
        self._processes.exclude(process.pid)
        thread = threading.Thread(target=self._feed_and_wait, args=(process, json.dumps(document) + "\n"), daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def _feed_and_wait(self, process: subprocess.Popen[bytes], document: str) -> None:
        try:
            process.communicate(document.encode(), TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                process.kill() if sys.platform == "win32" else os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._console.say_once(f"the --notify command was stopped after {format_time(TIMEOUT_SECONDS)}")
        else:
            if process.returncode:
                self._console.say_once(f"the --notify command failed with exit code {process.returncode}")
        self._processes.forget(process.pid)
