import argparse
import gc
import random
import weakref
from collections import Counter, defaultdict, deque

import numpy
import pytest
import torch
from torch import nn

import torchward


def round_trip(folder, saved, fresh):
    torchward.Checkpoints(folder).save(1, saved)
    assert torchward.Checkpoints(folder).restore(fresh) == 1
    return fresh


@pytest.mark.parametrize(
    "value",
    [
        None,
        float("inf"),
        2**200,
        [1, (2, "three")],
        {1: {}, ("a", 2): []},
        {1, 2},
        Counter("aab"),
        deque([1.5, numpy.float32(0.1)], maxlen=5),
        defaultdict(list, seen=[1]),
        numpy.float64(0.1),
        numpy.arange(6, dtype=numpy.int16).reshape(2, 3).T[::-1],
        torch.ones(2, 3, dtype=torch.bfloat16),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_plain_value_comes_back_as_it_was_whatever_was_in_its_place(tmp_path, value):
    assert repr(round_trip(tmp_path, {"value": value}, {"value": torch.zeros(1)})["value"]) == repr(value)


def test_a_value_that_could_not_be_loaded_is_refused_before_the_first_step(tmp_path):
    state = {"config": {"args": argparse.Namespace(lr=1)}}
    with pytest.raises(TypeError, match=r"state\['config'\]\['args'\] is a Namespace"):
        next(torchward.Checkpoints(tmp_path).steps(state, 10))
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert round_trip(tmp_path, state, {"config": None}) == state


def test_a_plain_data_loader_is_refused_with_the_one_to_use(tmp_path):
    with pytest.raises(TypeError, match="StatefulDataLoader"):
        torchward.Checkpoints(tmp_path).restore({"loader": torch.utils.data.DataLoader([1])})


@pytest.mark.parametrize(
    ("fresh", "complaint"),
    [
        ({"a": 0, "nets": [nn.ReLU(), nn.ReLU()]}, r"holds state\['b'\], which this job lacks"),
        ({"a": 0, "b": 0, "c": 0, "nets": [nn.ReLU(), nn.ReLU()]}, r"lacks state\['c'\]"),
        ({"a": 0, "b": 0, "nets": [nn.ReLU()]}, r"holds state\['nets'\]\[1\]"),
    ],
)
def test_keys_that_differ_are_an_error_and_nothing_is_restored(tmp_path, fresh, complaint):
    with pytest.raises(ValueError, match=complaint):
        round_trip(tmp_path, {"a": 1, "b": 2, "nets": [nn.ReLU(), nn.ReLU()]}, fresh)
    assert fresh["a"] == 0


def test_a_saved_weight_that_the_model_lacks_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match="Unexpected key"):
        round_trip(tmp_path, {"model": nn.Linear(2, 2)}, {"model": nn.Linear(2, 2, bias=False)})


def test_objects_inside_lists_and_dicts_are_restored_in_place(tmp_path):
    saved, fresh = nn.Linear(2, 2), nn.Linear(2, 2)
    state = round_trip(tmp_path, {"gan": {"nets": (saved,), "turn": 1}}, {"gan": {"nets": (fresh,), "turn": 0}})
    assert state == {"gan": {"nets": (fresh,), "turn": 1}}
    assert torch.equal(fresh.weight, saved.weight)


def test_a_lone_parameter_stays_the_one_that_its_optimizer_trains(tmp_path):
    temperature = nn.Parameter(torch.tensor(1.0))
    state = round_trip(tmp_path, {"t": nn.Parameter(torch.tensor(7.0))}, {"t": temperature})
    assert state["t"] is temperature
    assert temperature.item() == 7


def partly_compiled(model):
    return nn.Sequential(torch.compile(model[0]), model[1])


@pytest.mark.parametrize("wrap", [torch.compile, partly_compiled, nn.DataParallel])
def test_a_model_resumes_with_or_without_its_wrapper(tmp_path, wrap):
    first, second, third = (nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)) for _ in range(3))
    first(torch.randn(4, 2))
    round_trip(tmp_path, {"model": wrap(first)}, {"model": second})
    round_trip(tmp_path, {"model": second}, {"model": wrap(third)})
    torch.testing.assert_close(third.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_every_generator_goes_on_where_it_was(tmp_path):
    def generators():
        return {"torch": torch.Generator(), "python": random.Random()} | {
            "numpy": [numpy.random.default_rng(), numpy.random.RandomState()],
            "philox": numpy.random.Generator(numpy.random.Philox()),
        }

    def draw(state):
        own = [torch.randn(1, generator=state["torch"]), state["python"].gauss(0, 1), state["philox"].normal()]
        own += [each.normal() for each in state["numpy"]]
        return [*own, torch.randn(1), random.gauss(0, 1), numpy.random.normal()]

    draw(saved := generators())
    torchward.Checkpoints(tmp_path).save(1, saved)
    expected = draw(saved)
    torchward.Checkpoints(tmp_path).restore(fresh := generators())
    assert draw(fresh) == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda optim: torch.optim.lr_scheduler.MultiStepLR(optim, [2, 4]),
        lambda optim: torch.optim.lr_scheduler.OneCycleLR(optim, 1.0, total_steps=9),
        lambda optim: torch.optim.lr_scheduler.CosineAnnealingLR(optim, 9),
        lambda optim: torch.optim.lr_scheduler.CyclicLR(optim, 0.1, 1.0, step_size_up=2),
    ],
)
def test_a_scheduler_goes_on_where_it_was(tmp_path, make):
    def rates(folder, total):
        optim = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0, momentum=0.9)
        state = {"scheduler": make(optim), "optim": optim, "rates": []}
        for _ in torchward.Checkpoints(folder).steps(state, total):
            optim.step()
            state["scheduler"].step()
            state["rates"].append(optim.param_groups[0]["lr"])
        return state["rates"]

    rates(tmp_path / "stopped", 3)
    assert rates(tmp_path / "stopped", 6) == rates(tmp_path / "unstopped", 6)


def test_a_loop_over_a_state_dict_in_the_place_of_its_model_is_warned(tmp_path, caplog):
    model = nn.Linear(1, 1)
    list(torchward.Checkpoints(tmp_path / "right").steps({"model": model, "best": model.state_dict()}, 1))
    assert not caplog.text
    list(torchward.Checkpoints(tmp_path / "wrong").steps({"model": model.state_dict()}, 1))
    assert "state['model'] is a model's state_dict()" in caplog.text


def test_nothing_keeps_the_state_alive_after_the_with_block(tmp_path):
    """A loader that only the garbage collector frees waits five seconds for each of its workers."""
    torchward.Checkpoints(tmp_path).save(1, {"model": nn.Linear(1, 1)})
    state = {"model": nn.Linear(1, 1)}
    model = weakref.ref(state["model"])
    gc.disable()
    try:
        with torchward.Checkpoints(tmp_path) as checkpoints:
            list(checkpoints.steps(state, 2))
        del state
        assert model() is None
    finally:
        gc.enable()
