import math
import threading
import time
import traceback
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.guard.jobs import Listener, forked, protect
from torchward.guard.progress import losses, reporter
from torchward.guard.progress.main_thread import MainThread
from torchward.resume import steps


def watched():
    run = Listener()
    protect()
    steps.count = 0
    return run


def last_report(run):
    reporter._reporter.finish()
    return [event for event in run.events("steps") if "step" in event][-1]


def step(value, scaler=None):
    loss = torch.ones((), requires_grad=True) + (value - 1)
    (scaler.scale(loss) if scaler else loss).backward()


@forked
def test_run_hears_of_the_first_step_at_once_and_of_the_last_at_exit():
    run = watched()
    step(3.0)
    assert [(each["step"], each["loss"], each["seconds"]) for each in run.events("steps")] == [(1, 3.0, None)]
    step(2.0)
    assert (last_report(run)["step"], last_report(run)["loss"]) == (2, 2.0)


@forked
def test_a_pass_inside_a_pass_and_a_default_device_add_no_step():
    run = watched()
    with torch.device("cpu"):
        checkpoint(torch.sin, torch.ones(2, requires_grad=True), use_reentrant=True).sum().backward()
    assert last_report(run)["step"] == 1


@forked
def test_the_loss_is_reported_without_the_scalers_factor():
    run = watched()
    step(2.5, scaler := torch.amp.GradScaler("cpu"))
    assert (last_report(run)["loss"], scaler.get_scale()) == (2.5, 65536)


@pytest.mark.parametrize(
    ("values", "is_scaled", "since"),
    [
        ([1.0] * 7 + [math.nan] * losses.STEPS_FOR_GOOD, False, 8),
        ([1.0, math.inf] * 40, False, None),
        ([math.nan] * 30 + [1.0], False, None),
        ([math.inf] * 60, True, None),
        ([1.0] + [math.nan] * losses.STEPS_FOR_GOOD_WITH_SCALER, True, 2),
    ],
)
@forked
def test_only_a_loss_that_stays_non_finite_is_reported_with_its_first_step(values, is_scaled, since):
    run = watched()
    scaler = torch.amp.GradScaler("cpu") if is_scaled else None
    for value in values:
        step(value, scaler)
    assert last_report(run)["non_finite_since"] == since


@forked
def test_the_job_sees_no_frame_no_thread_and_no_reference_of_the_watch():
    watched()
    threads = threading.enumerate()
    loss = torch.ones(2, requires_grad=True).exp().sum()
    loss.backward()
    for failing in (loss, torch.ones(2, requires_grad=True)):
        with pytest.raises(RuntimeError) as caught:
            failing.backward()
        assert not [frame for frame in traceback.extract_tb(caught.tb) if "/torchward/" in frame.filename]
    reference = weakref.ref(loss := torch.ones((), requires_grad=True).exp())
    loss.backward()
    del loss
    assert (reference(), threading.enumerate()) == (None, threads)


@pytest.mark.slow
@forked
def test_a_compiled_step_gets_the_same_graphs_and_is_counted():
    def compile_and_train():
        torch.compiler.reset()
        graphs, weight = [], torch.ones(3, requires_grad=True)

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
        def train(batch):
            (weight * batch).sum().backward()
            return weight.grad * 2

        for _ in range(4):
            train(torch.ones(3))
        return graphs, dict(torch._dynamo.utils.counters.pop("frames"))

    plain = compile_and_train()
    run = watched()
    assert compile_and_train() == plain
    assert last_report(run)["step"] == 4


def test_a_thread_in_one_long_call_is_told_from_one_that_keeps_coming_back_to_it():
    main, looks, lock = MainThread(), [], threading.Lock()

    def look(until_blocked):
        main.position()
        while time.sleep(0.02) or (seen := main.position()).is_blocked != until_blocked:
            pass
        looks.append(seen.frames[-1][2])
        lock.release()

    lock.acquire()
    threading.Thread(target=look, args=(True,)).start()
    assert lock.acquire(timeout=60)
    threading.Thread(target=look, args=(False,)).start()
    assert any(lock.acquire(timeout=0.001) for _ in range(60_000))
    assert looks[0].startswith("test_a_thread")
