"""Join a log's lines into events."""

import re
from collections import deque
from dataclasses import dataclass, field

from torchward.causes import Platform
from torchward.causes.signs import NO_FRAMES, Fact, signal
from torchward.diagnosis import roles
from torchward.diagnosis.events import Event, Fate, Log
from torchward.diagnosis.facts import facts_in, shell_report
from torchward.diagnosis.frames import activities
from torchward.diagnosis.lines import Line, restore
from torchward.diagnosis.matching import CRASHES, anchors_in, is_echo, judge, stated_finding
from torchward.diagnosis.surroundings import file_being_loaded, platforms_in
from torchward.diagnosis.tracebacks import Traceback
from torchward.diagnosis.wordings import squeeze

_EVENTS_KEPT_AT_EACH_END = 2000
_MOST_PROCESSES = 4096
_LONGEST_MESSAGE = 16_000
_MOST_MESSAGE_LINES = 60
_WRAPPED_LINES = 3
_LONGEST_CHAIN = 16

_NEW_RECORD = re.compile(
    r"\s*(?:\[[IWEF]\d{0,4} |\[?(?:INFO|DEBUG|WARNING|ERROR)\b|slurmstepd|srun:|wandb:|frame #|={5}|-{5}|terminate called"
    r"|Exception (?:in|ignored)|Process \S+:$|FAILED |\S+ (?:\[\d+\] )?.{0,40}NCCL (?:WARN|INFO)|\S+:\d+: \w*Warning|```)"
)
_RANK = re.compile(r"\[Rank (\d{1,6})\]|local_rank: (\d{1,6}) \(pid|process (\d{1,6}) terminated")
_TABLE_RANK = re.compile(r"\s*rank +: (\d{1,6}) ")
_TABLE_ROW = re.compile(r"\s*(?:exitcode|traceback) *: ")
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---")
_INTERRUPTS = ("keyboardinterrupt", "term_owner")


@dataclass
class _Draft:
    """An event whose message may go on in the next lines."""

    event: Event
    lead: str = ""
    more: list[str] = field(default_factory=list)
    facts: set[Fact] = field(default_factory=set)


@dataclass
class _Process:
    """What one rank is in the middle of printing. Ranks interleave, so each has its own."""

    traceback: Traceback = field(default_factory=Traceback)
    exception: _Draft | None = None
    messages: deque[_Draft] = field(default_factory=deque)
    last_line: str = ""
    in_finding: bool = False


