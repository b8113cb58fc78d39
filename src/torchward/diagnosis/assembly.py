"""Join a log's lines into events."""

import re
from collections import deque
from dataclasses import dataclass, field

from torchward.causes import Platform
from torchward.diagnosis import roles
from torchward.diagnosis.events import Event, Fate, Log, Moment, Verdict
from torchward.diagnosis.facts import shell_report
from torchward.diagnosis.frames import parse_frame
from torchward.diagnosis.judging import judge
from torchward.diagnosis.lines import Line, restore
from torchward.diagnosis.matching import stated_finding
from torchward.diagnosis.surroundings import platforms_in, weights_named
from torchward.diagnosis.tracebacks import Traceback

_EVENTS_KEPT_AT_EACH_END = 1500
_MOST_PROCESSES = 1024
_LONGEST_MESSAGE = 16_000
_MOST_MESSAGE_LINES = 60
_WRAPPED_LINES = 3
_LONGEST_CHAIN = 16

_OWN = "torchward: "
_TABLE_RANK = re.compile(r"\brank +: (\d{1,6}) ")
_TABLE_ROW = re.compile(r"\b(?:exitcode|traceback) +: ")
_PID = re.compile(r"\(pid: (\d+)\)")
_SAMPLE = re.compile(r"torchward: (the (?:sample|batch) that failed .{1,300})|in <loading (samples? [^>]{1,300})>")
_DIGITS = re.compile(r"\d")


@dataclass
class _Draft:
    """An event whose text may go on in the next lines. `before` is the line before it."""

    event: Event
    before: str = ""
    has_time: bool = False
    following: list[str] = field(default_factory=list)


@dataclass
class _Process:
    """What one rank is in the middle of printing. Ranks interleave, so each has its own.

    `prefix` is whatever stood before its last frame, and so stands before its other lines too. `finding_indent` is set
    while it prints a message of torchward's own, whose further lines are indented deeper.
    """

    traceback: Traceback = field(default_factory=Traceback)
    exception: _Draft | None = None
    messages: deque[_Draft] = field(default_factory=deque)
    last_message: str = ""
    prefix: str = ""
    finding_indent: int | None = None


