"""Test an event's text and facts against every sign in the catalogue."""

from collections.abc import Iterable
from functools import cache, lru_cache

from torchward import causes
from torchward.causes.signs import Fact, FrameFact, Priority, Sign
from torchward.diagnosis.events import Frame, SignMatch
from torchward.diagnosis.match.frame_facts import shows
from torchward.diagnosis.phrases import WITHOUT_DIGITS, KeywordIndex, find_phrase, letter_keywords

_IndexedTerm = tuple[str, Sign, str]  # A cause, one of its signs, and one of that sign's terms.
_Table = dict[str, list[_IndexedTerm]]


@cache
def _index() -> tuple[_Table, _Table]:
    """Index the catalogue's terms: phrases by their keyword, and facts by themselves."""
    phrases: _Table = {}
    facts: _Table = {}
    catalogue = causes.catalogue().values()
    entries = [(cause.id, sign, term) for cause in catalogue for sign in cause.signs for term in sign.terms]
    for entry, word in zip(entries, letter_keywords([term for _, _, term in entries]), strict=True):
        table, key = (facts, entry[2]) if isinstance(entry[2], Fact) else (phrases, word)
        table.setdefault(key, []).append(entry)
    return phrases, facts


@cache
def keywords() -> KeywordIndex:
    return KeywordIndex(_index()[0])


@lru_cache(maxsize=64)  # Each rank of a job often prints the same error.
def best_match(words: str, limit: int, facts: frozenset[Fact], frames: tuple[Frame, ...] = ()) -> SignMatch | None:
    """Return the best sign that matches one of `facts`, or a phrase that starts before `limit` in normalized text."""
    by_keyword, by_fact = _index()
    facts |= {fact for fact in by_fact if isinstance(fact, FrameFact) and shows(frames, fact)}
    seen = [(*entry, 0) for fact in sorted(facts) for entry in by_fact.get(fact, ())]
    for found in keywords().found_in(words.translate(WITHOUT_DIGITS)):
        for cause, sign, term in by_keyword[found]:
            if (start := find_phrase(term, words)) is not None and start < limit:
                seen.append((cause, sign, term, start))

    def is_true(term: str) -> bool:
        if isinstance(term, Fact):
            return term in facts or (isinstance(term, FrameFact) and shows(frames, term))
        return find_phrase(term, words) is not None

    def holds(terms: Iterable[str]) -> bool:
        return any(map(is_true, terms))

    def applies(sign: Sign) -> bool:
        return all(holds(terms) for terms in (sign.given, sign.during) if terms) and not holds(sign.unless)

    matches = [(SignMatch(cause, sign, start), term) for cause, sign, term, start in seen if applies(sign)]
    roots = {match.cause for match, _ in matches if match.sign.priority is Priority.ROOT}
    matches = [pair for pair in matches if not any(causes.follows(pair[0].cause, root) for root in roots)]
    return min(matches, key=lambda pair: _sort_key(pair[0].sign, pair[1]))[0] if matches else None


def _sort_key(sign: Sign, term: str) -> tuple[int, ...]:
    """Prefer the sign with the higher priority, then the higher confidence, then more conditions, then more text."""
    length = 0 if isinstance(term, Fact) else len(term)
    conditions = bool(sign.given) + bool(sign.during)
    return sign.confidence == "possible", sign.priority, sign.confidence != "certain", -conditions, -length
