from torchward.resume.saving import automatic_interval


def test_snapshots_cost_a_hundredth_within_a_minute_and_half_an_hour():
    assert [automatic_interval(pause, None) for pause in (0.01, 2, 100)] == [60, 200, 1800]


def test_a_resumed_job_saves_more_often_until_it_has_run_for_long():
    assert [automatic_interval(0.01, age) for age in (0, 3000, 10**6)] == [10, 15, 60]
    assert automatic_interval(2, 0) == 200
