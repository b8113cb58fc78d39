"""Distinguish a leak from growth that will stop.

A cache that is filling looks like a leak until it is full. So growth counts only if it is steady, continues, and has
used most of the free room. The shorter the growth has lasted, the more of the room it must have used.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torchward.record.limits import downsample

_SPANS = 6
_MIN_RISE, _MIN_LAST_RISE = 0.35, 0.6  # The rise of each span's low, as a fraction of the mean rise.
_MAX_POINTS = 600


class LeakThreshold(NamedTuple):
    """Growth is a leak once it has lasted `seconds` and used `share` of the free room."""

    seconds: float
    share: float


class GaugePoint(NamedTuple):
    time: float
    low: int
    high: int


@dataclass(frozen=True)
class SteadyGrowth:
    since: GaugePoint
    seconds: float
    per_second: float
    seconds_left: float


class GaugeHistory:
    """The readings of one gauge during an attempt, in bounded memory."""

    def __init__(self) -> None:
        self.points: list[GaugePoint] = []
        self._lowest = float("inf")
        self._highest = float("-inf")
        self._at_new_high = False

    def add(self, time: float, used: int) -> None:
        self._at_new_high = used > self._highest
        self._lowest, self._highest = min(self._lowest, used), max(self._highest, used)
        self.points.append(GaugePoint(time, used, used))
        if len(self.points) > _MAX_POINTS:
            self.points = downsample(self.points, lambda point: point.time, _merged)

    def rise_since(self, time: float) -> int:
        return self.points[-1].high - self._at(time).low

    def leak(self, limit: int, thresholds: Sequence[LeakThreshold]) -> SteadyGrowth | None:
        now = self.points[-1]
        room = limit - now.high
        if not self._at_new_high or room <= 0:
            return None
        for threshold in thresholds:
            ceiling = limit - room / (1 - threshold.share)  # The growth must have begun below this.
            if self._lowest > ceiling or now.time - self.points[0].time < threshold.seconds:
                continue
            began = next(point for point in reversed(self.points) if point.low <= ceiling)
            seconds = max(now.time - began.time, threshold.seconds)
            for start in (self._at(now.time - seconds), self._at(now.time - 2 * seconds)):
                if start.low <= ceiling and (rate := _steady_rate([p for p in self.points if p.time >= start.time])):
                    return SteadyGrowth(start, now.time - start.time, rate, room / rate)
        return None

    def _at(self, time: float) -> GaugePoint:
        return self.points[max(0, bisect_right(self.points, time, key=lambda point: point.time) - 1)]


def _steady_rate(points: list[GaugePoint]) -> float | None:
    """Return how fast the lows rise, if they rise in every span without slowing. A sawtooth has flat lows."""
    start, width = points[0].time, (points[-1].time - points[0].time) / _SPANS
    floors: dict[int, int] = {}
    for point in points:
        span = min(int((point.time - start) / width), _SPANS - 1)
        floors[span] = min(point.low, floors.get(span, point.low))
    if len(floors) < _SPANS:
        return None
    rises = [later - earlier for earlier, later in pairwise(floors.values())]
    mean = sum(rises) / len(rises)
    still_rising = points[-1].high - floors[_SPANS - 1] >= _MIN_RISE * mean
    steady = mean > 0 and min(rises) >= _MIN_RISE * mean and rises[-1] >= _MIN_LAST_RISE * mean
    return mean / width if steady and still_rising else None


def _merged(points: Sequence[GaugePoint]) -> GaugePoint:
    return GaugePoint(points[0].time, min(point.low for point in points), max(point.high for point in points))
