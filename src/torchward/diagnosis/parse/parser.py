"""Group the lines of a log into events."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from torchward import causes
from torchward.causes import Platform
from torchward.causes.signs import RAISED, WARNED
from torchward.diagnosis.events import FailureEvent, Impact, Log, LogPosition, SignMatch, Timestamp
from torchward.diagnosis.parse import line_kinds
from torchward.diagnosis.parse.codes import signal_in_shell_report
from torchward.diagnosis.parse.context import checkpoint_being_loaded, platforms_in
from torchward.diagnosis.parse.crash_stacks import CrashStackParser
from torchward.diagnosis.parse.frames import parse_frame
from torchward.diagnosis.parse.losses import LossTracker, shows_nan_loss
from torchward.diagnosis.parse.tracebacks import TracebackParser
from torchward.diagnosis.read.lines import LogLine, clean_line, is_warning
from torchward.findings import notes
from torchward.findings.patterns import lazy_compile

_EVENTS_KEPT_AT_EACH_END = 1500
_MOST_PROCESSES = 1024
_LONGEST_MESSAGE = 16_000
_MOST_MESSAGE_LINES = 60
_WRAPPED_LINES = 3
_LONGEST_CHAIN = 16
_MOST_NOTES = 8

_TABLE_RANK = lazy_compile(r"\brank +: (\d{1,6}) ")
_TABLE_ROW = lazy_compile(r"\b(?:exitcode|traceback) +: ")
_PID = lazy_compile(r"\(pid: (\d+)\)")
_RAISE = lazy_compile(r"raise ([\w.]+)\( ?[\"'](.+?)[\"'] ?\)$")
_DIGITS = lazy_compile(r"\d")


@dataclass(eq=False, repr=False)
class _PendingEvent:
    """An event whose text may continue on the next lines. `before` is the line that preceded it."""

    event: FailureEvent
    before: str = ""
    has_time: bool = False
    after_blank: bool = False
    following: list[str] = field(default_factory=list)


@dataclass(eq=False, repr=False)
class _RankState:
    """What one process is in the middle of printing. Ranks interleave their lines, so each has its own state.

    `prefix` is the text that came before its last frame, and is expected before its other lines too. `finding_indent`
    is set while it prints a message from torchward, whose remaining lines are indented further.
    """

    traceback: TracebackParser = field(default_factory=TracebackParser)
    crash_stack: CrashStackParser = field(default_factory=CrashStackParser)
    exception: _PendingEvent | None = None
    messages: deque[_PendingEvent] = field(default_factory=deque)
    last_message: str = ""
    prefix: str = ""
    finding_indent: int | None = None


class LogParser:
    """Takes the lines of a log in order, and keeps the events for which `classify` returns true."""

    def __init__(self, source: str, classify: Callable[[FailureEvent, Sequence[str], str], bool]) -> None:
        self._source = source
        self._classify = classify
        self._processes: dict[str, _RankState] = {}
        self._current: _RankState | None = None
        self._first: list[FailureEvent] = []
        self._last: deque[FailureEvent] = deque(maxlen=_EVENTS_KEPT_AT_EACH_END)
        self._platforms: set[Platform] = set()
        self._number = self._order = self._progress = 0
        self._last_step = self._raw = ""
        self._last_success: LogPosition | None = None
        self._time: Timestamp | None = None
        self._checkpoint: str | None = None
        self._sample: str | None = None
        self._table_rank: int | None = None
        self._in_root_cause = False
        self._losses = LossTracker()

    def add(self, number: int, raw: str) -> None:
        if not raw or raw.isspace():
            if self._current and self._current.exception:
                self._current.exception.after_blank = True
            return
        self._number, self._raw = number, raw
        self.note_platforms(raw)
        for line in clean_line(raw):
            self._time = line.time or self._time
            if line.process not in self._processes:
                if len(self._processes) >= _MOST_PROCESSES:
                    self._close(self._processes.pop(next(iter(self._processes))))
                self._processes[line.process] = _RankState()
            current = self._current
            if line.process or not (current and current.exception and _is_wrapped(line)):
                current = self._current = self._processes[line.process]
            self._read(current, line)

    def note_platforms(self, raw: str) -> None:
        self._platforms.update(platforms_in(raw))

    def skip(self, sample: Iterable[str]) -> None:
        """Note that lines were skipped. `sample` is a few of them, and shows whether training continued."""
        if steps := list(filter(line_kinds.is_progress, sample)):
            self._close_all()
            self._progress += len(steps)
            self._losses.take(steps[-1])
            self._checkpoint = self._sample = None

    def finish(self, lines: int, complete: bool) -> Log:
        self._close_all()
        if diverged := self._losses.event:
            diverged.position = diverged.position._replace(progress=self._progress)  # No later step was a real one.
            self._finish_event(_PendingEvent(diverged))
        events = sorted([*self._first, *self._last], key=lambda event: event.position)
        _number_ranks_globally(events)
        complete = complete and len(self._last) < _EVENTS_KEPT_AT_EACH_END
        return Log(tuple(events), lines, self._progress, self._last_success, frozenset(self._platforms), complete)

    def _read(self, process: _RankState, line: LogLine) -> None:
        if line.leading:
            if line.is_bar and "100%" in line.text:
                self._end_exception(process)
            if line.is_bar or not _has_prefix(line.text, process.prefix):
                self._message(process, line)
            leading = line.text.rstrip()
            # IPython's header starts with the exception's class, which is not a prefix.
            process.prefix = "" if line.is_bar or leading.replace(".", "").strip().isidentifier() else leading
            return
        if _has_prefix(line.text, process.prefix):
            text = line.text[len(process.prefix) :].removeprefix(" ")
            line = line._replace(text=text, warning=line.warning or is_warning(process.prefix))
        if self._is_own_output(process, line) or process.crash_stack.take(line.text):
            return
        traceback = process.traceback
        was_open, text = traceback.is_open, traceback.take(line.text)
        if text != line.text:
            self._end_exception(process)
            if line.warning or (traceback.has_header and not was_open):
                traceback.announced = "minor" if line.warning else line_kinds.announced_impact(process.last_message)
        if not text.strip():
            if process.exception:
                process.exception.after_blank = True
            return
        line = line._replace(text=text)
        start = line_kinds.exception_start(text, traceback.awaits_exception)
        if process.exception and not traceback.frames and _quotes_the_next_line(process.exception):
            start = None
        if start is not None and (traceback.frames or not line_kinds.is_code(text)):
            self._exception(process, line, start)
        elif not self._continues(process, line):
            self._end_exception(process)
            self._message(process, line)

    def _is_own_output(self, process: _RankState, line: LogLine) -> bool:
        """Handle a line that torchward printed. Its findings are trusted, but their details are not evidence."""
        exception = process.exception.event if process.exception else None
        if sample := notes.read_failed_sample(line.text):
            if exception:
                exception.sample = sample
            self._sample = None if exception else sample
        text = line.text.lstrip()
        indent = len(line.text) - len(text)
        if process.finding_indent is not None and (indent > process.finding_indent or not text):
            return True
        is_note = text.startswith(notes.PREFIX) and not notes.is_saved_and_exiting(text)
        if heading := _finding_heading(text):
            self._end_pending(process)
            if heading.severity == "error":
                event = self._event(line, text, exception.impact if exception else "fatal")
                event.match = SignMatch.diagnosed(heading.cause, heading.confidence)
                event.path, event.chain = (exception.path, exception.chain) if exception else (None, [])
                self._keep(event)
        elif is_note and exception and len(exception.notes) < _MOST_NOTES:
            exception.notes += (text[:_LONGEST_MESSAGE],)
        process.finding_indent = indent if heading or is_note else None
        return process.finding_indent is not None

    def _event(self, line: LogLine, text: str, impact: Impact) -> FailureEvent:
        self._order += 1
        position = LogPosition(self._order, self._progress)
        text = text[:_LONGEST_MESSAGE]
        event = FailureEvent(self._source, self._number, position, text, impact, line.rank, self._time)
        event.path, event.sample = self._checkpoint, self._sample
        if impact == "minor" and not line_kinds.is_personal(line.text):
            event.facts = (WARNED,)
        return event

    def _exception(self, process: _RankState, line: LogLine, start: int) -> None:
        self._end_pending(process)
        traceback, leading = process.traceback, line.text[:start].strip()
        if traceback.frames and traceback.announced == "minor" and line_kinds.is_relayed(self._raw):
            traceback.announced = None
        impact = traceback.impact()
        if leading:
            self._message(process, line._replace(text=leading, leading=True))
            process.prefix = leading
        if not traceback.frames:
            if line.warning or line_kinds.is_minor(leading) or line_kinds.says_it_continues(line.text):
                impact = "minor"
            elif leading:
                impact = "caught"
        event = self._event(line, line.text[start:].strip(), impact)
        event.is_exception, event.frames, event.lines = True, tuple(traceback.frames), (event.text,)
        if not traceback.linked:
            traceback.rank = None
        elif traceback.previous and len(traceback.previous.chain) < _LONGEST_CHAIN:
            event.chain = traceback.previous.chain
        event.rank = line.rank if traceback.rank is None else traceback.rank
        event.chain.append(event)
        process.exception, process.last_message = _PendingEvent(event, has_time=bool(line.time)), ""
        traceback.previous = event
        traceback.reset()

    def _continues(self, process: _RankState, line: LogLine) -> bool:
        pending = process.exception
        if pending is None or len(pending.following) >= _MOST_MESSAGE_LINES or _TABLE_ROW.search(line.text):
            return False
        has_own_prefix = line.warning or (line.time and not pending.has_time)
        if has_own_prefix or line_kinds.starts_new_entry(line.text) or signal_in_shell_report(line.text):
            return False
        if not line_kinds.is_code(line.text):
            text = line.text[:_LONGEST_MESSAGE]
            pending.following.append(text.strip())
            pending.event.lines += ("", text) if pending.after_blank else (text,)
            pending.after_blank = False
        return True

    def _message(self, process: _RankState, line: LogLine) -> None:
        text = line.text.strip()[:_LONGEST_MESSAGE]
        before = process.last_message
        if not line.leading:
            process.last_message = text
        self._track_progress(text, line.is_bar)
        self._losses.take(text, lambda: self._event(line, text, "unknown"))
        if line_kinds.is_code(text) or self._is_terminated_by_torchrun(text):
            return
        if line_kinds.is_system_message(text):
            before = ""
        if line_kinds.is_system_message(text) or is_warning(text):
            self._end_messages(process)
        for earlier in process.messages:
            earlier.following.append(text)
        if len(process.messages) >= _WRAPPED_LINES:
            self._finish_event(process.messages.popleft())
        event = self._event(line, text, "minor" if line.warning or line_kinds.is_minor(text) else "unknown")
        if event.impact != "minor" and line_kinds.quotes_an_exception(text, before):
            event.facts = (RAISED,)
        if _TABLE_ROW.search(text):
            event.rank = self._table_rank
        process.crash_stack.note(event)
        process.messages.append(_PendingEvent(event, before))

    def _track_progress(self, text: str, is_bar: bool) -> None:
        if line_kinds.is_success(text):
            self._last_success = LogPosition(self._order, self._progress)
        elif checkpoint := checkpoint_being_loaded(text):
            self._checkpoint = checkpoint
        elif is_bar or line_kinds.is_progress(text):
            # A bar that is only redrawn, as when an exception closes it, or that is still at 0, is not progress.
            step = text.partition("[")[0] if is_bar else text
            self._progress += step != self._last_step and not line_kinds.is_unstarted_bar(text)
            self._last_step, self._checkpoint = step, None

    def _is_terminated_by_torchrun(self, text: str) -> bool:
        """Return whether this row of torchrun's failure table is for a rank that torchrun itself terminated."""
        if found := _TABLE_RANK.search(text):
            self._table_rank = int(found[1])
        elif "Root Cause" in text or text.endswith("Failures:"):
            self._in_root_cause = "Root Cause" in text
        return not self._in_root_cause and bool(_TABLE_ROW.search(text)) and ("-15" in text or "SIGTERM" in text)

    def _end_exception(self, process: _RankState) -> None:
        if process.exception:
            self._finish_event(process.exception)
            process.exception = None

    def _end_pending(self, process: _RankState) -> None:
        self._end_exception(process)
        self._end_messages(process)

    def _end_messages(self, process: _RankState) -> None:
        while process.messages:
            self._finish_event(process.messages.popleft())

    def _close(self, process: _RankState) -> None:
        """Finish a process's events. A traceback that lacks its exception can still show the cause by its frames."""
        self._end_pending(process)
        traceback, previous = process.traceback, process.traceback.previous
        if traceback.frames and not traceback.has_header and previous and not previous.frames and not previous.cause:
            previous.frames = tuple(traceback.frames)  # Debuggers print the frames after the message.
            self._classify(previous, (), "")
        elif traceback.frames:
            event = self._event(LogLine(""), "", traceback.impact())
            event.frames = tuple(traceback.frames)
            if traceback.linked and previous:
                previous.chain.append(event)
            if (raised := _RAISE.match(event.frames[-1].source)) and (named := self._named_cause(event, raised)):
                self._keep(named)
            elif self._classify(event, (), ""):
                event.text = f"in {event.frames[-1]}"
                self._keep(event)

    def _named_cause(self, event: FailureEvent, raised: re.Match[str]) -> FailureEvent | None:
        """A paste may stop one line short of the exception, at the `raise` that spells it out."""
        named = replace(event, text=f"{raised[1]}: {raised[2]}", is_exception=True)
        return named if self._classify(named, (), "") and named.cause else None

    def _close_all(self) -> None:
        while self._processes:
            self._close(self._processes.popitem()[1])

    def _finish_event(self, pending: _PendingEvent) -> None:
        if self._classify(pending.event, pending.following, pending.before):
            self._keep(pending.event)

    def _keep(self, event: FailureEvent) -> None:
        (self._first if len(self._first) < _EVENTS_KEPT_AT_EACH_END else self._last).append(event)


