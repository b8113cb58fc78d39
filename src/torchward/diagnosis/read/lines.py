"""Remove what terminals, launchers, loggers and copy-and-paste add to a line, leaving what the program printed."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchward.diagnosis.events import Timestamp
from torchward.findings.patterns import lazy_compile

_FLATTENED_LENGTH = 2000
_LONGEST_LABEL = 30

_ESCAPED = lazy_compile(r"""\\(?:n(?:[ A-Z\[\\"'-]|$)|"|u00[0-9a-f]{2}|x1b\[|033\[)""")
_ESCAPE = lazy_compile(r"\\(u[0-9a-fA-F]{4}|x1b|033|[nrt\\\"'/])")
_UNESCAPED = {"n": "\n", "r": "\n", "t": " ", "x1b": "\x1b", "033": "\x1b"}
_TEXT_KEY = lazy_compile(r"log$|line$|message|msg|text|err|exc|stack|trace|out|data|event|reason|detail", re.I)
_INVISIBLE = lazy_compile(
    r"(?:\x1b|\^\[|\u241b|\ufffd|#033)\[[0-9;?]{0,40}[A-Za-z]|\x1b\][^\x07\x1b]{0,2000}(?:\x07|\x1b\\)"
    r"|\[\d[\d;]{0,20}m|[\x00\u200b\ufeff\ufffd]"
)
_TYPESET = lazy_compile("[\u00a0\u2018\u2019\u201c\u201d\t]|&(?:quot|lt|gt|#39|#x27);")
_PLAIN = {"\u00a0": " ", "\t": "    ", "\u201c": '"', "\u201d": '"', "&quot;": '"', "&lt;": "<", "&gt;": ">"}

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_PREFIX = lazy_compile(
    r" {0,12}(?:"
    r"\[(?:rank ?|default)(?P<rank>\d{1,6})\]:?"
    r"|\[\d+,(?P<mpi>\d{1,6})\]<std\w+>:"
    r"|(?P<task>\d{1,5}):(?= |$)"
    r"|\((?:[\w.:-]+ )?pid=\d+[^)]{0,60}\)"
    rf"|[\[(]?(?:\d{{4}}[-/])?\d\d[-/]\d\d(?:/\d{{4}})?[ T_]{_CLOCK}(?:Z|[+-]\d\d:?\d\d)?[\])]?"
    r"(?: std\w+ [FP])?(?: [-|](?= ))?"
    rf"|\[?(?:[A-Z][a-z]{{2}} [ \d]\d )?{_CLOCK}\]?"
    rf"|(?P<level>[IWEF])\d{{4}} {_CLOCK} +\d+ [\w./-]+:\d+\]"
    r"|[\w.-]{1,40}[-_]\d+ +\|(?= |$)|\[pod/[^\]]{1,200}\]|(?:\d+\.){3}\d+:(?= )"
    r"|(?:[\w.]{1,60} - )?(?P<word>DEBUG|INFO|WARNING|ERROR|CRITICAL) -(?= )|[\w.-]{1,60} [\w.-]{1,60}\[\d+\]:(?= )"
    r"|#\d{1,3} \d{1,5}\.\d{1,3}(?= |$)|>+(?= |$)|E(?=  |$)|[|\u2502\u2503](?= |$)"
    r") ?"
)
_BAR = lazy_compile(
    r"\d{1,3}%\s?\|[^|]*\| *[\d.]+\w{0,2}/[\d.]+\w{0,2} \[[^\]]{0,400}\]|\d{1,9}it \[\d\d:[^\]]{0,400}\]"
)
_TIME = lazy_compile(
    r"(?:(?:\b[IWEF](?P<glog_year>\d{4})?|(?P<iso_year>\d{4})[-/])(?P<month>\d\d)[-/]?(?P<day>\d\d)"
    rf"|(?P<us_month>\d\d)/(?P<us_day>\d\d)/(?P<us_year>\d{{4}}))[ T_](?P<clock>{_CLOCK})"
)
_WARNING = lazy_compile(
    r"(?<!NCCL )(?<!=)\b(?:WARN(?:ING)?|INFO|DEBUG)\b|Warning\b|^warning\b|\[[WI]\d{0,4} |NCCL INFO"
    r"|: [IW] (?:tensorflow|external)/"
)

_PARTS = (
    r"(?:Original )?Traceback \(most recent call last\)|File \"[^\"]{1,400}\", line \d|During handling of the above"
    r"|File \S{1,400}:\d+, in |The above exception was the direct|-- Process \d+ terminated|\[rank\d+\]:"
)
_PART_START = lazy_compile(rf"(?<!Original )(?={_PARTS})")
_RECORD_START = lazy_compile(
    r"(?<= )(?=\d{4}-\d\d-\d\d[ T]\d\d:|[IWE]\d{4} \d\d:|[Ee]poch \d"
    r"|\[[EW]\d{0,4} |[\w.]{1,80}Error: |Root Cause|exitcode +:|traceback +:|slurmstepd|TERM_[A-Z]|ERROR: )"
)


class LogLine(NamedTuple):
    """A line without its prefixes, and what those prefixes said.

    `leading` marks text that came before a part of a traceback on the same line: an unknown prefix, or a message that
    lacked its newline. `is_bar` marks a progress bar.
    """

    text: str
    rank: int | None = None
    process: str = ""
    time: Timestamp | None = None
    warning: bool = False
    leading: bool = False
    is_bar: bool = False


def clean_line(raw: str) -> Iterator[LogLine]:
    """Yield the lines that the program printed. One line of a JSON or flattened log can hold several."""
    for printed in _unescape(raw).split("\n"):
        text = _TYPESET.sub(lambda match: _PLAIN.get(match[0], "'"), _INVISIBLE.sub("", printed))
        line = _without_prefixes(LogLine(text, time=_timestamp(text)))
        rest = 0
        for bar in _BAR.finditer(line.text) if "it" in text or "%" in text else ():
            if before := line.text[rest : bar.start()].strip():
                is_label = len(before) < _LONGEST_LABEL
                yield from _unflatten(_without_prefixes(line._replace(text=before, leading=is_label)))
            yield line._replace(text=bar[0], is_bar=True, leading=True)
            rest = bar.end()
        if not rest:
            yield from _unflatten(line)
        elif after := line.text[rest:].strip():
            yield from _unflatten(_without_prefixes(line._replace(text=after)))


def is_warning(text: str) -> bool:
    """Return whether a line's log level is warning or lower."""
    return bool(_WARNING.search(text, 0, 200))


def _timestamp(text: str) -> Timestamp | None:
    if text.count(":", 0, 120) < 2 or not (found := _TIME.search(text, 0, 120)):
        return None
    year = found["glog_year"] or found["iso_year"] or found["us_year"]
    month, day = found["month"] or found["us_month"], found["day"] or found["us_day"]
    return Timestamp(int(year) if year else None, int(month), int(day), found["clock"].replace(",", "."))


def _unescape(raw: str) -> str:
    stripped = raw.strip().removesuffix(",")
    if stripped.startswith(('{"', '["')) or (stripped.startswith('"') and _ESCAPED.search(stripped)):
        try:
            return "\n".join(_strings(json.loads(stripped))).replace("\r", "\n")
        except (ValueError, RecursionError):
            pass
    if not _ESCAPED.search(raw):
        return raw
    return _ESCAPE.sub(lambda match: _unescaped(match[1]), raw)


def _unescaped(code: str) -> str:
    return chr(int(code[1:], 16)) if code[0] == "u" else _UNESCAPED.get(code, code)


def _strings(value: object) -> Iterator[str]:
    """Yield the text fields of a structured log record, leaving out settings and metrics."""
    if isinstance(value, str):
        yield value.removesuffix("\n")
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in ("loss", "step", "epoch"):
                yield f"{key} {item}"
            elif not isinstance(item, str) or _TEXT_KEY.search(key) or "Error" in item or "Errno" in item:
                yield from _strings(item)


def _without_prefixes(line: LogLine) -> LogLine:
    text, rank, process, warning, start = line.text, line.rank, line.process, line.warning, 0
    while prefix := _PREFIX.match(text, start):
        start = prefix.end()
        if number := prefix["rank"] or prefix["mpi"] or prefix["task"]:
            rank, process = int(number), number
        elif "pid=" in prefix[0]:
            process = prefix[0].strip()
        warning = warning or (prefix["level"] or prefix["word"] or "E")[0] in "DIW"
    return LogLine(text[start:].rstrip(" \u2502\u2503"), rank, process, line.time, warning, line.leading)


def _unflatten(line: LogLine) -> Iterator[LogLine]:
    """Split a line that has lost its newlines, at each place where a traceback starts a new line."""
    first, *others = _PART_START.split(line.text)
    if len(others) < 2 and len(line.text) < _FLATTENED_LENGTH:
        if others and first.strip():
            yield line._replace(text=first, leading=True)
            indent = " " * (len(first) - len(first.rstrip()) - 1)
            line = _without_prefixes(line._replace(text=indent + others[0], warning=line.warning or is_warning(first)))
        yield line
        return
    for part in (first, *others):
        for record in _RECORD_START.split(part):
            line = _without_prefixes(line._replace(text=record, warning=False))
            if line.text:
                yield line
