"""Pick the few lines of a long log that are worth reading, without running Python code for each line.

A training log has millions of lines and few shapes, so each shape is judged once and lines are sorted in bulk.
"""

from collections.abc import Iterator, Set
from itertools import compress, count
from typing import NamedTuple

from torchward.diagnosis import roles
from torchward.diagnosis.assembly import Assembler
from torchward.diagnosis.blocks import ALARM, Block
from torchward.diagnosis.events import Event, Moment
from torchward.diagnosis.frames import parse_frame
from torchward.diagnosis.judging import judge
from torchward.diagnosis.lines import restore
from torchward.diagnosis.matching import stated_finding
from torchward.diagnosis.surroundings import platforms_in, weights_named
from torchward.diagnosis.wrapping import unwrap

_BLOCK = 1 << 18
_TAIL = 1 << 13
_READ_WHOLE = 1 << 15
_BEFORE_NEW, _AFTER_NEW, _AFTER_REPEAT = 100, 12, 2

# Allowances, in bytes of log with a surcharge for each line. They bound the time and memory that any log can take.
_PER_LINE = 100
_FOR_JUDGING, _OVERDRAFT_FOR_ALARMS = 60_000, 600_000
_FOR_NEW, _FOR_REPEATS, _FOR_SHAPES = 1_000_000, 1_000_000, 8_000_000
_EARNED_PER_BLOCK = 600

_ALARMING_WORDS = (b"rror", b"xception", b"Killed", b"ignal", b"ailed", b"WARN")


class _Window(NamedTuple):
    start: int
    stop: int
    is_new: bool


