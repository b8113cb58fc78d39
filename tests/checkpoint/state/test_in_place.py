"""Scripts that hold parts of `state` in their own variables. Each yields `state`, and then a result for each step."""

import copy
import dataclasses
from collections import Counter, defaultdict, deque

import numpy
import pytest
import torch
from torch import nn

import torchward


def ema_updated_in_place():
    ema = {"a": torch.zeros(2), "nested": [(torch.zeros(2),)]}
    inner = ema["nested"][0][0]
    yield {"ema": ema}
    while True:
        ema["a"].lerp_(torch.rand(2), 0.5)
        inner.add_(1)
        yield ema


def ema_that_starts_as_the_models_own_tensors():
    model = nn.Linear(2, 2)
    ema = {name: tensor.detach() for name, tensor in model.named_parameters()}
    yield {"ema": ema, "model": model}
    while True:
        model.weight.data += 1
        for name, tensor in model.named_parameters():
            ema[name] = 0.9 * ema[name] + 0.1 * tensor.detach()
        yield ema, model.weight


def variables_that_are_rebound():
    ema, total, history = {"a": torch.zeros(2)}, torch.zeros(()), []
    yield (state := {"ema": ema, "total": total, "history": history})
    while True:
        ema, total, history = {"a": ema["a"] + torch.rand(2)}, total + 1, [*history, len(history)]
        state.update(ema=ema, total=total, history=history)
        yield ema, total, history


def containers_of_every_kind():
    held = [[], deque(maxlen=2), set(), Counter(), defaultdict(list), numpy.zeros(2), {"gone": 1}]
    losses, recent, seen, counts, groups, sums, shrinking = held
    yield {"all": {"held": held, "model": nn.ReLU()}}
    while True:
        losses.append(torch.rand(()))
        recent.append(torch.rand(1))
        seen.add(len(seen))
        counts["a"] += 1
        groups[len(groups)].append(1)
        sums += 1
        result = losses, recent, seen, counts, groups, sums, dict(shrinking)
        shrinking.clear()
        yield result


def initial_values_that_are_used_again():
    h0, samples, queue = torch.zeros(2), torch.arange(8.0), [1, 2, 3]
    yield (state := {"hidden": h0, "batch": samples[:2], "queue": queue})
    while True:
        state.update(hidden=state["hidden"] + 1, batch=state["batch"] + 1, queue=state["queue"][1:] or queue)
        yield state, h0, samples, queue


def placeholders_that_are_one_object():
    yield (state := dict.fromkeys("ab", torch.zeros(1)) | dict.fromkeys("cd", []))  # noqa: RUF024
    while True:
        state.update(a=state["a"] + 1, b=state["b"] + 2, c=[*state["c"], 1], d=[*state["d"], 2])
        yield state


def one_tensor_under_two_keys():
    flat = torch.zeros(4)
    yield (state := {"flat": flat, "same": flat, "head": flat[:2], "tail": flat[2:]})
    while True:
        for tensor in state.values():
            tensor += 1
        yield state, flat


def best_weights_so_far():
    model = nn.Linear(1, 1)
    yield (state := {"model": model, "best": model.state_dict(), "count": 0})
    while True:
        state["count"] += 1
        model.weight.data += 1
        if state["count"] == 1:
            state["best"] = copy.deepcopy(model.state_dict())
        yield state["best"], model.weight


def a_state_dict_in_place_of_its_model():
    model = nn.Linear(1, 1)
    yield {"model": model.state_dict()}
    while True:
        model.weight.data += 1
        yield model.weight


def a_tensor_that_cannot_be_filled():
    yield (state := {"value": torch.zeros(1).expand(3)})
    while True:
        state["value"] = state["value"] + torch.rand(3)
        yield state


@dataclasses.dataclass
class Progress:
    tokens: int = 0


def a_dataclass():
    yield {"progress": (progress := Progress())}
    while True:
        progress.tokens += 5
        yield progress


def last_result(folder, script, total):
    torch.manual_seed(0)
    steps = script()
    torch.serialization.add_safe_globals([Progress])
    return [repr(next(steps)) for _ in torchward.Checkpoints(folder).steps(next(steps), total)][-1]


@pytest.mark.parametrize(
    "script",
    [
        ema_updated_in_place,
        ema_that_starts_as_the_models_own_tensors,
        variables_that_are_rebound,
        containers_of_every_kind,
        initial_values_that_are_used_again,
        placeholders_that_are_one_object,
        one_tensor_under_two_keys,
        best_weights_so_far,
        a_state_dict_in_place_of_its_model,
        a_tensor_that_cannot_be_filled,
        a_dataclass,
    ],
)
def test_a_scripts_own_variables_resume_exactly(tmp_path, script):
    for total in (1, 2, 3, 4):
        assert last_result(tmp_path / "stopped", script, total) == last_result(tmp_path / str(total), script, total)


def test_a_rollback_does_not_overwrite_the_data_that_state_refers_to(tmp_path):
    batches, state = [torch.ones(2), torch.full((2,), 2.0)], {"batch": torch.zeros(2)}
    with torchward.Checkpoints(tmp_path) as checkpoints:
        checkpoints.restore(state)
        state["batch"] = batches[0]
        checkpoints.save(1, state)
        state["batch"] = batches[1]
        checkpoints.restore(state)
    assert (state["batch"].tolist(), batches[1].tolist()) == ([1, 1], [2, 2])


def test_a_models_tensors_are_never_overwritten_through_another_key(tmp_path):
    saved, fresh = nn.Linear(1, 1), nn.Linear(1, 1)
    torchward.Checkpoints(tmp_path).save(1, {"model": saved, "best": nn.Linear(1, 1).state_dict()})
    torchward.Checkpoints(tmp_path).restore({"model": fresh, "best": fresh.state_dict()})
    assert fresh.weight == saved.weight
