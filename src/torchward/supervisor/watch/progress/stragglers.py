"""Finds a rank that keeps the others waiting, from samples that all ranks take at the same moments.

A rank that has entered fewer collectives than most is being waited for, so the share of such samples is its cost.
Two tests keep noise out. Time in which the rank was only waiting for a core is not held against it, and it must
spend its time differently from the others, which a clock that is wrong cannot bring about.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torchward import causes
from torchward.diagnosis.ranks.state import RankState
from torchward.findings import Evidence, Finding
from torchward.record import events

WINDOW = 800
"""The number of samples that are kept of each rank."""

_LEAST_COST = 0.2
_MORE_COMPUTE, _MORE_STEPS = 1.5, 5
_STANDARD_ERRORS = 4.0
_WARM_UP_STEPS, _FEWEST_STEPS, _FEWEST_SAMPLES = 5, 30, 40
_WINDOWS = (WINDOW, 400, 200, 100, 50)  # The short ones find a rank that has only just become slow.

_Situate = Callable[[str], causes.Situation]


class Sample(NamedTuple):
    """An `events.RankSample`, with the `running` and `delayed` of its second."""

    tick: int
    late: float
    step: int
    place: str
    doing: str
    counts: dict[str, int]
    running: float
    delayed: float

    @property
    def round(self) -> int:
        """The step, or in a job without backward passes, the number of collectives."""
        return self.step or sum(self.counts.values())


class _Moment(NamedTuple):
    """One rank's sample, and that of a typical other rank at the same tick."""

    own: Sample
    other: Sample
    is_behind: bool
    is_ahead: bool


def find(
    samples: Mapping[int, Sequence[Sample]], states: Mapping[int, RankState], situation: _Situate
) -> Iterator[tuple[int, Finding]]:
    """Yield each straggler's rank, with a warning. `situation` takes the message."""
    for rank, moments in _compare(samples, states).items():
        steady = _without_pauses(moments)
        if window := next((steady[-size:] for size in _WINDOWS if _is_straggler(steady[-size:])), None):
            yield rank, _describe(states[rank], window, situation)


def _compare(samples: Mapping[int, Sequence[Sample]], states: Mapping[int, RankState]) -> dict[int, list[_Moment]]:
    by_tick: dict[int, dict[int, Sample]] = {}
    for rank, taken in samples.items():
        for sample in taken:
            if sample.round > _WARM_UP_STEPS and rank in states:
                by_tick.setdefault(sample.tick, {})[rank] = sample
    moments: dict[int, list[_Moment]] = {}
    # Samples that were taken at different times of a step say nothing of who is behind.
    tolerance = max((_step_seconds(own) for own in samples.values() if own), default=0.0) / 10
    for _, at in sorted(by_tick.items()):
        groups: dict[str, list[int]] = {}
        for rank, sample in at.items():
            for group in sample.counts:
                groups.setdefault(group, []).append(rank)
        found: dict[int, _Moment] = {}
        for group, ranks in groups.items():
            ranks.sort(key=lambda rank: at[rank].counts[group])
            middle = len(ranks) // 2
            for rank in ranks if len(ranks) > 1 else ():
                own, other = at[rank], at[ranks[middle - (ranks[middle] == rank)]]
                lead = own.counts[group] - other.counts[group]
                if abs(own.late - other.late) <= tolerance and (rank not in found or lead < 0):
                    found[rank] = _Moment(own, other, lead < 0 and own.doing != "collective", lead > 0)
        for rank, moment in found.items():
            moments.setdefault(rank, []).append(moment)
    return moments


def _without_pauses(moments: list[_Moment]) -> list[_Moment]:
    """Leave out rare long steps, in which one rank may validate or save."""
    lengths = Counter(moment.own.round for moment in moments)
    longest = 3 * statistics.median(lengths.values()) + 2
    long = {step for step, length in lengths.items() if length > longest}
    is_rare = len(long) * 8 < max(lengths) - min(lengths)
    return [moment for moment in moments if not (is_rare and moment.own.round in long)]


def _is_straggler(moments: Sequence[_Moment]) -> bool:
    if len(moments) < _FEWEST_SAMPLES or len({moment.own.round for moment in moments}) < _FEWEST_STEPS:
        return False
    own, other = [moment.own for moment in moments], [moment.other for moment in moments]
    steps, other_steps = (len({sample.step for sample in side[-len(side) // 3 :]}) for side in (own, other))
    if steps > _MORE_STEPS * other_steps:  # The others have run out of data, as in DDP's `join`, or do not train.
        return False
    running, other_running = (statistics.fmean(sample.running for sample in side) for side in (own, other))
    delayed, other_delayed = (statistics.fmean(sample.delayed for sample in side) for side in (own, other))
    computes_more = running > _MORE_COMPUTE * other_running > 0
    # On a busy machine, a rank that has more to compute also waits for a core for longer.
    delay = max(0.0, delayed - other_delayed * (running / other_running if computes_more else 1))
    lags = [moment.is_behind - moment.is_ahead - delay for moment in moments]
    third = len(lags) // 3
    thirds = (lags[:third], lags[third:-third], lags[-third:])
    if not _is_positive(lags) or min(map(statistics.fmean, thirds)) < _LEAST_COST * (1 - delay):
        return False
    meets = any(moment.own.counts == moment.other.counts for moment in moments)  # Sends and receives count too.
    return meets and (computes_more or bool(_places(moments)))


def _is_positive(values: Sequence[float]) -> bool:
    return statistics.fmean(values) > _STANDARD_ERRORS * statistics.pstdev(values) / math.sqrt(len(values))


def _places(moments: Sequence[_Moment]) -> list[tuple[str, str]]:
    """Return the `place` and `doing` at which the rank clearly spends more time than the others, the most first."""
    extra = Counter((moment.own.place, moment.own.doing) for moment in moments if moment.own.doing != "collective")
    extra.subtract((moment.other.place, moment.other.doing) for moment in moments)
    keys = [key for key, number in extra.most_common(3) if number > 0]
    more = [((own.place, own.doing) in keys) - ((other.place, other.doing) in keys) for own, other, *_ in moments]
    return keys if _is_positive(more) else []


def _step_seconds(samples: Sequence[Sample]) -> float:
    first, last = samples[len(samples) // 2], samples[-1]
    return (last.tick - first.tick) * events.TICK_SECONDS / max(1, last.round - first.round)


def _describe(state: RankState, moments: Sequence[_Moment], situation: _Situate) -> Finding:
    share = statistics.fmean(moment.is_behind for moment in moments)
    first, last = moments[0].own, moments[-1].own
    seconds = _step_seconds([moment.own for moment in moments])
    place, doing = next(iter(_places(moments)), ("", "compute"))
    what = "loading data" if doing == "data" else "compute"
    unit = "step" if last.step else "collective"
    summary = (
        f"Rank {state.rank} on {state.host} keeps the others waiting for {share:.0%} of the time, about "
        f"{share * seconds * 1000:,.0f} ms of each {seconds * 1000:,.0f} ms {unit}. "
        f"The time goes to {what}{f', mostly at {place}' if place else ''}."
    )
    behind = sum(moment.is_behind for moment in moments)
    proof = f"behind in {behind} of {len(moments)} samples, in {unit}s {first.round:,} to {last.round:,}"
    return causes.finding(
        "straggler",
        summary,
        confidence="likely",
        severity="warning",
        situation=situation(what),
        evidence=[Evidence("collectives", proof, rank=state.rank)],
    )
