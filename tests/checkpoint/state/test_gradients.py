"""Gradient accumulation, stopped at every step."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import torchward
from tests.checkpoint import training
from tests.checkpoint.launching import results

WINDOW, STEPS = 3, 7


def train(folder, total, zeroing="after", wrap=None, sync=True):
    state = training.build(wrap)
    model, optim = state["model"], state["optim"]
    scaler = torch.amp.GradScaler("cpu", enabled=False) if wrap == "fsdp" else state["scaler"]
    for step in torchward.Checkpoints(folder, background=False).steps(state, total):
        is_last = step % WINDOW == 0
        if zeroing == "before" and step % WINDOW == 1:
            optim.zero_grad()
        if wrap == "fsdp":
            model.set_requires_gradient_sync(sync or is_last)
        with model.no_sync() if wrap == "ddp" and not (sync or is_last) else nullcontext():
            scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
        if is_last:
            scaler.step(optim)
            scaler.update()
            if zeroing != "before":
                optim.zero_grad(set_to_none=zeroing == "after")
    return state


def stopped_and_unstopped(folder, **options):
    for total in (1, 2, 3, 4, 5):
        train(folder / "stopped", total, **options)
    return [training.digest(train(folder / name, STEPS, **options)) for name in ("stopped", "unstopped")]


@pytest.mark.parametrize("zeroing", ["after", "before", "in place"])
def test_accumulation_resumes_exactly_and_only_unused_gradients_are_saved(tmp_path, zeroing):
    stopped, unstopped = stopped_and_unstopped(tmp_path, zeroing=zeroing)
    assert stopped == unstopped
    saved = [torch.load(path)["torchward"]["gradients"] for path in sorted((tmp_path / "stopped").iterdir())]
    assert ["model.3.weight" in gradients for gradients in saved] == [True, True, False, True, True, True]
    assert saved[2] == {}


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_accumulation_on_two_ranks_resumes_exactly(tmp_path, wrap, sync):
    for stopped, unstopped in results(2, stopped_and_unstopped, tmp_path, wrap=wrap, sync=sync, zeroing="before"):
        assert stopped == unstopped
    assert [result.verdict for result in torchward.check(tmp_path / "unstopped")] == ["ok"]


def test_gradients_are_saved_for_sparse_embeddings_lone_parameters_and_no_optimizer(tmp_path):
    def build():
        hidden = nn.Parameter(torch.ones(2))
        table = nn.Embedding(3, 2, sparse=True)
        return {"table": table, "scale": nn.Parameter(torch.ones(())), "optim": torch.optim.SGD([hidden])}, hidden

    (saved, saved_hidden), (fresh, fresh_hidden) = build(), build()
    (saved["table"](torch.tensor(1)) * saved["scale"] * saved_hidden).sum().backward()
    torchward.Checkpoints(tmp_path).save(1, saved)
    torchward.Checkpoints(tmp_path).restore(fresh)
    assert torch.equal(fresh["table"].weight.grad.to_dense(), saved["table"].weight.grad.to_dense())
    assert fresh["scale"].grad == saved["scale"].grad
    assert torch.equal(fresh_hidden.grad, saved_hidden.grad)


def test_a_rollback_clears_the_gradients_of_later_steps(tmp_path):
    state = {"model": nn.Linear(1, 1)}
    torchward.Checkpoints(tmp_path).save(1, state)
    state["model"](torch.tensor([torch.nan])).backward()
    torchward.Checkpoints(tmp_path).restore(state)
    assert state["model"].weight.grad is None
