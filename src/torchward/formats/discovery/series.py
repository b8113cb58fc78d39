"""Choose which series of names in a folder a job resumes from.

A series is the files whose names differ only in their numbers. A folder often holds several: `ckpt_10.pt`,
`ema_10.pt`, `val_preds_10.pt`, `best.pt`. Their contents decide where they can, and otherwise the series compete.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from torchward.formats.discovery import names
from torchward.formats.discovery.order import sort_newest_first
from torchward.formats.discovery.tree import FolderTree
from torchward.formats.result import CheckResult
from torchward.storage.locations import Entry

_EARLIER_COPY = "best|old|prev|previous|bak|backup"
_MAX_SAMPLES = 3
_MAX_COMPETING = 8  # The newest of each is verified.


class Fitness(IntEnum):
    """How fit a series is to resume from."""

    NONE = 0  # Predictions, an optimizer alone, or a file of which nothing suggests a checkpoint.
    DOUBTFUL = 1  # Bare tensors, or steps saved in a format that is used for any data.
    UNDECIDED = 2
    MODEL = 3
    MODEL_AND_OPTIMIZER = 4


@dataclass(eq=False)
class NameSeries:
    """The files or folders of one series, newest first. `is_numbered` means that their names count steps."""

    tree: FolderTree
    entries: list[Entry]
    is_numbered: bool

    @property
    def name(self) -> str:
        return self.entries[0].name

    @property
    def modified(self) -> float:
        return self.entries[0].modified

    @cached_property
    def subject(self) -> str:
        return names.subject_of(self.name)

    @cached_property
    def sample(self) -> CheckResult | None:
        """A quick look at the newest member that shows its contents, or None if none does."""
        results = (self.tree.peek(entry) for entry in self.entries[:_MAX_SAMPLES])
        return next((result for result in results if result and (result.verdict == "ok" or result.holds_model)), None)

    @property
    def states_step(self) -> bool:
        """Whether the contents record a step or an epoch."""
        return self.sample is not None and (self.sample.step, self.sample.epoch) != (None, None)

    @cached_property
    def fitness(self) -> Fitness:
        if names.is_own_name(self.name):  # A job's whole state, even with no model in it.
            return Fitness.MODEL_AND_OPTIMIZER
        holds = self.sample.holds if self.sample else None
        if holds in ("model+optimizer", "model"):
            return Fitness.MODEL if holds == "model" else Fitness.MODEL_AND_OPTIMIZER
        if holds == "optimizer" or names.holds_by_name(self.name):
            return Fitness.NONE
        if not self.tree.is_checkpoint(self.entries[0]):
            # A pickle, array or zip under any name. `step_10.npy` counts, and so does one that records its step.
            position = names.position_of(self.name)
            is_step_name = position is not None and position.is_labelled and not self.subject
            return Fitness.DOUBTFUL if self.states_step or (is_step_name and self.sample) else Fitness.NONE
        return Fitness.DOUBTFUL if holds == "data" else Fitness.UNDECIDED


def group_into_series(tree: FolderTree, entries: list[Entry]) -> list[NameSeries]:
    groups = defaultdict(list)
    for entry in entries:
        groups[names.series_of(entry.name.removesuffix(".pt") if names.is_own_name(entry.name) else entry.name)].append(
            entry
        )
    positions = Counter(names.position_of(entry.name) for entry in entries)

    def is_numbered(members: list[Entry]) -> bool:
        """A lone `D_10.pt` has a step if `G_10.pt` is there too. A lone `vit_224.pt` has none."""
        name, is_many = members[0].name, len(members) > 1
        if (position := names.position_of(name, in_series=is_many)) is None:
            return False
        return is_many or position.is_labelled or positions[position] > 1 or not names.subject_of(name)

    return [NameSeries(tree, members, is_numbered(members)) for members in groups.values()]


def choose(all_series: list[NameSeries], glob: str | None) -> list[list[Entry]]:
    """Return the checkpoints to try, in order. Several lists mean that several series compete."""
    if len(all_series) == 1 and not all_series[0].subject and names.has_torch_name(all_series[0].name):
        return [_by_time_if_need_be(all_series[0].tree, all_series[0].entries)]  # The usual case.
    fit = _fit_series(all_series, glob)
    # `best.pt` and `ckpt_old.pt` are copies of an earlier step, so they are only fallbacks.
    main = [series for series in fit if series.is_numbered or not names.has_word(_EARLIER_COPY, series.name)] or fit
    main = _most_complete(_without_starting_points(main))
    groups = list(filter(None, _by_subject(main) if glob is None else [main]))[:_MAX_COMPETING]
    chosen = set(main)
    fallbacks = [series for series in fit if series not in chosen]
    return [_in_order(group, fallbacks if len(groups) == 1 else []) for group in groups]


def _fit_series(all_series: list[NameSeries], glob: str | None) -> list[NameSeries]:
    """Keep the series that hold a model, or else those that come closest."""
    best = max((series.fitness for series in all_series), default=Fitness.NONE)
    if best == Fitness.NONE:  # Only a pattern can select these, and it must name them if they hold other data.
        is_named = glob is not None and bool(names.subject_of(glob))
        return [series for series in all_series if is_named or (glob and not names.holds_by_name(series.name))]
    return [
        series
        for series in all_series
        if series.fitness >= min(best, Fitness.MODEL)
        or (series.fitness == Fitness.UNDECIDED and (not series.subject or names.suggests_model(series.name)))
    ]


def _is_one_off(series: NameSeries) -> bool:
    """Whether this is a single file under a name of its own, such as `pretrained.pt`."""
    return bool(series.subject) and not series.is_numbered and not names.has_word("last|latest", series.name)


def _without_starting_points(candidates: list[NameSeries]) -> list[NameSeries]:
    """Drop single files that are older than the job's own checkpoints."""
    newest = max((series.modified for series in candidates if not _is_one_off(series)), default=None)
    return [series for series in candidates if newest is None or not _is_one_off(series) or series.modified > newest]


