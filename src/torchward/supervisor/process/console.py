"""Standard error, which `run` shares with the job. A failure to write to it stops nothing."""

import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchward.findings import Finding, as_text, printable
from torchward.findings.text import Style

STDERR = 2


class Console:
    def __init__(self, style: Style) -> None:
        self._style: Style = style if os.isatty(STDERR) else lambda role, text: text
        self._lock = threading.Lock()
        self._mid_line = False
        self._said: set[str] = set()

    def pass_on(self, data: bytes) -> None:
        """Write the job's own bytes."""
        with self._lock:
            self._write(data)

    def say(self, text: str) -> None:
        self.print(f"torchward: {printable(text)}")

    def say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.say(text)

    def show(self, finding: Finding) -> None:
        self.print(f"torchward: {as_text(finding, self._style)}")

    def print(self, text: str) -> None:
        """Write `text`, which is already safe to print, on lines of its own."""
        data = f"{text}\n".encode(getattr(sys.stderr, "encoding", "utf-8"), "backslashreplace")
        with self._lock:
            self._write(b"\n" + data if self._mid_line else data)

    @contextmanager
    def optional(self, work: str) -> Iterator[None]:
        """Run work that the job can do without. If it fails, say so once, and go on."""
        try:
            yield
        except Exception as error:
            if work not in self._said:
                self._said.add(work)
                self.say(f"left off {work}: {type(error).__name__}: {error}")

    def _write(self, data: bytes) -> None:
        self._mid_line = not data.endswith(b"\n")
        while data:
            try:
                data = data[os.write(STDERR, data) :]
            except BlockingIOError:  # Another program has made the shared descriptor non-blocking.
                select.select([], [STDERR], [])
            except OSError:
                return
