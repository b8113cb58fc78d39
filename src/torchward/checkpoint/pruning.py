"""Removing the checkpoints that are no longer kept: only torchward's own, and only once those that stay are good."""

import logging
from dataclasses import dataclass
from typing import Any

from torchward.checkpoint import names, restoring
from torchward.checkpoint.distributed.ranks import Ranks
from torchward.checkpoint.names import Saved
from torchward.checkpoint.retention import Metrics, Retention
from torchward.findings import DamagedCheckpoint, Finding, printable
from torchward.formats.errors import CannotJudge, Fault
from torchward.formats.pickle.objects import as_dict
from torchward.formats.source import Source
from torchward.formats.zip.archive import read_saved
from torchward.storage import folders, locations

log = logging.getLogger("torchward")


@dataclass(frozen=True)
class _Plan:
    doubtful: list[Saved]
    surplus: list[Saved]


class Pruner:
    """Rank 0 remembers what it has learnt of each checkpoint, for as long as its sizes and times stay the same."""

    def __init__(self, folder: str, retention: Retention) -> None:
        self._folder = folder
        self._retention = retention
        self._metrics: dict[Saved, Metrics | None] = {}
        self._unseen_metrics = set(retention.metric_names)
        self._verified: dict[str, frozenset[locations.Entry]] = {}

    def trust(self, saved: Saved) -> None:
        """Note that a checkpoint has just been written or verified."""
        if self._retention.last is not None:
            self._verified[saved.path] = _files(saved)

    def prune(self, path: str, step: int, metrics: Metrics, ranks: Ranks) -> None:
        """Call on every rank once `path` is durable. A failure here loses nothing, so it does not stop the job."""
        if self._retention.last is None:
            return
        try:
            ranks.first(lambda: self._note_own(path, metrics))
            while (plan := ranks.first(lambda: self._plan(path, step))).doubtful:
                for saved in plan.doubtful:
                    self._examine(saved, ranks)
            ranks.first(lambda: self._remove(plan.surplus))
        except OSError as error:
            if ranks.rank == 0:
                log.warning("torchward: %s", printable(f"older checkpoints were not pruned: {error}"))

    def _note_own(self, path: str, metrics: Metrics) -> None:
        for saved in names.newest_first(self._folder):  # A store's listing may give finer times than its objects do.
            if saved.path == path:
                self._metrics[saved] = metrics
                self.trust(saved)

    def _plan(self, path: str, step: int) -> _Plan:
        """A later step than the one just saved is another run's, or from before a rollback, and is left alone."""
        found = [saved for saved in names.newest_first(self._folder) if saved.step <= step]
        found = [saved for saved in found if saved in self._metrics or not restoring.is_unfinished(saved, remove=True)]
        self._metrics = {saved: self._metrics[saved] if saved in self._metrics else _metrics(saved) for saved in found}
        own = {saved: metrics for saved, metrics in self._metrics.items() if metrics is not None}
        steps = {saved.step: metrics for saved, metrics in reversed(own.items())}
        self._note_missing_metrics(steps)
        relied_on, dropped = self._retention.relied_on(steps), self._retention.surplus(steps)
        surplus = [saved for saved in own if saved.step in dropped or (saved.step == step and saved.path != path)]
        needed = [saved for saved in own if surplus and saved.step in relied_on and saved not in surplus]
        unreadable = [saved for saved in found if saved not in own]
        return _Plan(
            [saved for saved in needed + unreadable if self._verified.get(saved.path) != _files(saved)], surplus
        )

    def _note_missing_metrics(self, steps: dict[int, Metrics]) -> None:
        """A mistyped name would otherwise cost the best checkpoint without a word."""
        if self._retention.surplus(steps):
            for name in sorted(self._unseen_metrics.difference(*steps.values())):
                log.warning("torchward: no checkpoint has a metric %r yet, so none is kept as the best by it", name)
            self._unseen_metrics.clear()

    def _examine(self, saved: Saved, ranks: Ranks) -> None:
        try:
            restoring.verify(saved, ranks)
        except DamagedCheckpoint as error:
            findings = error.findings
            ranks.first(lambda: self._disown(saved, findings))
        else:
            ranks.first(lambda: self.trust(saved))

    def _disown(self, saved: Saved, findings: list[Finding]) -> None:
        if not restoring.set_aside(saved, findings):
            self._metrics[saved] = None
            self.trust(saved)

    def _remove(self, surplus: list[Saved]) -> None:
        for saved in reversed(surplus):
            folders.remove(saved.path)
            self._verified.pop(saved.path, None)


def _files(saved: Saved) -> frozenset[locations.Entry]:
    return frozenset(locations.entries(saved.path) if saved.entry.is_folder else [saved.entry])


def _metrics(saved: Saved) -> Metrics | None:
    """None unless torchward saved it under this name. No tensor is read."""
    try:
        header = _folder_header(saved.path) if saved.entry.is_folder else _file_header(saved.path)
    except (FileNotFoundError, Fault, CannotJudge, DamagedCheckpoint, ValueError):
        return None
    if not names.is_header(header) or header.get("step") != saved.step:
        return None
    return {name: value for name, value in header["metrics"].items() if isinstance(value, float)}


def _file_header(path: str) -> dict[str, Any]:
    with locations.open_read(path) as file:
        header = as_dict(as_dict(read_saved(Source(file))).get(names.KEY))
    return header | {"metrics": as_dict(header.get("metrics"))}


def _folder_header(path: str) -> Any:
    from torchward.checkpoint.distributed.shard_loading import ShardedCheckpoint

    with locations.open_read(locations.join(path, names.INDEX)) as file:
        if not names.matches_trailer(file.read()):
            return None
    with ShardedCheckpoint(path) as checkpoint:
        return checkpoint.record(0)[names.KEY]
