"""Find a phrase in text regardless of case, spacing, quotes and line breaks."""

import re
from functools import cache
from itertools import islice

_LONGEST_GAP = 200
_IGNORED = re.compile(r"[\s\"'`\\]+")
_KEPT = re.compile(r"[^\s\"'`\\]|(?<=\d)\s+(?=\d)")
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s+(?=\d)")


def normalize(text: str) -> str:
    """Return `text` in lower case without spaces, quotes or backslashes. A `;` keeps adjacent numbers apart."""
    return _IGNORED.sub("", _BETWEEN_NUMBERS.sub(";", text)).lower()


def offset_in(text: str, normalized_offset: int) -> int:
    """Convert an offset in `normalize(text)` to an offset in `text`."""
    found = next(islice(_KEPT.finditer(text), normalized_offset, None), None)
    return found.start() if found else 0


@cache
def keyword(phrase: str) -> str:
    """Return the longest part of a phrase that has no wildcard. It is much faster to search for than the phrase."""
    return max(normalize(phrase).replace("#", "*").split("*"), key=len)


@cache
def _pattern(phrase: str) -> re.Pattern[str]:
    pattern = re.escape(normalize(phrase)).replace(r"\*", f".{{0,{_LONGEST_GAP}}}?").replace(r"\#", r"-?\d[\d;.]{0,30}")
    return re.compile(pattern + (r"(?!\d)" if phrase[-1].isdigit() else ""))


def find_phrase(phrase: str, words: str) -> int | None:
    """Return where `phrase` starts in normalized text, or None."""
    found = _pattern(phrase).search(words) if keyword(phrase) in words else None
    return found.start() if found else None
