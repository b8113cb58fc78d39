"""The output streams that `run` shares with the job, and `run`'s own messages. A failed write never stops the job."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torchward.findings import Finding, as_text, printable
from torchward.findings.debug import debug
from torchward.findings.text import Style
from torchward.supervisor.process.relay import STDERR, Relay
from torchward.supervisor.process.relay_process import write_all


class Console:
    """Prints to standard error. Once the job has `relays`, messages go through them, in order with its output."""

    def __init__(self, style: Style) -> None:
        self.relays: dict[int, Relay] = {}
        self._style: Style = style if os.isatty(STDERR) else lambda role, text: text
        self._said: set[str] = set()

    def say(self, text: str) -> None:
        self.print(f"torchward: {printable(text)}")

    def say_once(self, text: str) -> None:
        self.print_once(f"torchward: {printable(text)}")

    def print_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.print(text)

    def show(self, finding: Finding) -> None:
        self.print(f"torchward: {as_text(finding, self._style)}")

    def print(self, text: str) -> None:
        """Write `text` on lines of its own. The caller has escaped any control characters."""
        data = f"{text}\n".encode(getattr(sys.stderr, "encoding", "utf-8"), "backslashreplace")
        if STDERR not in self.relays or not self.relays[STDERR].flush(data):
            with suppress(OSError):
                write_all(STDERR, data)

    @contextmanager
    def optional(self, work: str) -> Iterator[None]:
        """Run work that the job can do without. If it raises, say so once and continue."""
        try:
            yield
        except Exception as error:
            debug("%s failed: %r", work, error)
            if work not in self._said:
                self._said.add(work)
                self.say(f"left off {work}: {type(error).__name__}: {error}")
