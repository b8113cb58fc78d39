"""Limits the size of a record. The latest entries are kept unchanged, and older ones are merged or dropped."""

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
LONGEST_COMMAND = 1000

_RECENT = 120  # This many samples, and as many checkpoints, are kept unchanged.
_MERGED = 360  # Older ones are merged into this many equal spans of time.
_FIRST_EVENTS, _LAST_EVENTS = 20, 80  # Kept of every other kind of entry.
_STACK_DUMPS = 2
_LOG_CHARACTERS = 32_000

T = TypeVar("T")


def apply_limits(entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries that a record keeps, ordered by time."""
    kinds: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        kinds[entry["kind"]].append(entry)
    kept = (entry for kind, of_kind in kinds.items() for entry in _RULES.get(kind, _first_and_last)(of_kind))
    return sorted(kept, key=itemgetter("time"))


def downsample(items: list[T], time_of: Callable[[T], float], merge: Callable[[Sequence[T]], T]) -> list[T]:
    """Downsample a series that is ordered by time: keep the recent items, and merge the older ones evenly."""
    if len(items) <= _RECENT + _MERGED:
        return items
    old, recent = items[:-_RECENT], items[-_RECENT:]
    start = time_of(old[0])
    width = (time_of(old[-1]) - start) / _MERGED or 1.0
    return [merge(list(span)) for _, span in groupby(old, lambda item: (time_of(item) - start) // width)] + recent


def shorten(text: str, length: int) -> str:
    """Cut out the middle of a text that is longer than `length`."""
    return text if len(text) <= length else f"{text[: length // 2]} [...] {text[-length // 2 :]}"


def is_shortened(command: Sequence[str]) -> bool:
    """Whether a recorded command has lost words, or a part of one."""
    return len(command) >= LONGEST_COMMAND or any(len(word) > LONGEST_TEXT for word in command)


def _merge_samples(samples: Sequence[Entry]) -> Entry:
    """Keep the peak of each gauge, since it is the peak that kills a job."""
    peaks: dict[str, list[int]] = {}
    for sample in samples:
        for name, reading in sample["gauges"].items():
            if name not in peaks or reading[0] > peaks[name][0]:
                peaks[name] = reading
    return {**samples[len(samples) // 2], "gauges": peaks}


def _merge_checkpoints(saves: Sequence[Entry]) -> Entry:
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


def _first_and_last(entries: list[Entry]) -> list[Entry]:
    return entries[:_FIRST_EVENTS] + entries[_FIRST_EVENTS:][-_LAST_EVENTS:]


_RULES: dict[str, Callable[[list[Entry]], list[Entry]]] = {
    "sample": lambda samples: downsample(samples, itemgetter("time"), _merge_samples),
    "checkpoint": lambda saves: downsample(saves, itemgetter("time"), _merge_checkpoints),
    "stacks": lambda dumps: dumps[-_STACK_DUMPS:],
    "log": _log_tail,
    "stdout": _log_tail,
    "printed": _log_tail,
    "progress": lambda entries: _first_and_last(list({entry["attempt"]: entry for entry in entries}.values())),
}
