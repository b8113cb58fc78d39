"""What a record keeps of a long run: the latest entries as they are, and the older ones merged or dropped."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, TypeVar

Entry = dict[str, Any]
"""One line of a record. It has a `kind` and a `time`."""

LONGEST_TEXT = 2_000
LONGEST_STACKS = 32_000
LONGEST_LIST = 200

_RECENT = 120  # Samples, and checkpoints, that are kept as they are.
_MERGED = 360  # Equal spans of time that the older ones are merged into.
_FIRST_EVENTS, _LAST_EVENTS = 20, 80  # Of each other kind.
_STACK_DUMPS = 2
_LOG_CHARACTERS = 32_000

T = TypeVar("T")


def bounded(entries: Iterable[Entry]) -> list[Entry]:
    """As many of `entries` as a record keeps, in order of time."""
    kinds: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        kinds[entry["kind"]].append(entry)
    kept = (entry for kind, same in kinds.items() for entry in _RULES.get(kind, _both_ends)(same))
    return sorted(kept, key=itemgetter("time"))


def thinned(items: list[T], time_of: Callable[[T], float], merge: Callable[[Sequence[T]], T]) -> list[T]:
    """A series in order of time, with its older items merged evenly over the whole of it."""
    if len(items) <= _RECENT + _MERGED:
        return items
    old, recent = items[:-_RECENT], items[-_RECENT:]
    start = time_of(old[0])
    width = (time_of(old[-1]) - start) / _MERGED or 1.0
    return [merge(list(span)) for _, span in groupby(old, lambda item: (time_of(item) - start) // width)] + recent


def shortened(text: str, length: int) -> str:
    """`text` without its middle, if it is too long."""
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def _merged_samples(samples: Sequence[Entry]) -> Entry:
    """The peak of each gauge, since peaks are what kill a job."""
    peaks: dict[str, list[int]] = {}
    for sample in samples:
        for name, reading in sample["gauges"].items():
            if name not in peaks or reading[0] > peaks[name][0]:
                peaks[name] = reading
    return {**samples[len(samples) // 2], "gauges": peaks}


def _merged_checkpoints(saves: Sequence[Entry]) -> Entry:
    return {**saves[-1], "count": sum(save["count"] for save in saves)}


def _log_tail(entries: list[Entry]) -> list[Entry]:
    kept: list[Entry] = []
    room = _LOG_CHARACTERS
    for entry in reversed(entries):
        if room <= 0 or len(kept) == LONGEST_LIST:
            break
        kept.append(entry)
        room -= len(entry["text"])
    return kept[::-1]


def _both_ends(entries: list[Entry]) -> list[Entry]:
    return entries[:_FIRST_EVENTS] + entries[_FIRST_EVENTS:][-_LAST_EVENTS:]


_RULES: dict[str, Callable[[list[Entry]], list[Entry]]] = {
    "sample": lambda samples: thinned(samples, itemgetter("time"), _merged_samples),
    "checkpoint": lambda saves: thinned(saves, itemgetter("time"), _merged_checkpoints),
    "stacks": lambda dumps: dumps[-_STACK_DUMPS:],
    "log": _log_tail,
    "stdout": _log_tail,
}
