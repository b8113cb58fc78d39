"""The geometry of the HTML page's plots. Positions are percentages from the top left, so plots can be resized."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from torchward.record import gauges
from torchward.render.report import run_summary
from torchward.render.report.job import Job
from torchward.render.report.run_summary import ResourceUsage

_HEADROOM = 1.12
_OFF_SCALE = 0.15  # Below this fraction of its limit a curve would look flat, so the limit is not drawn.
_MARK_GAP = 1.5  # Marks of one kind that are closer than this are drawn as the last of them.
_MAX_TIME_TICKS = 5
_TIME_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
_DAY = 86400
_OUTLIVE_THE_JOB = (gauges.DISK, gauges.INODES)


class AxisTick(NamedTuple):
    position: float
    label: str


class PlotMark(NamedTuple):
    """`kind` is `checkpoint`, `warning`, `restart` or `failure`."""

    position: float
    kind: str
    label: str


@dataclass(frozen=True)
class Plot:
    """`line` and `area` are SVG paths. `limit` is None where the limit is far off the scale."""

    resource: ResourceUsage
    line: str
    area: str
    limit: AxisTick | None
    levels: list[AxisTick]


def plot(run: Job, resource: ResourceUsage) -> Plot:
    peak = resource.peak
    on_scale = peak.share >= _OFF_SCALE
    top = max(peak) * _HEADROOM if on_scale else max(peak.used, 1) * 1.45

    def height(amount: float) -> float:
        return round(100 - 100 * amount / top, 2)

    starts = (
        [] if resource.kind in _OUTLIVE_THE_JOB else [e["time"] - run.started for e in run.of_kind("attempt-started")]
    )
    line = area = ""
    for _, readings in groupby(resource.readings, key=lambda pair: bisect_right(starts, pair[0])):
        points = [(_x_position(run, time), height(reading.used)) for time, reading in readings]
        if resource.kind in _OUTLIVE_THE_JOB:
            points = list(_stepped(points))
        path = "M" + "L".join(f"{x:g} {y:g}" for x, y in (points * 2 if len(points) == 1 else points))
        line += path
        area += f"{path}V100H{points[0][0]:g}Z"
    step = _round_step(top / 4)
    ceiling = 0.88 * peak.limit if on_scale else 0.92 * top
    levels = [step * number for number in range(1, 5) if step * number < ceiling and (peak.used or on_scale)]
    return Plot(
        resource,
        line,
        area,
        AxisTick(height(peak.limit), resource.amount(peak.limit)) if on_scale else None,
        [
            AxisTick(100, "0"),
            *(AxisTick(height(level), resource.amount(level).replace(".0 ", " ")) for level in levels),
        ],
    )


def time_ticks(run: Job) -> list[AxisTick]:
    seconds = run.ended - run.started
    least = seconds / _MAX_TIME_TICKS
    step = next((step for step in _TIME_STEPS if step >= least), None) or math.ceil(least / _DAY) * _DAY
    return [AxisTick(_x_position(run, time), _time_label(time)) for time in range(0, int(seconds * 0.97) + 1, step)]


def marks(run: Job) -> list[PlotMark]:
    found = [
        PlotMark(
            _x_position(run, save["time"] - run.started), "checkpoint", f"Saved {run_summary.save_text(run, save)}"
        )
        for save in run.of_kind("checkpoint")
    ]
    started = False
    for seconds, kind, tone, text in run_summary.timeline(run):
        if kind == "attempt-started":
            found += [PlotMark(_x_position(run, seconds), "restart", text)] if started else []
            started = True
        elif tone in ("error", "warning"):
            failed = kind in ("attempt-ended", "save-failed", "cut-off") and tone == "error"
            found.append(PlotMark(_x_position(run, seconds), "failure" if failed else "warning", text))
    spaced = []
    latest: dict[str, float] = {}
    for mark in reversed(found):
        if latest.get(mark.kind, math.inf) - mark.position >= _MARK_GAP:
            spaced.append(mark)
            latest[mark.kind] = mark.position
    return spaced[::-1]


def _x_position(run: Job, seconds: float) -> float:
    return round(100 * seconds / (run.ended - run.started or 1), 2)


def _stepped(points: list[tuple[float, float]]) -> Iterator[tuple[float, float]]:
    """Draw steps, because disk usage stays constant between saves and after the last one."""
    level = points[0][1]
    for x, y in points:
        if y != level:
            yield x, level
        yield x, (level := y)
    yield 100, level


def _round_step(least: float) -> int:
    power = 10 ** math.floor(math.log10(max(least, 1)))
    return int(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least))


def _time_label(seconds: int) -> str:
    if not seconds:
        return "0"
    length, unit = next(pair for pair in ((_DAY, "d"), (3600, "h"), (60, "min"), (1, "s")) if seconds % pair[0] == 0)
    return f"{seconds // length} {unit}"
