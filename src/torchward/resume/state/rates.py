"""Letting a new `--lr` take effect under `--accept-changes`, although a scheduler has changed the old one."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from torchward.resume.state.scan import Baseline

_Watched = list[tuple[str, Any, list[str] | None]]


def capture(watched: _Watched, baseline: Baseline) -> dict[tuple[str, int], float]:
    """Return each learning rate as a multiple of the one that the set-up gave."""
    return {key: group["lr"] / initial for key, group, initial in _groups(watched, baseline)}


def rescale(watched: _Watched, baseline: Baseline, factors: dict[tuple[str, int], float]) -> None:
    for key, group, initial in _groups(watched, baseline):
        if key in factors and not math.isclose(group["lr"], initial * factors[key]):
            group["lr"] = initial * factors[key]


def _groups(watched: _Watched, baseline: Baseline) -> Iterator[tuple[tuple[str, int], dict[str, Any], float]]:
    for name, optimizer, _ in watched:
        for index, group in enumerate(optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()):
            record = baseline.find(group)
            slots = (record and record.slots) or {}
            initial = slots.get(("initial_lr",), slots.get(("lr",)))
            if isinstance(initial, float) and initial and isinstance(group.get("lr"), float):
                yield (name, index), group, initial