class Assembler:
    """Takes a log's lines in order, and keeps the events among them."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._processes: dict[str, _Process] = {}
        self._first: list[Event] = []
        self._last: deque[Event] = deque(maxlen=_EVENTS_KEPT_AT_EACH_END)
        self._platforms: set[Platform] = set()
        self._number = self._order = self._progress = self._successes = 0
        self._last_progress = ""
        self._time: str | None = None
        self._loaded: str | None = None
        self._table_rank: int | None = None
        self._in_root_cause = False

    def add(self, number: int, raw: str) -> None:
        self._number = number
        self._platforms.update(platforms_in(raw))
        for line in restore(raw):
            self._time = line.time or self._time
            if line.process not in self._processes and len(self._processes) >= _MOST_PROCESSES:
                self._close(self._processes.pop(next(iter(self._processes))))
            process = self._processes.get(line.process) or self._processes.setdefault(line.process, _Process())
            self._read(process, line)

    def skip(self, progress: int) -> None:
        """Lines were passed over, and this many of them showed training going on."""
        if progress:
            self._progress += progress
            self._loaded = None
            self._close_all()

    def finish(self, lines: int, complete: bool) -> Log:
        self._close_all()
        events = sorted([*self._first, *self._last], key=lambda event: event.order)
        complete = complete and len(self._last) < _EVENTS_KEPT_AT_EACH_END
        return Log(tuple(events), lines, self._progress, self._successes, frozenset(self._platforms), complete)

    def _read(self, process: _Process, line: Line) -> None:
        if self._is_own_output(process, line):
            return
        if line.lead:
            process.traceback.mild |= not line.bar and roles.is_warning(line.text)
            self._message(process, line)
            return
        traceback = process.traceback
        was_idle = not (traceback.has_header or traceback.frames or traceback.linked)
        text = traceback.take(line.text)
        if text != line.text:
            self._end_exception(process)
            if was_idle and (line.warning or _announces_a_handled_error(process.last_line)):
                traceback.mild = True
        if not text or not text.strip():
            return
        line = line._replace(text=text)
        start = roles.exception_start(text, after_frames=bool(traceback.frames))
        if start is not None and (traceback.frames or not roles.is_code(text)):
            self._exception(process, line, start)
        elif not self._continues(process, line):
            self._end_exception(process)
            self._message(process, line)

    def _is_own_output(self, process: _Process, line: Line) -> bool:
        """A finding that torchward printed states its cause. The words of its details and fixes are no evidence."""
        if stated := stated_finding(line.text):
            verdict, is_error = stated
            self._close(process)
            event = self._event(line, line.text.strip(), "fatal" if is_error else "mild")
            previous = process.traceback.previous
            if is_error and previous and previous.order == event.order - 1 and previous.fate != "mild":
                event.fate, event.chain = previous.fate, previous.chain
            elif is_error and previous and previous.order == event.order - 1:
                event.fate = "mild"
            event.verdict = verdict
            if is_error:
                self._keep(event)
            process.in_finding = True
        elif line.text[:2].strip() and not line.text.startswith("torchward: "):
            process.in_finding = False
        return process.in_finding or line.text.startswith("torchward: ")

    def _event(self, line: Line, text: str, fate: Fate) -> Event:
        self._order += 1
        return Event(
            self._source,
            self._number,
            self._order,
            text[:_LONGEST_MESSAGE],
            line.rank,
            self._time,
            fate=fate,
            progress=self._progress,
            successes=self._successes,
            last_loaded=self._loaded,
        )

    def _exception(self, process: _Process, line: Line, start: int) -> None:
        self._close(process, cut_short=False)
        traceback, lead = process.traceback, line.text[:start]
        if not traceback.frames and lead.strip():
            self._message(process, line._replace(text=lead))
            traceback.mild |= roles.is_warning(lead) or roles.is_prose(lead)
        event = self._event(line, line.text[start:].strip(), "mild" if line.warning else traceback.fate())
        event.is_exception, event.frames = True, tuple(traceback.frames)
        event.rank = traceback.rank if line.rank is None else line.rank
        if traceback.linked and traceback.previous and len(traceback.previous.chain) < _LONGEST_CHAIN:
            event.chain = traceback.previous.chain
        elif not traceback.linked and line.rank is None:
            event.rank = traceback.rank = None
        event.chain.append(event)
        process.exception, process.last_line, traceback.previous = _Draft(event, lead), "", event
        traceback.reset()

    def _continues(self, process: _Process, line: Line) -> bool:
        draft, text = process.exception, line.text
        if draft is None or len(draft.more) >= _MOST_MESSAGE_LINES or line.warning:
            return False
        if draft.lead.strip() and not draft.event.frames and text.startswith(draft.lead):
            text = text[len(draft.lead) :]
        if _NEW_RECORD.match(text) or roles.is_progress(text) or shell_report(text) or roles.is_success(text):
            return False
        if roles.is_warning(text) or roles.is_prose(text) or _TABLE_ROW.match(text):
            return False
        if not roles.is_code(text):
            draft.more.append(text.strip()[:_LONGEST_MESSAGE])
        return True

    def _message(self, process: _Process, line: Line) -> None:
        text = line.text.strip()
        if not line.lead:
            process.last_line = text
        if line.bar or roles.is_progress(text):
            self._note_progress(text)
        elif roles.is_success(text):
            self._successes += 1
        else:
            self._loaded = file_being_loaded(text) or self._loaded
        if roles.is_code(line.text) or self._is_bystander(text):
            return
        for earlier in process.messages:
            earlier.more.append(text[:_LONGEST_MESSAGE])
        if len(process.messages) >= _WRAPPED_LINES:
            self._judge(process.messages.popleft())
        mild = line.warning or roles.is_warning(text) or roles.is_prose(text) or roles.is_dealt_with(text)
        draft = _Draft(self._event(line, text, "mild" if mild else "unknown"))
        if death := shell_report(text):
            draft.facts.add(death)
        if _TABLE_ROW.match(text):
            draft.event.rank = self._table_rank
        process.messages.append(draft)

    def _note_progress(self, text: str) -> None:
        """A bar that is only drawn again, as it is when an exception closes it, is no progress."""
        step = text.partition("[")[0] if "%|" in text else text
        if step != self._last_progress:
            self._progress += 1
            self._last_progress = step

    def _is_bystander(self, text: str) -> bool:
        """Whether this row of torchrun's table is of a rank that torchrun itself ended."""
        if found := _TABLE_RANK.match(text):
            self._table_rank = int(found[1])
        elif text.startswith(("Root Cause", "Failures:")):
            self._in_root_cause = text.startswith("Root")
        return not self._in_root_cause and bool(_TABLE_ROW.match(text)) and ("-15" in text or "SIGTERM" in text)

    def _end_exception(self, process: _Process) -> None:
        if process.exception:
            self._judge(process.exception)
            process.exception = None

    def _close(self, process: _Process, cut_short: bool = True) -> None:
        self._end_exception(process)
        while process.messages:
            self._judge(process.messages.popleft())
        traceback, previous = process.traceback, process.traceback.previous
        if cut_short and traceback.frames and not traceback.has_header and previous and not previous.frames:
            previous.frames = tuple(traceback.frames)  # Debuggers and AWS Lambda print the frames after the message.

    def _close_all(self) -> None:
        for process in self._processes.values():
            self._close(process)
        self._processes.clear()

    def _judge(self, draft: _Draft) -> None:
        event = draft.event
        whole = " ".join([event.text, *draft.more])[: 2 * _LONGEST_MESSAGE]
        words = squeeze(whole)
        limit = len(words) if event.is_exception else len(squeeze(event.text))
        facts = draft.facts.union(facts_in(words, limit))
        deaths = {fact for fact in facts if "SIG" in fact}
        if facts or anchors_in(words):
            event.verdict = judge(words, limit, facts.union(activities(event.frames) if event.frames else [NO_FRAMES]))
        event.interrupt = signal("INT") in facts or any(word in words[:limit] for word in _INTERRUPTS)
        crashed = not CRASHES.isdisjoint(deaths)
        event.echo = not (crashed or event.interrupt) and is_echo(words[:limit])
        if not (event.is_exception or event.verdict or event.echo or crashed or event.interrupt):
            return
        if event.is_exception:
            event.text = whole
        elif event.verdict and (deaths or event.verdict.cause in ("preempted", "oom-killed")):
            event.fate = "mild" if roles.is_prose(event.text) else "fatal"
        if event.rank is None and (rank := _RANK.search(event.text, 0, 400)):
            event.rank = int(rank[rank.lastindex or 0])
        self._keep(event)

    def _keep(self, event: Event) -> None:
        (self._first if len(self._first) < _EVENTS_KEPT_AT_EACH_END else self._last).append(event)


def _announces_a_handled_error(line: str) -> bool:
    """Whether the line before a traceback says that the program goes on."""
    if _IGNORED.search(line):
        return True
    return roles.is_dealt_with(line) and not roles.is_progress(line) and "Warning:" not in line
