"""Removing old checkpoints: only torchward's own, and only after those that stay have been verified."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchward.checkpoint import layout, reading
from torchward.checkpoint.distributed.ranks import RankGroup
from torchward.checkpoint.layout import StoredStep
from torchward.checkpoint.notices import notify
from torchward.findings import DamagedCheckpoint, Finding
from torchward.host.disks.file_systems import file_system_of
from torchward.storage import buckets, folders, locations


@dataclass(frozen=True)
class StepSummary:
    """What pruning needs to know of a checkpoint. `finite` is None for one of torchward 0.1, which did not check."""

    metrics: Mapping[str, float]
    finite: bool | None = True


@dataclass(frozen=True)
class Retention:
    """Which checkpoints to keep. The newest one with finite parameters is always kept.

    Attributes:
        last: Number of recent checkpoints to keep. `None` keeps all.
        every: Also keep each step that is a multiple of this.
        lowest: Also keep the checkpoint with the lowest value of this metric.
        highest: Also keep the checkpoint with the highest value of this metric.
    """

    last: int | None = None
    every: int | None = None
    lowest: str | None = None
    highest: str | None = None

    @property
    def metric_names(self) -> list[str]:
        return [name for name in (self.lowest, self.highest) if name is not None]

    def relied_on(self, steps: Mapping[int, StepSummary]) -> set[int]:
        """Return the steps that are kept in place of others. They must be verified before the others are removed."""
        kept = set(sorted(steps, reverse=True)[: self.last])
        finite = [step for step, summary in steps.items() if summary.finite]
        kept.update([max(finite)] if finite else (step for step, summary in steps.items() if summary.finite is None))
        for name, sign in ((self.lowest, 1), (self.highest, -1)):
            scores = [(sign * summary.metrics.get(name or "", math.nan), step) for step, summary in steps.items()]
            if scores := [(score, step) for score, step in scores if name and not math.isnan(score)]:
                kept.add(min(scores)[1])
        return kept

    def surplus(self, steps: Mapping[int, StepSummary]) -> set[int]:
        return {step for step in steps.keys() - self.relied_on(steps) if self.every is None or step % self.every}


@dataclass(frozen=True)
class _PruningPlan:
    to_verify: list[StoredStep]
    to_remove: list[StoredStep]


class Pruner:
    """Prunes one folder, from rank 0's memory of it.

    The folder is listed once for each time that it is locked, and again when a checkpoint that matters to a plan is
    not as it was. Summaries and verdicts are remembered until a file's size or time changes.
    """

    def __init__(self, folder: str, retention: Retention) -> None:
        self._folder = folder
        self._retention = retention
        self._summaries: dict[StoredStep, StepSummary | None] = {}  # None for one that is not ours to remove.
        self._unseen_metrics = set(retention.metric_names)
        self._verified: dict[str, frozenset[locations.Entry]] = {}
        self._candidates: dict[StoredStep, frozenset[locations.Entry]] | None = None
        """Those that may still be removed or relied on, with their files. None if the folder has to be listed."""
        self._last_step, self._first_later_step = 0, math.inf
        self._may_delete = True

    def forget_listing(self) -> None:
        self._candidates = None

    def mark_verified(self, stored: StoredStep) -> None:
        if self._retention.last is not None:
            self._verified[stored.path] = _files(stored)

    def prune(self, path: str, step: int, summary: StepSummary, ranks: RankGroup) -> None:
        """Call this on every rank once `path` is durable. A failure loses nothing, so it is only reported."""
        if self._retention.last is None:
            return
        try:
            plan = ranks.on_first(lambda: self._plan_after_save(path, step, summary))
            while plan.to_verify:
                for stored in plan.to_verify:
                    self._verify(stored, ranks)
                plan = ranks.on_first(lambda: self._plan(path, step))
            ranks.on_first(partial(self._remove, plan.to_remove))
        except OSError as error:
            self.forget_listing()
            if ranks.rank == 0:
                notify(f"older checkpoints were not pruned: {error}")

    def _plan_after_save(self, path: str, step: int, summary: StepSummary) -> _PruningPlan:
        if not self._may_delete:
            return _PruningPlan([], [])
        if self._retention.last == 1 and (system := file_system_of(self._folder)).uploads_later:
            self._retention = replace(self._retention, last=2)
            notify(f"keeping 2 checkpoints, not 1: {system.name} may upload a file some time after it is saved")
        saved = StoredStep(step, locations.entry(path))
        self._summaries[saved] = summary
        self.mark_verified(saved)
        if self._candidates is None or not self._last_step <= step < self._first_later_step:
            self.forget_listing()
        else:
            others = {stored: files for stored, files in self._candidates.items() if stored.path != path}
            self._candidates = {saved: self._verified[path], **others}
        self._last_step = step
        return self._plan(path, step)

    def _plan(self, path: str, step: int) -> _PruningPlan:
        if self._candidates is None or any(_files(stored) != files for stored, files in self._candidates.items()):
            found = self._list(step)
        else:
            found = list(self._candidates)
        own = {stored: summary for stored in found if (summary := self._summaries[stored]) is not None}
        steps = {stored.step: summary for stored, summary in reversed(own.items())}
        relied_on, surplus = self._retention.relied_on(steps), self._retention.surplus(steps)
        if surplus:
            self._warn_about_unseen_metrics(steps)
        to_remove = [
            stored for stored in own if stored.step in surplus or (stored.step == step and stored.path != path)
        ]
        kept = {stored: _files(stored) for stored in own if stored.step in relied_on}
        needed = [stored for stored in kept if to_remove and stored not in to_remove]
        unreadable = [stored for stored in found if stored not in own]
        files = kept | {stored: _files(stored) for stored in unreadable}
        to_verify = [stored for stored in needed + unreadable if self._verified.get(stored.path) != files[stored]]
        self._candidates = None if to_verify else {each: kept[each] for each in kept if each not in to_remove}
        return _PruningPlan(to_verify, to_remove)

    def _list(self, step: int) -> list[StoredStep]:
        """A step later than the one just saved belongs to another run, or precedes a rollback, and is left alone."""
        known, listed = self._summaries, layout.list_steps(self._folder)
        self._first_later_step = min((stored.step for stored in listed if stored.step > step), default=math.inf)
        found = [stored for stored in listed if stored.step <= step]
        found = [stored for stored in found if stored in known or not reading.is_unfinished(stored, remove=True)]
        self._summaries = {stored: known[stored] if stored in known else read_summary(stored) for stored in found}
        return found

    def _warn_about_unseen_metrics(self, steps: Mapping[int, StepSummary]) -> None:
        """A mistyped name would otherwise cost the best checkpoint without any message."""
        for name in sorted(self._unseen_metrics.difference(*(summary.metrics for summary in steps.values()))):
            notify(f"no checkpoint has a metric {name!r} yet, so none is kept as the best by it")
        self._unseen_metrics.clear()

    def _verify(self, stored: StoredStep, ranks: RankGroup) -> None:
        try:
            reading.verify(stored.entry, ranks)
        except DamagedCheckpoint as error:
            findings = error.findings
            ranks.on_first(lambda: self._set_aside(stored, findings))
        else:
            ranks.on_first(lambda: self.mark_verified(stored))

    def _set_aside(self, stored: StoredStep, findings: list[Finding]) -> None:
        reading.set_aside(stored, findings)
        self._summaries[stored] = None  # If it is still there, do not count it or verify it again.
        self.mark_verified(stored)

    def _remove(self, surplus: list[StoredStep]) -> None:
        for stored in reversed(surplus):
            try:
                folders.remove(stored.path)
            except PermissionError:
                if not buckets.lacks_rename(self._folder):
                    raise
                self._may_delete = False
                notify(f"no checkpoint is pruned: the mount of {self._folder} does not allow deleting files")
                return
            self._verified.pop(stored.path, None)
            self._summaries.pop(stored, None)


def read_summary(stored: StoredStep) -> StepSummary | None:
    """Return None unless `Checkpoints` saved this checkpoint under this name. No tensor is read."""
    header: Any = reading.read_header(stored.entry)
    if not layout.is_known_header(header) or header.get("step") != stored.step:
        return None
    metrics = {name: value for name, value in header["metrics"].items() if isinstance(value, float)}
    return StepSummary(metrics, header.get("finite"))


def _files(stored: StoredStep) -> frozenset[locations.Entry]:
    """Return the sizes and times of a checkpoint's files as they are now, or nothing if it has gone."""
    try:
        return frozenset(locations.entries(stored.path) if stored.entry.is_folder else [locations.entry(stored.path)])
    except FileNotFoundError:
        return frozenset()
