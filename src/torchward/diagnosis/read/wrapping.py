"""Rejoin lines that a terminal or a mail program wrapped."""

import re
from collections.abc import Iterator, Sequence

from torchward.findings.patterns import lazy_compile

_WIDTHS = range(40, 201)
_FEWEST_BREAKS = 3
_HARD_SHARE = 0.6
_FRESH_START = lazy_compile(
    r"\s*(?:\[rank\d|\d{4}-\d\d-\d\d[ T]|File \"|Traceback \(|Killed$|[\u2500-\u257f])|$"
    r"|[\w.]{1,80}(?:Error|Exception)[:(]|(?:ERROR|WARNING|INFO|OMP)\b|Error (?:in|executing) |.{0,30}core dumped"
)
_RULE = lazy_compile(r"[-=_*+|\u2500-\u257f]$")


def unwrap(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield each rejoined line with the index of its first part. Text that was not wrapped is unchanged."""
    width = max((len(line) for line in lines if " " in line.strip()), default=0)
    full = [at for at in range(len(lines) - 1) if width in _WIDTHS and _is_full(lines[at], lines[at + 1], width)]
    breaks = {at for at in full if len(full) >= _FEWEST_BREAKS and _continues(lines[at], lines[at + 1], width)}
    hard = {at for at in breaks if len(lines[at]) == width}
    if len(hard) >= _HARD_SHARE * len(breaks):
        breaks, separator = hard, ""
    else:
        breaks, separator = {at for at in breaks if not lines[at + 1].startswith(" ")}, " "
    if len({_start(lines[at + 1]) for at in breaks}) < _FEWEST_BREAKS:
        breaks = set()
    first = 0
    for at in range(len(lines)):
        if at not in breaks:
            yield first, separator.join(lines[first : at + 1])
            first = at + 1


def _is_full(line: str, following: str, width: int) -> bool:
    """Return whether the first word of `following` would not have fitted on `line`."""
    return len(line) + 1 + len(following.partition(" ")[0]) > width


def _continues(line: str, following: str, width: int) -> bool:
    if _FRESH_START.match(following) or _start(line) == _start(following) or _RULE.search(line[-2:-1] + line[-1:]):
        return len(line) == width and bool(following) and line[-2:].isalpha() and following[:1].islower()
    return True


def _start(line: str) -> str:
    return re.sub(r"\d", "", line[:8])
