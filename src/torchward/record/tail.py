"""The last lines of a job's output, as a terminal would have shown them."""

import re

TAIL_LINES = 200
SHOWN_LINES = 12  # At a terminal.
GAP = "[...]"
"""Marks the place where output came too fast to be kept."""

_BUFFER_BYTES = 48_000
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_FIRST_WORD = re.compile(r"\S*")


class OutputTail:
    """Buffers raw bytes and decodes only the end, so that heavy output costs no more than a copy."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._start_dropped = False

    def add(self, data: bytes) -> None:
        self._buffer += data[-_BUFFER_BYTES:]
        if len(data) > _BUFFER_BYTES or len(self._buffer) > 2 * _BUFFER_BYTES:
            del self._buffer[:-_BUFFER_BYTES]
            self._start_dropped = True

    def take(self, *, final: bool = False) -> list[str]:
        """Return the new lines. An unfinished line is held back, since half of a secret could not be masked."""
        end = len(self._buffer) if final else self._buffer.rfind(b"\n") + 1
        if not end:
            return []
        text = _ESCAPE.sub("", self._buffer[:end].decode(errors="replace"))
        del self._buffer[:end]
        first, *lines = text.removesuffix("\n").split("\n")
        if not self._start_dropped or "\r" in first.rstrip("\r"):
            lines.insert(0, first)
        else:
            lines.insert(0, GAP if lines else GAP + _FIRST_WORD.sub("", first, count=1))
        self._start_dropped = False
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines[-TAIL_LINES:]]
