"""Shapes of memory use, as parts of the limit, through the rules that `run` warns by."""

import math
import random

import pytest

from torchward.record.gauges import Reading
from torchward.supervisor.watch.forecasts import Forecaster
from torchward.supervisor.watch.sampler import KillCounts, Sample

LIMIT = 16 * 10**9
MINUTE, HOUR, DAY = 60, 3600, 86400


def warnings_of(shapes, seconds):
    """Each warning with its time, until the limit is reached."""
    forecaster, noise, found = Forecaster(), random.Random(0), []
    for time in (seconds * step / 3000 for step in range(3000)):
        shares = {name: shape(time) + noise.uniform(0, 0.004) for name, shape in shapes.items()}
        if max(shares.values()) >= 1:
            break
        gauges = {name: Reading(round(share * LIMIT), LIMIT) for name, share in shares.items()}
        found += [(time, w) for w in forecaster.from_sample(Sample(time, gauges, (), KillCounts(0, 0), {}))]
    return found


@pytest.mark.parametrize(
    ("shape", "dies_at"),
    [
        pytest.param(lambda t: 0.3 + 0.7 * t / (10 * HOUR), 10 * HOUR, id="steady"),
        pytest.param(lambda t: min(t / 120, 0.6) + 0.4 * t / (20 * DAY), 20 * DAY, id="slow, after start-up"),
        pytest.param(lambda t: 0.2 + 0.04 * (t // HOUR), 20 * HOUR, id="a step each epoch"),
        pytest.param(lambda t: 0.2 + 0.7 * t / DAY + 0.1 * (t % 600) / 600, DAY, id="under a sawtooth"),
        pytest.param(lambda t: 0.5 + max(0, t - 9 * HOUR) / (2 * HOUR), 10 * HOUR, id="beginning late"),
    ],
)
def test_a_leak_is_told_once_with_time_to_act(shape, dies_at):
    ((time, warning),) = warnings_of({"cgroup-memory": shape}, 1.1 * dies_at)
    assert (warning.cause, warning.severity, warning.confidence) == ("oom-killed", "warning", "likely")
    assert dies_at - time > 10 * MINUTE


def test_the_time_left_and_the_amounts_are_true():
    ((_, warning),) = warnings_of({"cgroup-memory": lambda t: t / (40 * HOUR)}, 40 * HOUR)
    assert warning.summary == "At this rate the job reaches its memory limit in about 10 hours."
    assert "to 12.0 GB of 16.0 GB" in warning.details[0]


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda t: min(t / 300, 1) * 0.88, id="start-up"),
        pytest.param(lambda t: 0.97 if t > 30 else 0.1, id="one large allocation"),
        pytest.param(lambda t: min(t / 60, 0.3) + min(t / HOUR, 1) * 0.45, id="a first epoch's cache"),
        pytest.param(lambda t: 0.95 * (1 - math.exp(-t / 1500)), id="levelling off"),
        pytest.param(lambda t: 0.5 + 0.42 * (t % 300) / 300, id="sawtooth"),
        pytest.param(lambda t: 0.3 + 0.45 * (t % HOUR) / HOUR, id="an epoch's sawtooth"),
        pytest.param(lambda t: 0.96, id="full but level"),
        pytest.param(lambda t: 0.5 + t / (300 * HOUR), id="too slow to matter"),
    ],
)
def test_growth_that_stops_is_no_leak(shape):
    assert warnings_of({"cgroup-memory": shape}, 4 * HOUR) == []


def test_the_job_is_blamed_for_the_machines_memory_only_if_it_grows_too():
    def leak(time):
        return 0.2 + time / (10 * HOUR)

    assert warnings_of({"machine-memory": leak, "job-memory": lambda t: 0.1}, 10 * HOUR) == []
    assert len(warnings_of({"machine-memory": leak, "job-memory": leak}, 10 * HOUR)) == 1


@pytest.mark.parametrize(
    ("gauge", "causes"),
    [
        ("descriptors", ["fd-exhausted"]),
        ("address-space", ["host-oom"]),
        ("shm", ["shm-exhausted"]),
        ("disk:/data", ["disk-full"]),
        ("inodes:/data", ["inodes-exhausted"]),
        ("gpu:0", []),  # torch's allocator keeps what it frees, and gives it back when it must.
    ],
)
def test_each_resource_is_warned_of_under_its_own_cause(gauge, causes):
    assert [warning.cause for _, warning in warnings_of({gauge: lambda t: t / HOUR}, HOUR)] == causes
