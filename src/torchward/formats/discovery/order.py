"""Which checkpoint is the newest: the highest step in the name, then the latest modification time."""

import heapq
import os
from collections import Counter, defaultdict
from collections.abc import Sequence

from torchward.formats.discovery.names import Position, means_last, position_of, series_of
from torchward.storage.locations import Entry


def by_newest(entries: Sequence[Entry]) -> list[Entry]:
    """Steps, epochs and `last.ckpt` cannot be compared by name, so their ranks are merged by time.

    So is a lone name's number, beside a series or a stated step: that of `vit_base_224.pt` may be no step at all.
    Other names without a step, such as `best.pt`, come after them all.
    """
    series = Counter(series_of(entry.name) for entry in entries)
    folders = {os.path.dirname(entry.path) for entry in entries}
    ranks: dict[str, list[tuple[tuple[int, ...], float, str, Entry]]] = defaultdict(list)
    for entry in entries:
        in_series = series[series_of(entry.name)] > 1
        position = position_of(entry.name, in_series=in_series)
        if position is None and len(folders) > 1:
            position = _position_of_folder(entry)
        rank: str = position.unit if position else "last" if means_last(entry.name) else "rest"
        if rank == "step" and position and not position.is_labelled and not in_series:
            rank = "lone"
        ranks[rank].append((position.numbers if position else (), entry.modified, entry.path, entry))
    steps, epochs, lone, last, rest = (
        [entry for *_, entry in sorted(ranks[rank], key=lambda row: row[:3], reverse=True)]
        for rank in ("step", "epoch", "lone", "last", "rest")
    )
    return [*heapq.merge(steps, epochs, lone, last, key=lambda entry: entry.modified, reverse=True), *rest]


def _position_of_folder(entry: Entry) -> Position | None:
    """For `checkpoint-30/model.safetensors`, which a pattern can ask for."""
    position = position_of(os.path.basename(os.path.dirname(entry.path)))
    return position if position and position.is_labelled else None
