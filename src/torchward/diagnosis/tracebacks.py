"""Follow one process's traceback, line by line, up to its exception."""

import re

from torchward.diagnosis import roles
from torchward.diagnosis.events import Event, Fate
from torchward.diagnosis.facts import shell_report
from torchward.diagnosis.frames import Frame, parse_frame, reached_the_top, starts_in_an_import, tidying_up

_MOST_FRAMES = 200
_LONGEST_SOURCE = 400
_LONGEST_FRAME = 600
_NARROWEST_WRAP = 40
_STRAY_LINES_ALLOWED = 40

_HEADER = re.compile(r"\W*(?:Exception Group )?(?:Original )?Traceback \(most recent call last\)[: \u2500-\u257f]*")
_LINK = re.compile(r"\s*(?:During handling of the above|The above exception was the direct|Original Traceback)")
_ON_RANK = re.compile(r"-- Process (\d{1,6}) terminated[a-z ]*:?|\(RANK (\d{1,6})\)")
_DECORATION = re.compile(r"[\s^~\u2500-\u257f_+-]*$|\s*(?:\[Previous line repeated|\.\.\.<\d+ lines>|\(\.\.\.)")
_CUT_FRAME = re.compile(r"\s*File(?: \"[^\"]*(?:\"(?:,(?: l\w*(?: \d+,(?: in?)?)?)?)?)?)?$")
_END_OF_FRAME = re.compile(r"\d*, in [\w.<>]+|[a-z_][a-z_\d]*>?|>")
_NUMBERED_CODE = re.compile(r"\s*(?:(?P<current>-+>|\u2771) *\d+|\d{1,5}(?=\s|$))[ \u2502]*(?P<code>.{0,250})$")
_CALL = re.compile(r"\s*(?:[\w.,\[\] ]+ = )?[\w.]+\((?!\):)")


class Traceback:
    """The frames that one process has printed since its last exception.

    `announced` is the fate that the lines around it imply. `linked` says that the next exception belongs to the same
    chain as `previous`.
    """

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.rank: int | None = None
        self.has_header = self.linked = False
        self.announced: Fate | None = None
        self.previous: Event | None = None
        self._indent = self._strays = 0
        self._cut = self._last_frame = ""

    @property
    def is_open(self) -> bool:
        return self.has_header or self.linked or bool(self.frames)

    @property
    def awaits_exception(self) -> bool:
        return bool(self.frames) and not self._strays

    def take(self, text: str) -> str:
        """Take the part of a line that belongs to a traceback, and return the rest."""
        if self._last_frame and _END_OF_FRAME.fullmatch(text):
            self.frames.pop()
            text = self._last_frame + text
        text, self._cut, self._last_frame = self._mended(text), "", ""
        if len(text) < _LONGEST_FRAME and _CUT_FRAME.match(text):
            self._cut = text
            return ""
        if on_rank := _ON_RANK.search(text):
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
            self._indent, self._strays = len(text) - len(text.lstrip()), 0
            return self._after_frame(parsed[1].strip())
        return self._after_frame(text) if self.frames else text

    def _mended(self, text: str) -> str:
        """Join a wrapped frame, which may have been broken at a space or inside a word."""
        if not self._cut or roles.exception_start(text, after_frames=False) == 0 or parse_frame(text):
            return text
        at_space = self._cut.count('"') != 1 and self._cut.endswith(("File", ",", "line", "in")) and text[:1] != " "
        return self._cut + " " * at_space + text

    def _after_frame(self, text: str) -> str:
        """Keep a frame's line of code, whose words are no evidence, and return anything else."""
        if _DECORATION.match(text):
            return ""
        if shell_report(text):
            self._strays += 1
            return text
        if numbered := _NUMBERED_CODE.match(text):
            self._add_source(numbered["code"] if numbered["current"] else "")
            return ""
        indented = not self._strays and text.startswith(" " * (self._indent + 2))
        start = roles.exception_start(text, self.awaits_exception)
        if start is not None and not (indented and text[:start].strip()):
            self._add_source(text[:start])
            return text[start:]
        if indented or (not self._strays and (roles.is_code(text) or _CALL.match(text, 0, _LONGEST_SOURCE))):
            self._add_source(text)
            return ""
        self._strays += 1
        if self._strays > _STRAY_LINES_ALLOWED:
            self.reset()
        return text

    def _add_source(self, text: str) -> None:
        last = self.frames[-1]
        self.frames[-1] = last._replace(source=f"{last.source} {text.strip()}".strip()[:_LONGEST_SOURCE])

    def fate(self) -> Fate:
        if tidying_up(self.frames):
            return "mild"
        if reached_the_top(self.frames) and not (self.has_header and starts_in_an_import(self.frames)):
            return "fatal"
        return self.announced or ("caught" if self.has_header and self.frames else "unknown")

    def reset(self) -> None:
        self.frames, self.has_header, self.linked, self.announced, self._last_frame = [], False, False, None, ""