class Skimmer:
    """Takes a log's bytes, as UTF-8, and passes to the assembler what is worth reading and the lines around it."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler = assembler
        self._pending = b""
        self._chunks: list[bytes] = []
        self._chunk_bytes = 0
        self._known: set[bytes] = set()
        self._notable: set[bytes] = set()
        self._unread: tuple[Block, int] | None = None
        self._owed = 0
        self._for_judging, self._for_shapes = _FOR_JUDGING, _FOR_SHAPES
        self._for_new, self._for_repeats = _FOR_NEW, _FOR_REPEATS
        self.lines = 0
        self.complete = True

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _BLOCK):
            self._chunks.append(data[start : start + _BLOCK])
            self._chunk_bytes += len(self._chunks[-1])
            if self._chunk_bytes >= _BLOCK:
                self._skim_all_but_the_tail()

    def finish(self) -> None:
        """The end of a log is where a job says why it died, so every line of it is read."""
        if len(self._pending) + self._chunk_bytes > _READ_WHOLE:
            self._skim_all_but_the_tail()
        tail = b"".join([self._pending, *self._chunks])
        lines = tail.decode(errors="replace").replace("\r\n", "\n").split("\n")
        self._read_unread(_BEFORE_NEW if ALARM.search(tail, 0, _TAIL // 2) else 0)
        for at, line in unwrap(lines):
            for part in line.split("\r"):
                self._assembler.add(self.lines + at + 1, part)
        self.lines += len(lines) - 1

    def _skim_all_but_the_tail(self) -> None:
        data = b"".join([self._pending, *self._chunks])
        most = len(data) - _TAIL
        end = max(data.rfind(b"\n", 0, most), data.rfind(b"\r", 0, most)) + 1
        if len(data) - end > _BLOCK:
            end = most
        self._pending, self._chunks, self._chunk_bytes = data[end:], [], 0
        if end:
            self._skim(Block(data[:end], self.lines + 1))

    def _skim(self, block: Block) -> None:
        self._for_judging += _EARNED_PER_BLOCK
        self._for_new += _EARNED_PER_BLOCK
        present = set(block.shapes)
        windows = [_Window(at - _BEFORE_NEW, at + _AFTER_NEW, True) for at in self._new_lines(present, block)]
        if not self._notable.isdisjoint(present):
            repeats = _places(self._notable, block) if self._for_repeats > 0 else ()
            windows += [_Window(at, at + 1 + _AFTER_REPEAT, False) for at in repeats]
        if self._owed:
            windows.append(_Window(0, self._owed, True))
        self._read(sorted(windows), block)
        self.complete = self.complete and self._for_repeats > 0 and self._for_new > 0
        self.lines = block.next_number - 1

    def _new_lines(self, present: Set[bytes], block: Block) -> Iterator[int]:
        """Judge the shapes not seen before, and yield the first line of each that is worth reading."""
        if self._for_shapes < 0:
            self._known, self._notable, self._for_shapes = set(), set(), _FOR_SHAPES
        fresh = present - self._known
        joined = b"\n".join(fresh)
        if len(joined) + _PER_LINE * len(fresh) > self._for_judging:
            fresh = set(_alarming(joined))
        firsts = {block.shapes[at]: at for at in reversed(_places(fresh, block))} if fresh else {}
        for shape in sorted(firsts, key=lambda shape: (not ALARM.search(shape), firsts[shape])):
            if self._for_judging < (-_OVERDRAFT_FOR_ALARMS if ALARM.search(shape) else 0):
                break
            text = block.text(firsts[shape])
            self._for_judging -= len(text) + _PER_LINE
            self._for_shapes -= len(shape) + _PER_LINE
            self._known.add(shape)
            if _is_notable(text):
                self._notable.add(shape)
                yield firsts[shape]

    def _read(self, windows: list[_Window], block: Block) -> None:
        self._read_unread(-windows[0].start if windows and self._for_new > 0 else 0)
        done = 0
        for start, stop, is_new in windows:
            if stop <= done or (self._for_new if is_new else self._for_repeats) <= 0:
                continue
            self._pass_over(block, done, start)
            spent = self._add(block, max(start, done), stop)
            self._for_new -= spent * is_new
            self._for_repeats -= spent * (not is_new)
            done = stop
        self._owed, self._unread = max(0, done - block.size), (block, done)

    def _read_unread(self, most: int) -> None:
        """Finish the block before: the next window may reach back into it, for this many lines."""
        if self._unread:
            block, done = self._unread
            start = max(done, block.size - max(most, 0))
            self._pass_over(block, done, start)
            self._for_new -= self._add(block, start, block.size)
        self._unread = None

    def _add(self, block: Block, start: int, stop: int) -> int:
        """Read these lines, and return what they cost."""
        spent = 0
        for at in range(start, min(stop, block.size)):
            text = block.text(at)
            self._assembler.add(block.number(at), text)
            spent += len(text) + _PER_LINE
        return spent

    def _pass_over(self, block: Block, start: int, stop: int) -> None:
        if start < stop:
            self._assembler.skip(sum(map(roles.is_progress, block.sample(start, stop))))


def _places(shapes: Set[bytes], block: Block) -> list[int]:
    return list(compress(count(), map(shapes.__contains__, block.shapes)))


def _alarming(joined: bytes) -> Iterator[bytes]:
    """The shapes with a word that errors use: all that is judged where lines are too varied to judge them all."""
    for word in _ALARMING_WORDS:
        at = joined.find(word, joined.find(word[0]))  # One letter is found ten times as fast as a word.
        while at >= 0:
            end = joined.find(b"\n", at) % (len(joined) + 1)
            yield joined[joined.rfind(b"\n", 0, at) + 1 : end]
            at = joined.find(word, end)


def _is_notable(raw: str) -> bool:
    if any(platforms_in(raw)) or weights_named(raw) or "exitcode" in raw or "Traceback" in raw:
        return True
    return any(
        parse_frame(line.text)
        or roles.exception_start(line.text, after_frames=False) is not None
        or stated_finding(line.text)
        or roles.is_success(line.text)
        or judge(Event("", 0, Moment(), line.text))
        for line in restore(raw)
    )
