"""Follow one process's traceback, line by line, up to its exception."""

import re
from dataclasses import dataclass, field

from torchward.diagnosis import roles
from torchward.diagnosis.events import Event, Fate
from torchward.diagnosis.frames import Frame, parse_frame, reached_the_top, tidying_up

_MOST_FRAMES = 200
_LONGEST_SOURCE = 400
_MOST_WRAPS = 5
_STRAY_LINES_ALLOWED = 40

_HEADER = re.compile(r"\W*(?:Exception Group )?(?:Original )?Traceback \(most recent call last\)")
_LINK = re.compile(r"\s*(?:During handling of the above|The above exception was the direct|Original Traceback)")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated|\(RANK (\d{1,6})\)")
_DECORATION = re.compile(r"[\s^~\u2500-\u257f_+-]*$|\s*\[Previous line repeated|\s*\.\.\.<\d+ lines>|\s*\(\.\.\.")
_CUT_FRAME = re.compile(r"\s*File(?:$| \"[^\"]*$| \"[^\"]*\"(?:,(?: l\w*(?: \d+(?:,(?: in?)?)?)?)?)?$)")
_WHOLE_FRAME = re.compile(r"\s*File \"[^\"]*\", line \d+$")


@dataclass
class Traceback:
    """The frames that one process has printed since its last exception.

    `linked` says that the next exception belongs to the same chain as `previous`.
    """

    frames: list[Frame] = field(default_factory=list)
    rank: int | None = None
    has_header: bool = False
    mild: bool = False
    linked: bool = False
    previous: Event | None = None
    _indent: int | None = None
    _cut: list[str] = field(default_factory=list)
    _strays: int = 0

    def take(self, text: str) -> str | None:
        """Take the part of a line that belongs to a traceback. Returns the rest, or None if nothing is left."""
        if self._cut:
            text = self._mend(text)
        if _CUT_FRAME.match(text) and not _WHOLE_FRAME.match(text) and len(self._cut) < _MOST_WRAPS:
            self._cut.append(text)
            return None
        self._cut = []
        if spawned := _SPAWNED.search(text):
            self.rank = int(spawned[1] or spawned[2])
        if link := _LINK.match(text) or spawned:
            self.linked = True
        if header := _HEADER.match(text):
            self.frames, self.has_header, self._indent, self._strays = [], True, None, 0
            return text[header.end() :].lstrip(": \u2500\u256e").removeprefix(spawned[0] if spawned else "") or None
        if link:
            return None
        if parsed := parse_frame(text):
            frame, rest = parsed
            del self.frames[1 : -_MOST_FRAMES + 1]
            self.frames.append(frame)
            self._indent, self._strays = len(text) - len(text.lstrip()), 0
            return self._source_or_rest(rest.strip(), indented=False) if rest.strip() else None
        if not self.frames:
            return text
        if _DECORATION.match(text):
            return None
        return self._source_or_rest(text, self._indent is not None and text.startswith(" " * (self._indent + 2)))

    def _mend(self, text: str) -> str:
        """Join a wrapped frame, which may have been broken at a space or inside a word."""
        start = self._cut[-1]
        at_space = start.count('"') != 1 and re.search(r"(?:File|,|line|in)$", start) and text[:1] != " "
        return start + " " * bool(at_space) + text

    def _source_or_rest(self, text: str, indented: bool) -> str | None:
        if numbered := roles.NUMBERED_CODE.match(text):
            if numbered["current"]:
                self._set_source(numbered["code"])
            return None
        start = roles.exception_start(text, after_frames=True)
        if start is not None and not (indented and text[:start].strip()):
            self._set_source(text[:start])
            return text
        if indented or (self._indent is not None and not self.frames[-1].source and "(" in text and _is_call(text)):
            self._set_source(text)
            return None
        self._strays += 1
        if self._strays > _STRAY_LINES_ALLOWED:
            self.reset()
        return text

    def _set_source(self, text: str) -> None:
        last = self.frames[-1]
        self.frames[-1] = last._replace(source=f"{last.source} {text.strip()}".strip()[:_LONGEST_SOURCE])

    def fate(self) -> Fate:
        if self.mild or tidying_up(self.frames):
            return "mild"
        if reached_the_top(self.frames):
            return "fatal"
        return "caught" if self.has_header and self.frames else "unknown"

    def reset(self) -> None:
        self.frames, self.has_header, self.mild, self.linked, self._indent = [], False, False, False, None


def _is_call(text: str) -> bool:
    """Whether a line whose indentation was lost in pasting is code."""
    return roles.is_code(text) or bool(re.match(r"\s*(?:[\w.,\[\] ]+ = )?[\w.]+\((?!\):)", text))
