"""Telling a leak from growth that will stop.

No measurement can: a cache that is filling looks like a leak until it is full. So growth counts only once it is steady,
still going on, and has taken most of the room that there was. The briefer it has been, the more it must have taken.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torchward.record.bounds import thinned

_SPANS = 6
_LEAST_RISE, _LEAST_LAST_RISE = 0.35, 0.6  # Of each span's floor, as parts of the mean rise.
_MOST_POINTS = 600


class Proof(NamedTuple):
    """Growth is a leak once it has gone on for `seconds`, and taken `share` of the room that there was."""

    seconds: float
    share: float


class Point(NamedTuple):
    time: float
    low: int
    high: int


@dataclass(frozen=True)
class Growth:
    since: Point
    seconds: float
    per_second: float
    seconds_left: float


class History:
    """One gauge over an attempt, in bounded memory."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._lowest = float("inf")
        self._highest = float("-inf")
        self._at_new_high = False

    def add(self, time: float, used: int) -> None:
        self._at_new_high = used > self._highest
        self._lowest, self._highest = min(self._lowest, used), max(self._highest, used)
        self.points.append(Point(time, used, used))
        if len(self.points) > _MOST_POINTS:
            self.points = thinned(self.points, lambda point: point.time, _merged)

    def rise_since(self, time: float) -> int:
        return self.points[-1].high - self._at(time).low

    def leak(self, limit: int, proofs: Sequence[Proof]) -> Growth | None:
        now = self.points[-1]
        room = limit - now.high
        if not self._at_new_high or room <= 0:
            return None
        for proof in proofs:
            ceiling = limit - room / (1 - proof.share)  # The growth must have begun below this.
            if self._lowest > ceiling or now.time - self.points[0].time < proof.seconds:
                continue
            began = next(point for point in reversed(self.points) if point.low <= ceiling)
            seconds = max(now.time - began.time, proof.seconds)
            for start in (self._at(now.time - seconds), self._at(now.time - 2 * seconds)):
                if start.low <= ceiling and (rate := _steady_rate([p for p in self.points if p.time >= start.time])):
                    return Growth(start, now.time - start.time, rate, room / rate)
        return None

    def _at(self, time: float) -> Point:
        return self.points[max(0, bisect_right(self.points, time, key=lambda point: point.time) - 1)]


def _steady_rate(points: list[Point]) -> float | None:
    """How fast the floor rises, if it does so in every span and is not slowing. A sawtooth's floor is flat."""
    start, width = points[0].time, (points[-1].time - points[0].time) / _SPANS
    floors: dict[int, int] = {}
    for point in points:
        span = min(int((point.time - start) / width), _SPANS - 1)
        floors[span] = min(point.low, floors.get(span, point.low))
    if len(floors) < _SPANS:
        return None
    rises = [later - earlier for earlier, later in pairwise(floors.values())]
    mean = sum(rises) / len(rises)
    still_rising = points[-1].high - floors[_SPANS - 1] >= _LEAST_RISE * mean
    steady = mean > 0 and min(rises) >= _LEAST_RISE * mean and rises[-1] >= _LEAST_LAST_RISE * mean
    return mean / width if steady and still_rising else None


def _merged(points: Sequence[Point]) -> Point:
    return Point(points[0].time, min(point.low for point in points), max(point.high for point in points))
