"""Which checkpoints to keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Retention:
    """The `last` few, which is all if None, and besides those every Nth step's and the best by a metric."""

    last: int | None = None
    every: int | None = None
    lowest: str | None = None
    highest: str | None = None

    @property
    def metric_names(self) -> list[str]:
        return [name for name in (self.lowest, self.highest) if name is not None]

    def relied_on(self, steps: Mapping[int, Metrics]) -> set[int]:
        """The steps that are kept in the place of others, and so have to be good before those others go."""
        kept = set(sorted(steps, reverse=True)[: self.last])
        for name, sign in ((self.lowest, 1), (self.highest, -1)):
            scores = [(sign * metrics[name], step) for step, metrics in steps.items() if name and name in metrics]
            if scores := [(score, step) for score, step in scores if not math.isnan(score)]:
                kept.add(min(scores)[1])
        return kept

    def surplus(self, steps: Mapping[int, Metrics]) -> set[int]:
        return {step for step in steps.keys() - self.relied_on(steps) if self.every is None or step % self.every}
