"""What is known of one rank when a job has stalled or failed."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchward.diagnosis.events import Frame

Ending = Literal["finished", "failed", "killed", "stopped", "silent"]
"""`stopped` was asked to stop. `silent` is on a node that no longer reports."""

_MOST_SPANS = 8
_DISTRIBUTED = re.compile(r"torch[/\\]distributed[/\\]distributed_c10d\.py")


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
        count: How many calls it had made in the default process group when it ended.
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
    count: int | None = None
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
