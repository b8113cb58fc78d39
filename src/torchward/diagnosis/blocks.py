"""A stretch of a log, split into lines only if one of them is asked for."""

import re
from collections.abc import Iterator
from functools import cached_property

_LONGEST_LINE = 1 << 17
_EXCERPT = 1 << 12
_SAMPLES, _SAMPLE_BYTES = 8, 400

_RETURNS_TO_NEWLINES = bytes.maketrans(b"\r", b"\n")
_NOT_SHAPE = b"0123456789 .-#=|\0" + bytes(range(0x80, 0x100))
ALARM = re.compile(rb"Error|Traceback|Killed|failed|signal")


class Block:
    """A carriage return ends a line too, as in a progress bar, but starts no new line number.

    A line's shape is what is left of it without digits, spaces and the bars themselves.
    """

    def __init__(self, data: bytes, first_number: int) -> None:
        self._data = data
        self._at, self._offset, self._number = 0, 0, first_number
        self.shapes = data.translate(_RETURNS_TO_NEWLINES, _NOT_SHAPE).split(b"\n")
        self.size = len(self.shapes) - data.endswith((b"\n", b"\r"))
        self.next_number = first_number + data.count(b"\n")

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._data.replace(b"\r", b"\n").split(b"\n")

    def text(self, at: int) -> str:
        """A line; of one too long to read, the parts around its first alarming word and its last error."""
        line = self._lines[at]
        if len(line) > _LONGEST_LINE:
            first = ALARM.search(line)
            places = {first.start(), max(line.rfind(b"Error"), first.start())} if first else set()
            line = b"\n".join(line[max(0, place - _EXCERPT) : place + _EXCERPT] for place in sorted(places))
        return line.decode(errors="replace")

    def number(self, at: int) -> int:
        """A line's number in the log. Lines must be asked for in order."""
        offset = self._offset + sum(map(len, self._lines[self._at : at])) + at - self._at
        self._number += self._data.count(b"\n", self._offset, offset)
        self._at, self._offset = at, offset
        return self._number

    def sample(self, start: int, stop: int) -> Iterator[str]:
        """A few pieces, evenly spread, of the lines from `start` to `stop`."""
        if (start, stop) == (0, self.size):
            step = max(len(self._data) // _SAMPLES, _SAMPLE_BYTES)
            pieces = [self._data[at : at + _SAMPLE_BYTES] for at in range(0, len(self._data), step)]
        else:
            pieces = self._lines[start : stop : (stop - start) // _SAMPLES | 1]  # Odd, as CRLF empties every other.
        return (piece[:_SAMPLE_BYTES].decode(errors="replace") for piece in pieces)
