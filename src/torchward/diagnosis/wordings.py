"""Find a wording in text whatever its case, spacing, quotes and line breaks."""

import re
from functools import cache
from itertools import islice

_LONGEST_GAP = 200
_IGNORED = re.compile(r"[\s\"'`\\]+")
_KEPT = re.compile(r"[^\s\"'`\\]|(?<=\d)\s+(?=\d)")
_BETWEEN_NUMBERS = re.compile(r"(?<=\d)\s+(?=\d)")


def squeeze(text: str) -> str:
    """`text` without all that wrapping and quoting can change. Two numbers stay apart."""
    return _IGNORED.sub("", _BETWEEN_NUMBERS.sub(";", text)).lower()


def offset_in(text: str, squeezed_offset: int) -> int:
    """Where in `text` is the character that has this offset once it is squeezed."""
    found = next(islice(_KEPT.finditer(text), squeezed_offset, None), None)
    return found.start() if found else 0


@cache
def anchor(wording: str) -> str:
    """The longest stretch that any squeezed text with this wording must hold."""
    return max(squeeze(wording).replace("#", "*").split("*"), key=len)


@cache
def _pattern(wording: str) -> re.Pattern[str]:
    pattern = re.escape(squeeze(wording)).replace(r"\*", f".{{0,{_LONGEST_GAP}}}?").replace(r"\#", r"-?\d[\d;.]{0,30}")
    return re.compile(pattern + (r"(?!\d)" if wording[-1].isdigit() else ""))


def position(wording: str, words: str) -> int | None:
    """Where `wording` starts in squeezed text."""
    found = _pattern(wording).search(words) if anchor(wording) in words else None
    return found.start() if found else None