def is_structural(line: LogLine) -> bool:
    """Return whether the parser needs this line even if it matches no cause."""
    text = line.text
    is_exception = line_kinds.exception_start(text, after_frames=False) is not None
    is_outcome = line_kinds.is_success(text) or shows_nan_loss(text)
    return bool(is_exception or is_outcome or parse_frame(text) or _finding_heading(text))


def _finding_heading(text: str) -> notes.Heading | None:
    heading = notes.read_heading(text)
    return heading if heading and heading.cause in causes.catalogue() else None


def _number_ranks_globally(events: list[FailureEvent]) -> None:
    """Replace the local ranks in torchrun's messages with the global ranks from its failure table."""
    reports = [(found[1], event) for event in events if (found := _PID.search(event.text, 0, 400))]
    ranks = {pid: event.rank for pid, event in reports if _TABLE_ROW.search(event.text) and event.rank is not None}
    for pid, event in reports:
        if "local_rank" in event.text:
            event.rank = ranks.get(pid, event.rank)


def _quotes_the_next_line(pending: _PendingEvent) -> bool:
    """torch.compile wraps an error as `backend='inductor' raised:`, and prints that error on the next line."""
    return not pending.following and pending.event.text.endswith("raised:")


def _is_wrapped(line: LogLine) -> bool:
    """Return whether a line without a rank prefix may be the wrapped end of the previous line."""
    text = line.text
    if line.leading or line.time or "Traceback" in text or parse_frame(text) or line_kinds.starts_new_entry(text):
        return False
    return line_kinds.exception_start(text, after_frames=False) is None


def _has_prefix(text: str, prefix: str) -> bool:
    return bool(prefix) and _DIGITS.sub("0", text[: len(prefix)]) == _DIGITS.sub("0", prefix)
