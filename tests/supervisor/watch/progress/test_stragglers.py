"""Simulated ranks. tests/supervisor/test_ranks.py has real ones."""

import random

import pytest

from torchward.causes import Situation
from torchward.diagnosis.ranks.state import RankState
from torchward.supervisor.watch.progress.stragglers import Sample, find


def stragglers(work, *, steps=100, delayed=(0, 0, 0), clocks=(0, 0, 0), last_steps=(999, 999, 999), seed=0):
    """`work(rank, step)` gives the ticks that a rank takes before the step's collective, give or take 30%."""
    generator, samples, start = random.Random(seed), {rank: [] for rank in range(3)}, 0
    for step in range(1, steps):
        lengths = [work(rank, step) * generator.uniform(0.7, 1.3) for rank in samples]
        for rank, length in enumerate(lengths):
            for tick in range(start, start + int(max(lengths)) + 2):
                place = ("t.py:1", "compute") if tick - start < length else ("t.py:2", "collective")
                count = {"0": step + (place[1] == "collective")}
                own_step = min(step, last_steps[rank])
                samples[rank].append(Sample(tick + clocks[rank], 0.0, own_step, *place, count, 0.3, delayed[rank]))
        start += int(max(lengths)) + 2
    states = {rank: RankState(rank, host="node") for rank in samples}
    return [rank for rank, _ in find(samples, states, lambda message: Situation())]


def test_a_rank_that_is_slow_from_the_start_or_from_later_on_is_found():
    assert stragglers(lambda rank, step: 6 if rank == 1 else 3) == [1]
    assert stragglers(lambda rank, step: 6 if rank == 2 and step > 240 else 2, steps=300) == [2]


@pytest.mark.parametrize("seed", range(5))
def test_noise_a_validation_a_busy_core_and_a_wrong_clock_make_no_straggler(seed):
    assert stragglers(lambda rank, step: 4, seed=seed) == []
    assert stragglers(lambda rank, step: 200 if rank == 0 and step % 25 == 0 else 3, seed=seed) == []
    assert stragglers(lambda rank, step: 6 if rank == 1 else 3, delayed=(0, 0.45, 0), seed=seed) == []
    assert stragglers(lambda rank, step: 8, clocks=(0, 0, 3), seed=seed) == []


def test_a_rank_that_goes_on_after_the_others_have_run_out_of_data_is_no_straggler():
    assert stragglers(lambda rank, step: 3 if rank == 1 or step <= 20 else 0, last_steps=(20, 999, 20)) == []
