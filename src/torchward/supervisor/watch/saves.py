"""Forecast how many more checkpoints fit on a disk, from how earlier ones changed its free space.

Until its first deletion, a job that keeps its last N checkpoints looks like a job that keeps them all. So the
warning comes as late as is still useful, and only after the job has had time to delete.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from torchward.host.disks.room import series_of

_SAVES_AHEAD = 2
_COMMON_KEEP = 3  # Up to this many checkpoints, rotation is so likely that the warning waits for one more.
_LONG_RUN_DIVISOR, _MAX_AHEAD = 5, 100  # A long run is warned with a fifth of its checkpoints to go.

_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.02, 30.0  # How long the job gets to delete after a save.
_SAME_SAVE_SECONDS = 1.0
_MIN_CHANGE = 0.1  # Changes in free space below this fraction of a checkpoint are ignored.
_MAX_HISTORY = 1000


class Save(NamedTuple):
    path: str
    size: int
    began: float
    ended: float


class FreeSpaceLevel(NamedTuple):
    """The free space after checkpoint `number`, which has `size` bytes in total and `largest` in one file."""

    number: int
    time: float
    free: int
    size: int
    largest: int


@dataclass(frozen=True)
class DiskForecast:
    """With each of `kept` checkpoints, `seconds` apart, the disk lost `step` bytes. There is room for `fits` more.

    `size` is that of the last checkpoint. Any more of `step` is another writer's.
    """

    kept: int
    step: int
    seconds: float
    free: int
    fits: int
    size: int


class SaveHistory:
    """The saves to one disk. All files of one step (ranks, model, optimizer) count as one checkpoint.

    `undecided` means that a warning is due unless the job deletes something soon.
    """

    def __init__(self) -> None:
        self.last_path = ""
        self.undecided = False
        self._number = 0
        self._files: dict[str, Save] = {}
        self._patterns: dict[str, Save] = {}
        self._ended = self._pause = 0.0
        self._measured = False
        self._levels: deque[FreeSpaceLevel] = deque(maxlen=_MAX_HISTORY)

    @property
    def growing(self) -> bool:
        """Whether the last checkpoint reduced the free space."""
        return len(self._levels) > 1 and _grew(self._levels[-2], self._levels[-1])

    def add(self, save: Save) -> None:
        pattern = series_of(save.path)
        if not self._number or _is_next(self._patterns.get(pattern), save) or len(self._files) >= _MAX_HISTORY:
            self._number += 1
            self._files, self._patterns, self._pause = {}, {}, save.began - self._ended
        self._patterns.setdefault(pattern, save)
        self._files[save.path] = save
        self.last_path, self._ended, self._measured = save.path, save.ended, False

    def observe(self, free: int, now: float) -> DiskForecast | None:
        """Record the disk's free space, and return a forecast if it is time to warn."""
        if self._levels and self._levels[-1].number == self._number:
            earlier = self._levels.pop()
            if self._measured:  # Count deletions, but not the half-written next checkpoint.
                free = max(free, earlier.free)
        self._measured = True
        sizes = [save.size for save in self._files.values()]
        self._levels.append(FreeSpaceLevel(self._number, self._ended, free, sum(sizes), max(sizes, default=0)))
        levels = list(self._levels)
        forecast = _urgent_forecast(levels)
        settled = now - self._ended >= min(max(self._pause / 2, _MIN_WAIT_SECONDS), _MAX_WAIT_SECONDS)
        self.undecided = forecast is not None and not settled and not _urgent_forecast(levels[:-1])
        return None if self.undecided else forecast


def _urgent_forecast(levels: Sequence[FreeSpaceLevel]) -> DiskForecast | None:
    if len(levels) < 2 or not _grew(levels[-2], levels[-1]):
        return None
    steps = _regular_steps(levels)
    if len(steps) < 2 and len(levels) > 2:
        return None
    last, began = levels[-1], steps[-1].start
    step = _median([step.size for step in steps])
    if any(level.free < last.free + step / 2 for level in levels if level.number < began):
        return None  # The disk was this full before, and the job freed space.
    kept = 1 + sum(step.kept for step in steps)
    seconds = _median([step.seconds for step in steps])
    fits = max(0, int((last.free - max(step, last.largest)) // step) + 1)
    ahead = min(max(_SAVES_AHEAD, kept // _LONG_RUN_DIVISOR), _MAX_AHEAD) - (kept <= _COMMON_KEEP)
    return DiskForecast(kept, round(step), seconds, last.free, fits, last.size) if fits <= ahead else None


class _SpaceDrop(NamedTuple):
    """`kept` checkpoints from number `start` on each used up `size` bytes. One in every `period` was kept."""

    start: int
    kept: int
    period: float
    size: float
    seconds: float


def _regular_steps(levels: Sequence[FreeSpaceLevel]) -> list[_SpaceDrop]:
    """List the evenly spaced drops in free space since space was last freed, newest first."""
    steps: list[_SpaceDrop] = []
    anchor = levels[0]
    for before, after in pairwise(levels):
        if _grew(before, after):
            count = after.number - before.number
            period, seconds = (after.number - anchor.number) / count, (after.time - anchor.time) / count
            steps.append(_SpaceDrop(anchor.number, count, period, (before.free - after.free) / count, seconds))
            anchor = after
        elif after.free - before.free > _MIN_CHANGE * after.size:
            steps, anchor = [], after
    regular = []
    for step in reversed(steps):
        if not 0.5 <= step.period / steps[-1].period <= 2:
            break
        regular.append(step)
    return regular


def _grew(before: FreeSpaceLevel, after: FreeSpaceLevel) -> bool:
    return before.free - after.free > _MIN_CHANGE * after.size * (after.number - before.number)


def _is_next(earlier: Save | None, save: Save) -> bool:
    """Whether `save` belongs to the checkpoint after `earlier`, rather than to another rank of the same one."""
    if earlier is None:
        return False
    return save.began - earlier.ended > (_SAME_SAVE_SECONDS if save.path == earlier.path else 0)


def _median(values: list[float]) -> float:
    return sorted(values)[(len(values) - 1) // 2]
