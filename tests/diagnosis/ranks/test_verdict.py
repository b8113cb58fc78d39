"""The states that `run` has of its ranks after a failure, in which some are known better than others."""

import signal

import pytest

from torchward.causes import Situation
from torchward.diagnosis.events import Frame
from torchward.diagnosis.ranks.state import Collective, RankState
from torchward.diagnosis.ranks.verdict import judge


def rank(number, entered=None, ending=None, at=None, *, pending=False, **facts):
    calls = entered and [Collective("0", "gloo", entered, "all_reduce", "", pending)]
    return RankState(number, 2, host="a", pid=number + 1, collectives=calls, ending=ending, ended_at=at, **facts)


def inside(function):
    return [Frame("t.py", 1, "main"), Frame("torch/distributed/distributed_c10d.py", 1, function)]


ABORTED = rank(2, None, "killed", 2, status=-signal.SIGABRT)


@pytest.mark.parametrize(
    ("states", "start"),
    [
        # The launcher ended rank 0 before it could report, which does not make it the late one.
        ([rank(0, None, "killed", 2, status=-signal.SIGTERM), rank(1, 5, "failed", 1, status=3)], None),
        # The survivor's error was seen before the death.
        ([rank(0, 6, "failed", 21), rank(1, None, "killed", 22, status=-9)], "Rank 1 (pid 2 on a) was killed by"),
        # NCCL's watchdog aborts the rank that waits.
        ([rank(0, 6, "killed", 1, pending=True, status=-signal.SIGABRT), rank(1, 5)], "Rank 1 never entered"),
        # Rank 1 exited cleanly only because its launcher then told it to.
        ([rank(0, 6, "failed", 1), rank(1, 5, "finished", 2)], "Rank 1 never entered"),
        ([rank(0, 6, "failed", 2), rank(1, 5, "finished", 1)], "Rank 1 finished"),
        ([rank(0, 6, "failed", 2), rank(1, 5, "stopped", 1)], None),
        ([rank(0, 6, pending=True), rank(1, 5, "silent")], "Nothing is heard any more from rank 1"),
        # Without a flight recorder.
        ([rank(0, None, "failed", 2, count=6), rank(1, None, "finished", 1, count=5)], "Rank 1 finished"),
        # One survivor aborted before the other had reported its error.
        ([rank(0, None, "failed", 3, count=6), rank(1, None, "finished", 1, count=5), ABORTED], "Rank 1 finished"),
        ([rank(0, frames=inside("barrier")), rank(1, frames=inside("gather"))], "Rank 0 called barrier, but rank 1"),
    ],
)
def test_only_what_is_known_is_held_against_a_rank(states, start):
    finding = judge(states, Situation())
    assert (finding and finding.summary[: len(start or finding.summary)]) == start
