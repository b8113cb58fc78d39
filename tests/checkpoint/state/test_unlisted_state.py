"""What a `state_dict` leaves out is either restored, or the job says that it is not."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import torchward


def train(folder, total, style, make_loader=lambda data: StatefulDataLoader(data, 4, shuffle=True)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optim, loader = torch.optim.Adam(model.parameters(), 0.01), make_loader(torch.randn(16, 4))
    state = {"model": model, "optim": optim} | ({} if type(loader) is DataLoader else {"loader": loader})
    batches = itertools.cycle(loader) if style == "cycle" else itertools.chain.from_iterable(itertools.repeat(loader))
    for step in torchward.Checkpoints(folder, background=False).steps(state, total):
        if step == 2 and style == "eval":
            model[1].eval()
        if step == 2 and style == "freeze":
            model[0].requires_grad_(False)
        model(next(batches)).square().mean().backward()
        optim.step()
        if style != "unzeroed" or step % 5 == 0:
            optim.zero_grad()
    return [value.tolist() for value in model.state_dict().values()]


@pytest.mark.parametrize("style", ["eval", "freeze", "unzeroed", "cycle"])
def test_a_job_resumes_exactly_at_each_step(tmp_path, style):
    for total in range(2, 11):
        train(tmp_path / "stopped", total, style)
    assert train(tmp_path / "stopped", 13, style) == train(tmp_path / "unstopped", 13, style)


def test_a_save_between_eval_and_train_does_not_resume_in_eval_mode(tmp_path):
    checkpoints, model = torchward.Checkpoints(tmp_path), nn.Linear(1, 1)
    checkpoints.restore({"model": model})
    checkpoints.save(1, {"model": model.eval()})
    model = nn.Linear(1, 1)
    assert torchward.Checkpoints(tmp_path).restore({"model": model}) == 1
    assert model.training


def test_a_plain_loader_in_mid_epoch_is_reported_at_the_save_and_at_the_resume(tmp_path, caplog):
    for total, message in ((2, "a resume from step 2 will not be exact"), (3, "this resume is not exact")):
        train(tmp_path, total, "", lambda data: DataLoader(data, 4))
        assert message in caplog.text


def test_a_plain_loader_between_epochs_is_not_reported(tmp_path, caplog):
    for _ in torchward.Checkpoints(tmp_path).steps({"model": nn.Linear(1, 1)}, 2, every=1):
        list(DataLoader(range(4)))
    assert "exact" not in caplog.text


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.rand(4) + random.random() for _ in range(8))


def test_a_stream_in_persistent_workers_is_reported_after_its_first_epoch(tmp_path, caplog):
    for total, is_reported in ((1, False), (3, False), (4, True)):
        train(tmp_path, total, "", lambda _: StatefulDataLoader(Stream(), 4, num_workers=1, persistent_workers=True))
        assert ("persistent workers are not saved" in caplog.text) == is_reported
