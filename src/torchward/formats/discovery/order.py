"""Sort checkpoints from newest to oldest: by the step in the name, then by modification time."""

import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from torchward.formats.discovery.names import Position, has_word, position_of, series_of, subject_of
from torchward.storage.locations import Entry

_SORTED_APART = ("step", "epoch", "lone number", "overwritten")


def sort_newest_first(entries: Sequence[Entry], overwritten: Collection[Entry] = ()) -> list[Entry]:
    """Sort each kind of name by its numbers, and merge the kinds by time, since their numbers cannot be compared.

    The kinds are steps, epochs, a number in a name unlike any other (`vit_base_224.pt` may have no step at all), and
    files that a job overwrites, such as `last.ckpt`, `checkpoint.pt` and those in `overwritten`. Other names without
    a number, such as `best.pt`, come after them all.
    """
    series = Counter(series_of(entry.name) for entry in entries)
    has_many_folders = len({os.path.dirname(entry.path) for entry in entries}) > 1
    positions = {
        entry: position_of(entry.name, in_series=series[series_of(entry.name)] > 1)
        or (_position_of_folder(entry) if has_many_folders else None)
        for entry in entries
    }
    subjects = {"", *(subject_of(entry.name) for entry in entries if positions[entry])}
    kinds = defaultdict(list)
    for entry, position in positions.items():
        if position is None:
            is_rolling = has_word("last|latest", entry.name) or subject_of(entry.name) in subjects
            kind = "overwritten" if entry in overwritten or (is_rolling and not has_word("best", entry.name)) else ""
        elif position.is_labelled or series[series_of(entry.name)] > 1:
            kind = position.unit
        else:
            kind = "lone number"
        kinds[kind].append(entry)

    def key(entry: Entry) -> tuple[tuple[int, ...], float, str]:
        position = positions[entry]
        return position.numbers if position else (), entry.modified, entry.path

    *merged, rest = (sorted(kinds[kind], key=key, reverse=True) for kind in (*_SORTED_APART, ""))
    return [*heapq.merge(*merged, key=lambda entry: entry.modified, reverse=True), *rest]


def _position_of_folder(entry: Entry) -> Position | None:
    """Return the step of `checkpoint-30/model.safetensors`, which a pattern can ask for."""
    position = position_of(os.path.basename(os.path.dirname(entry.path)))
    return position if position and position.is_labelled else None
