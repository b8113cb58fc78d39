"""The job's standard error, kept for a diagnosis. A short job that ends well never pays for one."""

from typing import TYPE_CHECKING

from torchward.host.platforms import current_platforms

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis, LogReader

_BATCH = 1 << 18
_TAIL = 1 << 12


class JobLog:
    def __init__(self) -> None:
        self.mentions_sigterm = False
        self.tail = b""
        self._waiting = bytearray()
        self._reader: LogReader | None = None

    def add(self, data: bytes) -> None:
        recent = self.tail + data
        self.mentions_sigterm |= b"SIGTERM" in recent
        self.tail = recent[-_TAIL:]
        self._waiting += data
        if len(self._waiting) >= _BATCH:
            self._read()

    def diagnose(self) -> "Diagnosis":
        return self._read().finish()

    def _read(self) -> "LogReader":
        batch, self._waiting = bytes(self._waiting), bytearray()
        if self._reader is None:
            from torchward.diagnosis.reader import LogReader

            self._reader = LogReader("stderr", current_platforms())
        self._reader.feed(batch)
        return self._reader
