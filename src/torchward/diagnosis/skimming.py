"""Pick the few lines of a long log that are worth reading, without running Python code for each line.

A line's shape is what is left of it without digits, spaces and progress bars. A training log has millions of lines and
few shapes, so each shape is judged once, and the lines are sorted by shape in bulk.
"""

import re
from collections.abc import Iterator
from itertools import compress, count

from torchward.diagnosis import roles
from torchward.diagnosis.assembly import Assembler
from torchward.diagnosis.events import Event, Moment
from torchward.diagnosis.facts import shell_report
from torchward.diagnosis.frames import parse_frame
from torchward.diagnosis.judging import judge
from torchward.diagnosis.lines import restore
from torchward.diagnosis.matching import stated_finding
from torchward.diagnosis.surroundings import platforms_in, weights_named
from torchward.diagnosis.wrapping import unwrap

_BLOCK = 1 << 18
_TAIL = 1 << 14
_LONGEST_LINE = 1 << 17
_EXCERPT = 1 << 12
_SHAPE_BYTES_KEPT = 1 << 23
_BEFORE_NEW, _AFTER_NEW, _AFTER_REPEAT = 100, 12, 2
_PROGRESS_SAMPLES = 8

# Allowances, in bytes of log, with a surcharge for each line. A log spends them only on what is worth reading.
_PER_LINE = 100
_FOR_JUDGING, _FOR_NEW, _FOR_REPEATS = 150_000, 2_000_000, 2_000_000
_EARNED_PER_BLOCK = 400

_ENDS_TO_NEWLINES = bytes.maketrans(b"\r", b"\n")
_NOT_SHAPE = b"0123456789 .-#=|\0" + bytes(range(0x80, 0x100))
_ALARMS = (b"rror", b"xcept", b"aceback", b"ail", b"ill", b"sig", b"cancel", b"term", b"fork", b"warn")
_ALARM = re.compile(rb"Error|Traceback|Killed|failed|signal")


