"""The end of a job's standard error, as a terminal would have shown it."""

import re

TAIL_LINES = 200
GAP = "[...]"
"""Stands for output that came faster than it is kept."""

_BUFFER_BYTES = 48_000
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
_FIRST_WORD = re.compile(r"\S*")


class Tail:
    """Holds raw bytes, so that a chatty job costs a copy and no more."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._cut = False

    def add(self, data: bytes) -> None:
        self._buffer += data[-_BUFFER_BYTES:]
        if len(data) > _BUFFER_BYTES or len(self._buffer) > 2 * _BUFFER_BYTES:
            del self._buffer[:-_BUFFER_BYTES]
            self._cut = True

    def take(self, *, final: bool = False) -> list[str]:
        """The new lines. An unfinished one waits for its end, since half a secret could not be masked."""
        end = len(self._buffer) if final else self._buffer.rfind(b"\n") + 1
        if not end:
            return []
        text = _ESCAPE.sub("", self._buffer[:end].decode(errors="replace"))
        del self._buffer[:end]
        first, *lines = text.removesuffix("\n").split("\n")
        if not self._cut or "\r" in first.rstrip("\r"):
            lines.insert(0, first)
        else:
            lines.insert(0, GAP if lines else GAP + _FIRST_WORD.sub("", first, count=1))
        self._cut = False
        return [line.rstrip("\r").rpartition("\r")[2] for line in lines[-TAIL_LINES:]]
