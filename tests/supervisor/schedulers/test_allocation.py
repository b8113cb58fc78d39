import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchward.supervisor.schedulers import allocation
from torchward.supervisor.schedulers.allocation import Allocation
from torchward.supervisor.stopping import StopFacts

HOUR = 3600
SECONDS = st.floats(0, 1e6)


def test_the_margin_covers_the_longest_step_and_several_saves():
    margin = allocation.stop_margin(StopFacts(wait_seconds=200, save_seconds=90), 4 * HOUR, None)
    assert 200 + 2 * 90 < margin < 10 * 60


def test_a_quick_job_gives_up_under_a_minute():
    assert allocation.stop_margin(StopFacts(wait_seconds=1, save_seconds=1), 4 * HOUR, None) < 60


def test_a_job_that_has_not_saved_yet_gets_minutes_for_it():
    assert allocation.stop_margin(StopFacts(wait_seconds=1), 4 * HOUR, None) > 5 * 60


def test_stop_before_replaces_the_measured_margin():
    assert allocation.stop_margin(StopFacts(save_seconds=900), 4 * HOUR, 20) == 20


@given(SECONDS, st.none() | SECONDS, st.floats(1, 1e6), st.none() | SECONDS)
def test_some_time_is_always_left_to_train(wait, save, available, stop_before):
    assert allocation.stop_margin(StopFacts(wait_seconds=wait, save_seconds=save), available, stop_before) < available


@pytest.mark.parametrize("tasks", [1, 8, 4096])
def test_a_job_of_any_size_asks_the_controller_less_than_once_in_three_seconds(tasks):
    assert sum(1 / allocation.poll_interval(HOUR, math.inf, task, tasks) for task in range(tasks)) < 1 / 3
    assert allocation.poll_interval(HOUR, HOUR, 0, tasks) <= 30


@pytest.mark.parametrize(
    ("left", "asked_for", "expected"),
    [(150, 120, True), (HOUR, 120, False), (150, None, True), (HOUR, None, False), (math.inf, None, False)],
)
def test_a_signal_is_a_warning_of_the_time_limit_only_near_it(left, asked_for, expected):
    assert allocation.is_time_limit_warning(left, max(left, 4 * HOUR), asked_for) is expected


@pytest.mark.parametrize(
    ("said", "expected"),
    [(None, "time limit"), ("requeued", "time limit"), ("cancelled", "cancelled"), ("preempted", "preempted")],
)
def test_a_cancel_during_the_last_save_is_still_a_cancel(said, expected):
    assert allocation.stop_reason(Allocation(reason=said), is_ahead_of_limit=True) == expected


def refusal(reason="time limit", no_requeue=None, **changes):
    facts = {"can_save": True, "has_progressed": True, "has_failed": False} | changes
    return allocation.reason_not_to_requeue(Allocation(no_requeue=no_requeue), reason, **facts)


@pytest.mark.parametrize("reason", ["time limit", "preempted"])
def test_a_saved_job_is_requeued(reason):
    assert refusal(reason) is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reason": "cancelled"}, "cancelled"),
        ({"reason": None}, "neither"),
        ({"reason": "terminal closed"}, "neither"),
        ({"has_failed": True}, "failed"),
        ({"has_progressed": False}, "no progress"),
        ({"can_save": False, "has_progressed": False}, "--resume"),
        ({"no_requeue": "it is forbidden"}, "forbidden"),
    ],
)
def test_any_other_job_is_not(changes, words):
    assert words in refusal(**changes)