class Skimmer:
    """Takes a log's bytes, as UTF-8, and passes to the assembler what is worth reading and the lines around it."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._pending = bytearray()
        self._known: set[bytes] = set()
        self._known_bytes = 0
        self._notable: set[bytes] = set()
        self._unread: list[bytes] = []
        self._owed = 0
        self._for_judging, self._for_new, self._for_repeats = _FOR_JUDGING, _FOR_NEW, _FOR_REPEATS
        self.lines = 0
        self.complete = True

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _BLOCK):
            self._pending += data[start : start + _BLOCK]
            if len(self._pending) >= _BLOCK + _TAIL:
                self._skim(self._take(len(self._pending) - _TAIL))

    def finish(self) -> None:
        """The end of a log is where a job says why it died, so every line of it is read."""
        if len(self._pending) > 2 * _TAIL:
            self._skim(self._take(len(self._pending) - _TAIL))
        self._read_unread(len(self._unread))
        for at, line in unwrap(self._pending.decode(errors="replace").replace("\r\n", "\n").split("\n")):
            for part in line.split("\r"):
                self._assembler.add(self.lines + at + 1, part)
        self.lines += self._pending.count(b"\n")
        self._pending.clear()

    def _take(self, most: int) -> bytes:
        """Whole lines from the start of what is pending, unless one line is longer than a block."""
        end = self._pending.rfind(b"\n", 0, most) + 1 or self._pending.rfind(b"\r", 0, most - 1) + 1
        if not end and len(self._pending) < _BLOCK:
            end = self._pending.find(b"\n") + 1 or len(self._pending)
        block = bytes(self._pending[: end or most])
        del self._pending[: end or most]
        return block

    def _skim(self, block: bytes) -> None:
        self._for_judging += _EARNED_PER_BLOCK
        self._for_new += _EARNED_PER_BLOCK
        shapes = block.translate(_ENDS_TO_NEWLINES, _NOT_SHAPE).split(b"\n")
        present = set(shapes)
        fresh = present - self._known
        lines = _Lines(block, self.lines)
        new = self._judge(fresh, shapes, lines) if fresh else []
        windows = [(at - _BEFORE_NEW, at + _AFTER_NEW, True) for at in new]
        if not self._notable.isdisjoint(present):
            self.complete &= self._for_repeats > 0
            if self._for_repeats > 0:
                repeats = compress(count(), map(self._notable.__contains__, shapes))
                windows += [(at, at + _AFTER_REPEAT, False) for at in repeats]
        self._read(sorted(windows), lines, len(shapes) - block.endswith((b"\n", b"\r")))
        self.lines += block.count(b"\n")

    def _judge(self, fresh: set[bytes], shapes: list[bytes], lines: "_Lines") -> list[int]:
        """Remember these shapes. Returns the first line of each that is worth reading."""
        joined = b"\n".join(fresh)
        if self._known_bytes > _SHAPE_BYTES_KEPT:
            self._known, self._notable, self._known_bytes = set(), set(), 0
        self._known |= fresh
        self._known_bytes += len(joined) + _PER_LINE * len(fresh)
        free = len(joined) + _PER_LINE * len(fresh) <= self._for_judging
        doubtful = fresh if free else set(_alarming(joined))
        if not doubtful:
            return []
        places = list(compress(count(), map(doubtful.__contains__, shapes)))
        firsts = {shapes[at]: at for at in reversed(places)}
        new = []
        for shape, at in sorted(firsts.items(), key=lambda item: (not _ALARM.search(item[0]), item[1])):
            if self._for_judging <= (0 if not _ALARM.search(shape) else -_FOR_JUDGING):
                break
            text = lines.text(at)
            self._for_judging -= len(text) + _PER_LINE
            if _is_notable(text):
                self._notable.add(shape)
                new.append(at)
        return new

    def _read(self, windows: list[tuple[int, int, bool]], lines: "_Lines", total: int) -> None:
        if self._owed:
            windows.insert(0, (0, self._owed - 1, True))
        done = 0
        if windows and windows[0][0] < 0:
            self._read_unread(-windows[0][0])
        for start, last, is_new in windows:
            if (self._for_new if is_new else self._for_repeats) <= 0 or last < done:
                continue
            if start > done:
                self._pass_over(lines.sample(done, start))
            spent = 0
            for at in range(max(start, done), min(last + 1, total)):
                text = lines.text(at)
                spent += len(text) + _PER_LINE
                if text or not lines.ends_crlf(at):
                    self._assembler.add(lines.number(at), text)
            self._for_new -= spent * is_new
            self._for_repeats -= spent * (not is_new)
            done = last + 1
        self._owed = max(0, done - total)
        self._unread = []
        if done < total:
            self._unread = lines.last(min(total - done, _BEFORE_NEW))
            self._pass_over(lines.sample(done, total - len(self._unread)) if windows else lines.sample_bytes())

    def _read_unread(self, most: int) -> None:
        """Read the last lines of the block before, which a window in this one reaches back to."""
        wanted = self._unread[-most:]
        number = self.lines + 1 - sum(line.endswith(b"\n") for line in wanted)
        for line in wanted:
            self._assembler.add(number, _excerpt(line).rstrip("\r\n"))
            number += line.endswith(b"\n")
        self._unread = []

    def _pass_over(self, samples: Iterator[bytes]) -> None:
        self._assembler.skip(sum(roles.is_progress(sample[:400].decode(errors="replace")) for sample in samples))


class _Lines:
    """A block's lines, found only if they are asked for. A carriage return ends one too, but starts no new number."""

    def __init__(self, block: bytes, before: int) -> None:
        self._block = block
        self._lines: list[bytes] = []
        self._at, self._offset, self._number = 0, 0, before + 1

    def _all(self) -> list[bytes]:
        self._lines = self._lines or self._block.replace(b"\r", b"\n").split(b"\n")
        return self._lines

    def text(self, at: int) -> str:
        return _excerpt(self._all()[at])

    def number(self, at: int) -> int:
        """Lines must be asked for in order."""
        offset = self._offset + sum(map(len, self._all()[self._at : at])) + at - self._at
        self._number += self._block.count(b"\n", self._offset, offset)
        self._at, self._offset = at, offset
        return self._number

    def ends_crlf(self, at: int) -> bool:
        self.number(at)
        return self._block[self._offset - 1 : self._offset + 1] == b"\r\n"

    def sample(self, start: int, stop: int) -> Iterator[bytes]:
        return iter(self._all()[start : stop : max(1, (stop - start) // _PROGRESS_SAMPLES) | 1])

    def sample_bytes(self) -> Iterator[bytes]:
        step = max(1, len(self._block) // _PROGRESS_SAMPLES)
        return (self._block[at : at + 400] for at in range(0, len(self._block) - _TAIL, step))

    def last(self, most: int) -> list[bytes]:
        return self._block[-_TAIL:].splitlines(keepends=True)[len(self._block) > _TAIL :][-most:]


def _alarming(joined: bytes) -> Iterator[bytes]:
    """The shapes with a word that errors use: the fallback for a log whose lines are too varied to judge them all."""
    lowered = joined.lower()
    for word in _ALARMS:
        at = lowered.find(word)
        while at >= 0:
            end = lowered.find(b"\n", at) % (len(lowered) + 1)
            yield joined[lowered.rfind(b"\n", 0, at) + 1 : end]
            at = lowered.find(word, end)


def _excerpt(line: bytes) -> str:
    """A line as text; of one too long to read, the parts around its first and last alarming words."""
    if len(line) > _LONGEST_LINE:
        first = _ALARM.search(line)
        places = {first.start(), max(line.rfind(b"Error"), first.start())} if first else set()
        line = b"\n".join(line[max(0, at - _EXCERPT) : at + _EXCERPT] for at in sorted(places))
    return line.decode(errors="replace")


def _is_notable(raw: str) -> bool:
    if any(platforms_in(raw)) or weights_named(raw):
        return True
    for line in restore(raw):
        text = line.text
        if "Traceback" in text or parse_frame(text) or roles.exception_start(text, after_frames=False) is not None:
            return True
        if shell_report(text) or stated_finding(text) or roles.is_success(text):
            return True
        if judge(Event("", 0, Moment(), text)) or "exitcode" in text:
            return True
    return False
