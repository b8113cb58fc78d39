"""Collect the frames of one process's traceback, line by line, until its exception arrives."""

from torchward.diagnosis.events import FailureEvent, Frame, Impact
from torchward.diagnosis.parse import line_kinds
from torchward.diagnosis.parse.codes import signal_in_shell_report
from torchward.diagnosis.parse.frames import is_in_cleanup, parse_frame, starts_at_entry_point, starts_in_an_import
from torchward.findings.patterns import lazy_compile

_MOST_FRAMES = 200
_LONGEST_SOURCE = 400
_LONGEST_FRAME = 600
_NARROWEST_WRAP = 40
_MOST_OTHER_LINES = 40

_HEADER = lazy_compile(r"\W*(?:Exception Group )?(?:Original )?Traceback \(most recent call last\)[: \u2500-\u257f]*")
_LINK = lazy_compile(r"\s*(?:During handling of the above|The above exception was the direct|Original Traceback)")
_ON_RANK = lazy_compile(r"-- Process (\d{1,6}) terminated[a-z ]*:?|\(RANK (\d{1,6})\)")
_DECORATION = lazy_compile(r"[\s^~\u2500-\u257f_+-]*$|\s*(?:\[Previous line repeated|\.\.\.<\d+ lines>|\(\.\.\.)")
_PARTIAL_FRAME = lazy_compile(r"\s*File(?: \"[^\"]*(?:\"(?:,(?: l\w*(?: \d+,(?: in?)?)?)?)?)?)?$")
_END_OF_FRAME = lazy_compile(r"\d*, in [\w.<>]+|[a-z_][a-z_\d]*>?|>")
_NUMBERED_CODE = lazy_compile(r"\s*(?:(?P<current>-+>|\u2771) *\d+|\d{1,5}(?=\s|$))[ \u2502]*(?P<code>.{0,250})$")
_CALL = lazy_compile(r"\s*(?:[\w.,\[\] ]+ = )?[\w.]+\((?!\):)")


class TracebackParser:
    """The frames that one process has printed since its last exception.

    `announced` is the impact that the surrounding lines imply. `linked` means that the next exception is chained to
    `previous`.
    """

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.rank: int | None = None
        self.has_header = self.linked = False
        self.announced: Impact | None = None
        self.previous: FailureEvent | None = None
        self._indent = self._other_lines = 0
        self._partial_frame = self._last_frame = ""

    @property
    def is_open(self) -> bool:
        return self.has_header or self.linked or bool(self.frames)

    @property
    def awaits_exception(self) -> bool:
        return bool(self.frames) and not self._other_lines

    def take(self, text: str) -> str:
        """Consume the part of a line that belongs to a traceback, and return the rest."""
        if self._last_frame and _END_OF_FRAME.fullmatch(text):
            self.frames.pop()
            text = self._last_frame + text
        text, self._partial_frame, self._last_frame = self._rejoin_frame(text), "", ""
        if len(text) < _LONGEST_FRAME and _PARTIAL_FRAME.match(text):
            self._partial_frame = text
            return ""
        if ("-- Process" in text or "(RANK" in text) and (on_rank := _ON_RANK.search(text)):
            self.rank, self.linked = int(on_rank[1] or on_rank[2]), True
            text = text.replace(on_rank[0], "")
        link = _LINK.match(text)
        self.linked |= bool(link)
        if header := _HEADER.match(text):
            self.frames, self.has_header = [], True
            return text[header.end() :]
        if link:
            return text.partition("exception occurred:")[2] + text.partition("following exception:")[2]
        if parsed := parse_frame(text):
            del self.frames[1:-_MOST_FRAMES]
            self.frames.append(parsed[0])
            self._last_frame = text if _NARROWEST_WRAP <= len(text) <= _LONGEST_FRAME and not parsed[1] else ""
            self._indent, self._other_lines = len(text) - len(text.lstrip()), 0
            return self._after_frame(parsed[1].strip())
        return self._after_frame(text) if self.frames else text

    def _rejoin_frame(self, text: str) -> str:
        """Rejoin a frame's line that was wrapped, either at a space or inside a word."""
        partial = self._partial_frame
        if not partial or line_kinds.exception_start(text, after_frames=False) == 0 or parse_frame(text):
            return text
        at_space = partial.count('"') != 1 and partial.endswith(("File", ",", "line", "in")) and text[:1] != " "
        return partial + " " * at_space + text

    def _after_frame(self, text: str) -> str:
        """Store a frame's line of code, so that its words are not taken as evidence. Return any other text."""
        if _DECORATION.match(text):
            return ""
        if signal_in_shell_report(text):
            self._other_lines += 1
            return text
        if numbered := _NUMBERED_CODE.match(text):
            self._add_source(numbered["code"] if numbered["current"] else "")
            return ""
        indented = not self._other_lines and text.startswith(" " * (self._indent + 2))
        start = line_kinds.exception_start(text, self.awaits_exception)
        if start is not None and not (indented and text[:start].strip()):
            self._add_source(text[:start])
            return text[start:]
        if indented or (not self._other_lines and (line_kinds.is_code(text) or _CALL.match(text, 0, _LONGEST_SOURCE))):
            self._add_source(text)
            return ""
        self._other_lines += 1
        if self._other_lines > _MOST_OTHER_LINES:
            self.reset()
        return text

    def _add_source(self, text: str) -> None:
        last = self.frames[-1]
        self.frames[-1] = last._replace(source=f"{last.source} {text.strip()}".strip()[:_LONGEST_SOURCE])

    def impact(self) -> Impact:
        if is_in_cleanup(self.frames):
            return "minor"
        if starts_at_entry_point(self.frames) and not (self.has_header and starts_in_an_import(self.frames)):
            return "fatal"
        return self.announced or ("caught" if self.has_header and self.frames else "unknown")

    def reset(self) -> None:
        self.frames, self.has_header, self.linked, self.announced, self._last_frame = [], False, False, None, ""
