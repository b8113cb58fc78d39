"""What is known of one rank when a job has stalled or failed."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchward.diagnosis.events import Frame
from torchward.diagnosis.parse.frames import user_frame

Ending = Literal["finished", "failed", "killed", "stopped", "silent"]
"""`stopped` was asked to stop. `silent` is on a node that no longer reports."""

_MOST_SPANS = 8
_DISTRIBUTED = re.compile(r"torch[/\\]distributed[/\\]distributed_c10d\.py")
_SAME_SIZES_ON_ALL_RANKS = ("all_reduce", "broadcast", "reduce", "all_gather")


class Collective(NamedTuple):
    """One call that every rank of a group has to make. `number` counts from 1 in each group and backend."""

    group: str
    backend: str
    number: int
    name: str
    sizes: str  # Empty if they may differ between ranks.
    is_pending: bool
    place: str | None = None


@dataclass
class RankState:
    """One rank. Its fields are plain values, since the nodes of a job exchange them as JSON.

    Attributes:
        source: Where this is known from: the name of a dump, or `stack` under `run`.
        groups: The ranks of its process groups, by name. Under `run`, a group that is not listed has all ranks.
        frames: The stack of its main thread, outermost first. It is empty while steps are being taken.
        place: `FILE:LINE` in the user's code, when it was last seen.
        collectives: Its last collectives, or None if they are not known.
        ended_at: A Unix time.
        status: Its exit code, or the negative number of the signal that it died of, if known.
    """

    rank: int
    world_size: int | None = None
    source: str = "stack"
    host: str | None = None
    pid: int | None = None
    step: int | None = None
    groups: dict[str, list[int]] = field(default_factory=dict)
    frames: Sequence[Frame] = ()
    place: str | None = None
    collectives: Sequence[Collective] | None = None
    ending: Ending | None = None
    ended_at: float | None = None
    status: int | None = None

    @property
    def call(self) -> str | None:
        """The function of `torch.distributed` that it is in."""
        return next((frame.function for frame in self.frames if _DISTRIBUTED.search(frame.path)), None)


def rank_list(ranks: Iterable[int]) -> str:
    """Format ranks, such as `rank 3` or `ranks 0-2, 5`."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    spans = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    more = f" and {sum(map(len, runs[_MOST_SPANS:])):,} more" if runs[_MOST_SPANS:] else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans[:_MOST_SPANS])}{more}"


def place_of(frames: Sequence[Frame]) -> str | None:
    """Return `FILE:LINE` of the innermost frame in the user's code, or else outside torch."""
    outside_torch = (frame for frame in reversed(frames) if not re.search(r"[/\\]torch[/\\]", frame.path))
    frame = user_frame(frames) or next(outside_torch, None)
    return frame and f"{os.path.basename(frame.path)}:{frame.line}"


def read_entries(entries: Iterable[Mapping[str, Any]]) -> list[Collective]:
    """Convert the entries of torch's flight recorder. Raises LookupError, TypeError or ValueError for other data."""
    groups: dict[tuple[str, str], list[tuple[int, Collective]]] = {}
    for index, entry in enumerate(entries):
        backend, _, name = str(entry["profiling_name"]).rpartition(":")
        if entry.get("is_p2p") or name.startswith(("send", "recv")):
            continue
        group = entry.get("process_group") or [entry.get("pg_id", 0)]
        frames = [Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in entry.get("frames") or ()]
        collective = Collective(
            str(group[0]),
            backend,
            int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"]),
            name.replace("all_reduce_barrier", "barrier").lstrip("_"),
            _sizes(entry["input_sizes"]) if name in _SAME_SIZES_ON_ALL_RANKS else "",
            # gloo's entries stay `scheduled`, and NCCL's are retired some time after they have completed.
            is_pending=not entry.get("retired") and entry.get("state") != "completed",
            place=place_of(frames[::-1]),
        )
        earlier = groups.setdefault((collective.group, backend), [])
        if earlier and collective.number < earlier[-1][1].number:  # The group was destroyed, and its name used again.
            earlier.clear()
        earlier.append((index, collective))
    return [collective for _, collective in sorted(itertools.chain.from_iterable(groups.values()))]


def _sizes(shapes: Sequence[Sequence[int]]) -> str:
    """Count elements, since ranks may give the same data in different shapes."""
    total = 0
    for shape in shapes:
        elements = 1
        for length in shape:
            elements = min(elements * int(length), 1 << 63)
        total += elements
    return f"{total:,} element{'s' * (total != 1)}"