class Assembler:
    """Takes a log's lines in order, and keeps the events among them."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._processes: dict[str, _Process] = {}
        self._speaker: _Process | None = None
        self._first: list[Event] = []
        self._last: deque[Event] = deque(maxlen=_EVENTS_KEPT_AT_EACH_END)
        self._platforms: set[Platform] = set()
        self._number = self._order = self._progress = 0
        self._last_step = ""
        self._last_success: Moment | None = None
        self._time: str | None = None
        self._weights: str | None = None
        self._sample: str | None = None
        self._table_rank: int | None = None
        self._in_root_cause = False

    def add(self, number: int, raw: str) -> None:
        if not raw or raw.isspace():
            return
        self._number = number
        self._platforms.update(platforms_in(raw))
        for line in restore(raw):
            self._time = line.time or self._time
            if line.process not in self._processes:
                if len(self._processes) >= _MOST_PROCESSES:
                    self._close(self._processes.pop(next(iter(self._processes))))
                self._processes[line.process] = _Process()
            speaker = self._speaker
            if line.process or not (speaker and speaker.exception and _is_wrapped(line)):
                speaker = self._speaker = self._processes[line.process]
            self._read(speaker, line)

    def skip(self, progress: int) -> None:
        """Lines were passed over, and at least this many of them showed training going on."""
        if progress:
            self._close_all()
            self._progress += progress
            self._weights = self._sample = None

    def finish(self, lines: int, complete: bool) -> Log:
        self._close_all()
        events = sorted([*self._first, *self._last], key=lambda event: event.moment)
        _number_ranks_globally(events)
        complete = complete and len(self._last) < _EVENTS_KEPT_AT_EACH_END
        return Log(tuple(events), lines, self._progress, self._last_success, frozenset(self._platforms), complete)

    def _read(self, process: _Process, line: Line) -> None:
        if line.lead:
            if line.bar or not _starts_alike(line.text, process.prefix):
                self._message(process, line)
            lead = line.text.rstrip()
            # IPython's header starts with the exception's class, which is no prefix.
            process.prefix = "" if line.bar or lead.replace(".", "").strip().isidentifier() else lead
            return
        if _starts_alike(line.text, process.prefix):
            text = line.text[len(process.prefix) :].removeprefix(" ")
            line = line._replace(text=text, warning=line.warning or roles.is_warning(process.prefix))
        if self._is_own_output(process, line):
            return
        traceback = process.traceback
        was_open, text = traceback.is_open, traceback.take(line.text)
        if text != line.text:
            self._end_exception(process)
            if line.warning or not was_open:
                traceback.announced = "mild" if line.warning else roles.announced_fate(process.last_message)
        if not text.strip():
            return
        line = line._replace(text=text)
        start = roles.exception_start(text, traceback.awaits_exception)
        if start is not None and (traceback.frames or not roles.is_code(text)):
            self._exception(process, line, start)
        elif not self._continues(process, line):
            self._end_exception(process)
            self._message(process, line)

    def _is_own_output(self, process: _Process, line: Line) -> bool:
        """A finding that torchward printed states its cause. The words of its details and fixes are no evidence."""
        if sample := _SAMPLE.search(line.text):
            sentence = f"{sample[1][0].upper()}{sample[1][1:]}." if sample[1] else f"It was loading {sample[2]}."
            if process.exception:
                process.exception.event.sample = sentence
            self._sample = None if process.exception else sentence
        text = line.text.lstrip()
        indent = len(line.text) - len(text)
        if process.finding_indent is not None and (indent > process.finding_indent or not text):
            return True
        if stated := stated_finding(text):
            self._stated(process, line, *stated)
        is_own = bool(stated) or (text.startswith(_OWN) and "exiting on SIG" not in text)
        process.finding_indent = indent if is_own else None
        return is_own

    def _stated(self, process: _Process, line: Line, verdict: Verdict, is_error: bool) -> None:
        raised_with = process.exception.event if process.exception else None
        self._end_drafts(process)
        if is_error:
            event = self._event(line, line.text.strip(), raised_with.fate if raised_with else "fatal")
            event.verdict, event.path = verdict, raised_with.path if raised_with else None
            self._keep(event)

    def _event(self, line: Line, text: str, fate: Fate) -> Event:
        self._order += 1
        moment = Moment(self._order, self._progress)
        event = Event(self._source, self._number, moment, text[:_LONGEST_MESSAGE], fate, line.rank, self._time)
        event.path, event.sample = self._weights, self._sample
        return event

    def _exception(self, process: _Process, line: Line, start: int) -> None:
        self._end_drafts(process)
        traceback, lead = process.traceback, line.text[:start].strip()
        fate = traceback.fate()
        if lead:
            self._message(process, line._replace(text=lead, lead=True))
            process.prefix = lead
        if not traceback.frames and (line.warning or roles.is_mild(lead) or roles.says_it_goes_on(line.text)):
            fate = "mild"
        elif not traceback.frames and lead:
            fate = "caught"
        event = self._event(line, line.text[start:].strip(), fate)
        event.is_exception, event.frames = True, tuple(traceback.frames)
        if not traceback.linked:
            traceback.rank = None
        elif traceback.previous and len(traceback.previous.chain) < _LONGEST_CHAIN:
            event.chain = traceback.previous.chain
        event.rank = line.rank if traceback.rank is None else traceback.rank
        event.chain.append(event)
        process.exception, process.last_message, traceback.previous = _Draft(event, has_time=bool(line.time)), "", event
        traceback.reset()

    def _continues(self, process: _Process, line: Line) -> bool:
        draft = process.exception
        if draft is None or len(draft.following) >= _MOST_MESSAGE_LINES or _TABLE_ROW.search(line.text):
            return False
        if (
            line.warning
            or (line.time and not draft.has_time)
            or roles.starts_a_record(line.text)
            or shell_report(line.text)
        ):
            return False
        if not roles.is_code(line.text):
            draft.following.append(line.text.strip()[:_LONGEST_MESSAGE])
        return True

    def _message(self, process: _Process, line: Line) -> None:
        text = line.text.strip()[:_LONGEST_MESSAGE]
        before = process.last_message
        if not line.lead:
            process.last_message = text
        self._follow_the_job(text, line.bar)
        if roles.is_code(text) or self._is_bystander(text):
            return
        if roles.is_entry(text):
            before = ""
        if roles.is_entry(text) or roles.is_warning(text):
            self._end_messages(process)
        for earlier in process.messages:
            earlier.following.append(text)
        if len(process.messages) >= _WRAPPED_LINES:
            self._judge(process.messages.popleft())
        event = self._event(line, text, "mild" if line.warning or roles.is_mild(text) else "unknown")
        if _TABLE_ROW.search(text):
            event.rank = self._table_rank
        process.messages.append(_Draft(event, before))

    def _follow_the_job(self, text: str, is_bar: bool) -> None:
        if roles.is_success(text):
            self._last_success = Moment(self._order, self._progress)
        elif weights := weights_named(text):
            self._weights = weights
        elif is_bar or roles.is_progress(text):
            # A bar that is only drawn again, as it is when an exception closes it, is no progress.
            step = text.partition("[")[0] if is_bar else text
            self._progress += step != self._last_step
            self._last_step, self._weights = step, None

    def _is_bystander(self, text: str) -> bool:
        """Whether this row of torchrun's table is of a rank that torchrun itself ended."""
        if found := _TABLE_RANK.search(text):
            self._table_rank = int(found[1])
        elif "Root Cause" in text or text.endswith("Failures:"):
            self._in_root_cause = "Root Cause" in text
        return not self._in_root_cause and bool(_TABLE_ROW.search(text)) and ("-15" in text or "SIGTERM" in text)

    def _end_exception(self, process: _Process) -> None:
        if process.exception:
            self._judge(process.exception)
            process.exception = None

    def _end_drafts(self, process: _Process) -> None:
        self._end_exception(process)
        self._end_messages(process)

    def _end_messages(self, process: _Process) -> None:
        while process.messages:
            self._judge(process.messages.popleft())

    def _close(self, process: _Process) -> None:
        """The frames of a traceback that was cut off before its exception may still tell what happened."""
        self._end_drafts(process)
        traceback, previous = process.traceback, process.traceback.previous
        if traceback.frames and not traceback.has_header and previous and not previous.frames and not previous.cause:
            previous.frames = tuple(traceback.frames)  # Debuggers print the frames after the message.
            judge(previous)
        elif traceback.frames:
            event = self._event(Line(""), "", traceback.fate())
            event.frames = tuple(traceback.frames)
            if traceback.linked and previous:
                previous.chain.append(event)
            if judge(event):
                event.text = f"in {event.frames[-1]}"
                self._keep(event)

    def _close_all(self) -> None:
        while self._processes:
            self._close(self._processes.popitem()[1])

    def _judge(self, draft: _Draft) -> None:
        if judge(draft.event, draft.following, draft.before):
            self._keep(draft.event)

    def _keep(self, event: Event) -> None:
        (self._first if len(self._first) < _EVENTS_KEPT_AT_EACH_END else self._last).append(event)


def _number_ranks_globally(events: list[Event]) -> None:
    """torchrun reports a failed process by its rank on the node. Only its table gives the rank in the job."""
    reports = [(found[1], event) for event in events if (found := _PID.search(event.text, 0, 400))]
    ranks = {pid: event.rank for pid, event in reports if _TABLE_ROW.search(event.text) and event.rank is not None}
    for pid, event in reports:
        if "local_rank" in event.text:
            event.rank = ranks.get(pid, event.rank)


def _is_wrapped(line: Line) -> bool:
    """Whether a line without a rank's prefix may be the rest of the one before it, which had one."""
    if line.lead or line.time or "Traceback" in line.text or parse_frame(line.text):
        return False
    return not roles.starts_a_record(line.text) and roles.exception_start(line.text, after_frames=False) is None


def _starts_alike(text: str, prefix: str) -> bool:
    return bool(prefix) and _DIGITS.sub("0", text[: len(prefix)]) == _DIGITS.sub("0", prefix)
