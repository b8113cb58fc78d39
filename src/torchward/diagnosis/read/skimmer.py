"""Select the few lines of a long log that are worth parsing, without running Python code for each line.

A training log has millions of lines but few templates (see `LogBlock`). Each template is tested once, and the lines are
then filtered in bulk.
"""

from collections.abc import Callable, Iterable, Iterator, Set
from itertools import compress, count
from typing import NamedTuple, Protocol

from torchward.diagnosis.read.blocks import ERROR_WORD, LogBlock
from torchward.diagnosis.read.wrapping import unwrap

_BLOCK = 1 << 18
_TAIL = 1 << 13
_READ_WHOLE = 1 << 15
_BEFORE_NEW, _AFTER_NEW, _AFTER_REPEAT = 100, 12, 2

# These budgets bound the time and memory that any log can take. A line costs its length in bytes plus `_PER_LINE`.
_PER_LINE = 100
_TEST_BUDGET, _EXTRA_FOR_ERRORS = 60_000, 600_000
_NEW_LINE_BUDGET, _REPEAT_BUDGET, _TEMPLATE_BUDGET = 1_000_000, 1_000_000, 8_000_000
_REFILL_PER_BLOCK = 600

_ERROR_WORD_ENDINGS = (b"rror", b"xception", b"Killed", b"ignal", b"ailed", b"WARN")


class LineSink(Protocol):
    """Receives the lines that the skimmer selects, and a sample of each run of lines that it skips."""

    def add(self, number: int, raw: str) -> None: ...

    def skip(self, sample: Iterable[str]) -> None: ...


class _LineWindow(NamedTuple):
    start: int
    stop: int
    is_new: bool


