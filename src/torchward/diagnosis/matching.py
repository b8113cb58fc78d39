"""Test one event's words and facts against every sign in the catalogue."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple, cast

from torchward import causes
from torchward.causes.signs import Fact, Sign, Standing, certain
from torchward.diagnosis.events import Verdict
from torchward.diagnosis.wordings import anchor, position
from torchward.findings import Confidence

_STATED = re.compile(r"(?<![\w-])([a-z-]{4,30}) \((warning, )?(certain|likely|possible)\)(?: |$)")


class _Entry(NamedTuple):
    cause: str
    sign: Sign
    term: str


@cache
def _index() -> tuple[dict[str, list[_Entry]], dict[str, list[_Entry]]]:
    """The catalogue's terms: its wordings by their anchors, and its facts."""
    wordings: dict[str, list[_Entry]] = {}
    facts: dict[str, list[_Entry]] = {}
    for cause in causes.catalogue().values():
        for sign in cause.signs:
            for term in sign.terms:
                table, key = (facts, term) if isinstance(term, Fact) else (wordings, anchor(term))
                table.setdefault(key, []).append(_Entry(cause.id, sign, term))
    return wordings, facts


def anchors() -> Iterable[str]:
    return _index()[0]


@lru_cache(maxsize=64)  # Each rank of a job may print the same error.
def match(words: str, limit: int, facts: frozenset[Fact]) -> Verdict | None:
    """The cause that squeezed text shows, by one of `facts` or by a wording that starts before `limit`."""
    by_anchor, by_fact = _index()
    seen = [(entry, 0) for fact in sorted(facts) for entry in by_fact.get(fact, ())]
    for found in filter(words.__contains__, by_anchor):
        starts = ((entry, position(entry.term, words)) for entry in by_anchor[found])
        seen += [(entry, start) for entry, start in starts if start is not None and start < limit]

    def holds(terms: Iterable[str]) -> bool:
        return any(term in facts if isinstance(term, Fact) else position(term, words) is not None for term in terms)

    def applies(sign: Sign) -> bool:
        return all(holds(terms) for terms in (sign.given, sign.during) if terms) and not holds(sign.unless)

    seen = [(entry, start) for entry, start in seen if applies(entry.sign)]
    roots = {entry.cause for entry, _ in seen if entry.sign.standing is Standing.ROOT}
    seen = [(entry, start) for entry, start in seen if not any(causes.follows(entry.cause, root) for root in roots)]
    if not seen:
        return None
    best, start = min(seen, key=lambda pair: _weakness(pair[0]))
    return Verdict(best.cause, best.sign, start)


def _weakness(entry: _Entry) -> tuple[int, ...]:
    """Of two signs in one event, the more telling wins, then the surer, then the one that asked more of it."""
    sign, length = entry.sign, 0 if isinstance(entry.term, Fact) else len(entry.term)
    conditions = bool(sign.given) + bool(sign.during)
    return sign.confidence == "possible", sign.standing, sign.confidence != "certain", -conditions, -length


def stated_finding(line: str) -> tuple[Verdict, bool] | None:
    """The verdict in the first line of a finding that torchward printed, and whether it was an error."""
    found = _STATED.search(line, 0, 200) if " (" in line else None
    if found is None or found[1] not in causes.catalogue():
        return None
    sign = certain()._replace(confidence=cast(Confidence, found[3]))
    return Verdict(found[1], sign, stated=True), not found[2]
