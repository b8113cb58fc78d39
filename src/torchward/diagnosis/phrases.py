"""Find a phrase in text regardless of case, spacing, quotes and line breaks."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice

_LONGEST_GAP = 200
_END = 4
_HASH_TO_STAR = bytes.maketrans(b"#", b"*")
WITHOUT_DIGITS = dict.fromkeys(map(ord, "0123456789;"))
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


def letter_keywords(phrases: Iterable[str]) -> list[str]:
    """Return each phrase's keyword without its digits. They are done in one pass, as the catalogue has thousands."""
    lines = "\n".join(phrases).lower().encode().translate(_HASH_TO_STAR, b"0123456789; \"'`\\").decode().split("\n")
    return [max(line.split("*"), key=len) if "*" in line else line for line in lines]


@cache
def _pattern(phrase: str) -> re.Pattern[str]:
    pattern = re.escape(normalize(phrase)).replace(r"\*", f".{{0,{_LONGEST_GAP}}}?").replace(r"\#", r"-?\d[\d;.]{0,30}")
    return re.compile(pattern + (r"(?!\d)" if phrase[-1].isdigit() else ""))


def find_phrase(phrase: str, words: str) -> int | None:
    """Return where `phrase` starts in normalized text, or None."""
    found = _pattern(phrase).search(words) if keyword(phrase) in words else None
    return found.start() if found else None


class KeywordIndex:
    """Finds keywords in a text, in a time that hardly grows with their number: it looks them up by their ends."""

    def __init__(self, keywords: Iterable[str]) -> None:
        self._by_end: dict[str, list[str]] = {}
        self._short: list[str] = []
        for word in keywords:
            (self._by_end.setdefault(word[-_END:], []) if len(word) >= _END else self._short).append(word)

    def found_in(self, words: str) -> Iterator[str]:
        """Yield the keywords that are in `words`, in an order that depends only on `words`."""
        pieces = [words[at : at + _END] for at in range(len(words) - _END + 1)]
        ends = sorted(self._by_end.keys() & pieces)
        return filter(words.__contains__, chain(self._short, *map(self._by_end.__getitem__, ends)))