def _most_complete(candidates: list[NameSeries]) -> list[NameSeries]:
    """Drop a series that holds less than another one of the same run, such as exported weights."""
    own = [series for series in candidates if not _is_one_off(series)] or candidates
    best = max(own, key=lambda series: (series.fitness, series.modified), default=None)

    def stays(series: NameSeries) -> bool:
        if best is None or series.fitness >= best.fitness or (series.sample is None and not series.subject):
            return True
        if not series.is_numbered:
            return not series.subject and names.has_word("last|latest|checkpoint|ckpt", series.name)
        return len(series.entries) > 1 and series.entries[-1].modified > best.modified  # It is from a later run.

    return list(filter(stays, candidates))


def _by_subject(candidates: list[NameSeries]) -> list[list[NameSeries]]:
    """Group the series by the model that their names speak of. One that names none, as `last.pt`, fits any model."""
    has_own = not all(map(_is_one_off, candidates))
    one_offs = [series for series in candidates if _is_one_off(series)]
    groups, shared = defaultdict(list), []
    for series in candidates:
        # A single newer file that records its step is the job's own, which it overwrites.
        if (has_own and one_offs == [series] and series.states_step) or not (series.subject or series.is_numbered):
            shared.append(series)
        else:
            groups[series.subject].append(series)
    named = list(groups.values())
    if len(named) == 1 and not all(map(_is_one_off, named[0])):
        return [named[0] + shared]
    newest = max(candidates, key=lambda series: series.modified, default=None)
    is_settled = newest in shared and newest.sample is not None and newest.sample.verdict == "ok"
    return [shared] if is_settled else [*named, shared]


def _in_order(group: list[NameSeries], fallbacks: list[NameSeries]) -> list[Entry]:
    """Return a group's checkpoints, newest first, and then the fallbacks that are of the same model."""
    subjects = {"", *(series.subject for series in group)}
    needed = min(Fitness.MODEL, max(series.fitness for series in group))
    spare = [
        series
        for series in fallbacks
        if series.fitness >= needed and (series.subject in subjects or names.has_word(_EARLIER_COPY, series.name))
    ]
    overwritten = {series.entries[0] for series in group if _is_one_off(series)}
    first = sort_newest_first([entry for series in group for entry in series.entries], overwritten)
    first = _by_time_if_need_be(group[0].tree, first)
    return first + sort_newest_first([entry for series in spare for entry in series.entries])


def _by_time_if_need_be(tree: FolderTree, by_name: list[Entry]) -> list[Entry]:
    """Sort by time if the last file written records a later step than the first by name, as with scores and dates."""
    by_time = sorted(by_name, key=lambda entry: entry.modified, reverse=True)
    if by_time[0] is by_name[0] or not (first := tree.peek(by_name[0])) or not (last := tree.peek(by_time[0])):
        return by_name
    before, after = (first.step, last.step) if None not in (first.step, last.step) else (first.epoch, last.epoch)
    return by_time if before is not None and after is not None and after > before else by_name
