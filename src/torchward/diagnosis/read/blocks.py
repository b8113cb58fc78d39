"""A block of a long log, which is split into lines only if one of them is needed."""

import re
from collections.abc import Iterator
from functools import cached_property

_LONGEST_LINE = 1 << 17
_EXCERPT = 1 << 12
_SAMPLES, _SAMPLE_BYTES = 8, 400

_RETURNS_TO_NEWLINES = bytes.maketrans(b"\r", b"\n")
_VARIABLE_BYTES = b"0123456789 .-#=|\0" + bytes(range(0x80, 0x100))
ERROR_WORD = re.compile(rb"Error|Traceback|Killed|failed|signal")


class LogBlock:
    """A block of whole lines.

    A line's template is the line without digits, spaces and progress bar characters. A carriage return ends a line, as
    in a progress bar, but does not advance the line number.
    """

    def __init__(self, data: bytes, first_number: int) -> None:
        self._data = data
        self._at, self._offset, self._number = 0, 0, first_number
        self.templates = data.translate(_RETURNS_TO_NEWLINES, _VARIABLE_BYTES).split(b"\n")
        self.size = len(self.templates) - data.endswith((b"\n", b"\r"))
        self.next_number = first_number + data.count(b"\n")

    @cached_property
    def _lines(self) -> list[bytes]:
        return self._data.replace(b"\r", b"\n").split(b"\n")

    def text(self, at: int) -> str:
        """Return a line. Of a very long line, return only the parts around its first and last error."""
        line = self._lines[at]
        if len(line) > _LONGEST_LINE:
            first = ERROR_WORD.search(line)
            places = {first.start(), max(line.rfind(b"Error"), first.start())} if first else set()
            line = b"\n".join(line[max(0, place - _EXCERPT) : place + _EXCERPT] for place in sorted(places))
        return line.decode(errors="replace")

    def number(self, at: int) -> int:
        """Return a line's number in the log. Call this with increasing indexes."""
        offset = self._offset + sum(map(len, self._lines[self._at : at])) + at - self._at
        self._number += self._data.count(b"\n", self._offset, offset)
        self._at, self._offset = at, offset
        return self._number

    def sample(self, start: int, stop: int) -> Iterator[str]:
        """Return a few evenly spaced pieces of the lines from `start` to `stop`."""
        if (start, stop) == (0, self.size):
            step = max(len(self._data) // _SAMPLES, _SAMPLE_BYTES)
            pieces = [self._data[at : at + _SAMPLE_BYTES] for at in range(0, len(self._data), step)]
        else:
            # The step is odd because CRLF leaves every second line empty.
            pieces = self._lines[start : stop : (stop - start) // _SAMPLES | 1]
        return (piece[:_SAMPLE_BYTES].decode(errors="replace") for piece in pieces)