class Skimmer:
    """Takes a log as UTF-8, and passes the notable lines and the lines around them to `sink`."""

    def __init__(self, sink: LineSink, is_notable: Callable[[str], bool]) -> None:
        self._sink = sink
        self._is_notable = is_notable
        self._pending = b""
        self._chunks: list[bytes] = []
        self._chunk_bytes = 0
        self._known: set[bytes] = set()
        self._notable: set[bytes] = set()
        self._unread: tuple[LogBlock, int] | None = None
        self._window_overhang = 0
        self._test_budget, self._template_budget = _TEST_BUDGET, _TEMPLATE_BUDGET
        self._new_line_budget, self._repeat_budget = _NEW_LINE_BUDGET, _REPEAT_BUDGET
        self.lines = 0
        self.complete = True

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), _BLOCK):
            self._chunks.append(data[start : start + _BLOCK])
            self._chunk_bytes += len(self._chunks[-1])
            if self._chunk_bytes >= _BLOCK:
                self._skim_all_but_the_tail()

    def finish(self) -> None:
        """Pass on every line of the log's end, because that is where a job says why it died."""
        if len(self._pending) + self._chunk_bytes > _READ_WHOLE:
            self._skim_all_but_the_tail()
        tail = b"".join([self._pending, *self._chunks])
        lines = tail.decode(errors="replace").replace("\r\n", "\n").split("\n")
        self._read_unread(_BEFORE_NEW if ERROR_WORD.search(tail, 0, _TAIL // 2) else 0)
        for at, line in unwrap(lines):
            for part in line.split("\r"):
                self._sink.add(self.lines + at + 1, part)
        self.lines += len(lines) - 1

    def _skim_all_but_the_tail(self) -> None:
        data = b"".join([self._pending, *self._chunks])
        most = len(data) - _TAIL
        end = max(data.rfind(b"\n", 0, most), data.rfind(b"\r", 0, most)) + 1
        if len(data) - end > _BLOCK:
            end = most
        self._pending, self._chunks, self._chunk_bytes = data[end:], [], 0
        if end:
            self._skim(LogBlock(data[:end], self.lines + 1))

    def _skim(self, block: LogBlock) -> None:
        self._test_budget += _REFILL_PER_BLOCK
        self._new_line_budget += _REFILL_PER_BLOCK
        present = set(block.templates)
        windows = [_LineWindow(at - _BEFORE_NEW, at + _AFTER_NEW, True) for at in self._new_lines(present, block)]
        if not self._notable.isdisjoint(present):
            repeats = _indexes_of(self._notable, block) if self._repeat_budget > 0 else ()
            windows += [_LineWindow(at, at + 1 + _AFTER_REPEAT, False) for at in repeats]
        if self._window_overhang:
            windows.append(_LineWindow(0, self._window_overhang, True))
        self._read(sorted(windows), block)
        self.complete = self.complete and self._repeat_budget > 0 and self._new_line_budget > 0
        self.lines = block.next_number - 1

    def _new_lines(self, present: Set[bytes], block: LogBlock) -> Iterator[int]:
        """Test the templates that are new in this block, and yield the first line of each notable one."""
        if self._template_budget < 0:
            self._known, self._notable, self._template_budget = set(), set(), _TEMPLATE_BUDGET
        fresh = present - self._known
        joined = b"\n".join(fresh)
        if len(joined) + _PER_LINE * len(fresh) > self._test_budget:
            fresh = set(_with_error_words(joined))
        firsts = {block.templates[at]: at for at in reversed(_indexes_of(fresh, block))} if fresh else {}
        for template in sorted(firsts, key=lambda template: (not ERROR_WORD.search(template), firsts[template])):
            if self._test_budget < (-_EXTRA_FOR_ERRORS if ERROR_WORD.search(template) else 0):
                break
            text = block.text(firsts[template])
            self._test_budget -= len(text) + _PER_LINE
            self._template_budget -= len(template) + _PER_LINE
            self._known.add(template)
            if self._is_notable(text):
                self._notable.add(template)
                yield firsts[template]

    def _read(self, windows: list[_LineWindow], block: LogBlock) -> None:
        self._read_unread(-windows[0].start if windows and self._new_line_budget > 0 else 0)
        done = 0
        for start, stop, is_new in windows:
            if stop <= done or (self._new_line_budget if is_new else self._repeat_budget) <= 0:
                continue
            self._skip(block, done, start)
            spent = self._add(block, max(start, done), stop)
            self._new_line_budget -= spent * is_new
            self._repeat_budget -= spent * (not is_new)
            done = stop
        self._window_overhang, self._unread = max(0, done - block.size), (block, done)

    def _read_unread(self, most: int) -> None:
        """Finish the previous block. The next window may reach back into its last `most` lines."""
        if self._unread:
            block, done = self._unread
            start = max(done, block.size - max(most, 0))
            self._skip(block, done, start)
            self._new_line_budget -= self._add(block, start, block.size)
        self._unread = None

    def _add(self, block: LogBlock, start: int, stop: int) -> int:
        """Pass these lines to the sink, and return their cost."""
        spent = 0
        for at in range(start, min(stop, block.size)):
            text = block.text(at)
            self._sink.add(block.number(at), text)
            spent += len(text) + _PER_LINE
        return spent

    def _skip(self, block: LogBlock, start: int, stop: int) -> None:
        if start < stop:
            self._sink.skip(block.sample(start, stop))


def _indexes_of(templates: Set[bytes], block: LogBlock) -> list[int]:
    return list(compress(count(), map(templates.__contains__, block.templates)))


def _with_error_words(joined: bytes) -> Iterator[bytes]:
    """Yield the templates that contain a word such as `error`. When there are too many, only these are tested."""
    for word in _ERROR_WORD_ENDINGS:
        at = joined.find(word, joined.find(word[0]))  # Finding one letter is ten times faster than a word.
        while at >= 0:
            end = joined.find(b"\n", at) % (len(joined) + 1)
            yield joined[joined.rfind(b"\n", 0, at) + 1 : end]
            at = joined.find(word, end)
