"""What each released format wrote still opens. The files in `stored/` are never changed: a new version adds its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import torchward
from tests.support.processes import torchward as command

STORED = Path(__file__).with_name("stored")


@pytest.mark.parametrize("name", ["v1-one-process", "v1-two-ranks"])
def test_checkpoint_verifies_and_restores(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    assert [(result.verdict, result.verified) for result in torchward.check(folder)] == [("ok", "contents")]
    model = torch.nn.Linear(2, 1, bias=False)
    optim = torch.optim.SGD(model.parameters(), lr=9.0, momentum=0.5)
    state = {"model": model, "optim": optim, "epoch": 0}
    with torch.random.fork_rng():
        assert torchward.Checkpoints(folder).restore(state) == 3
        assert torch.initial_seed() == 42
    assert (model.weight.tolist(), state["epoch"], optim.param_groups[0]["lr"]) == ([[0.5, 1.5]], 7, 0.5)
    assert optim.state[model.weight]["momentum_buffer"].tolist() == [[1.0, 1.0]]


def test_record_is_read():
    run = json.loads(command("report", "--json", STORED / "v1-record").stdout)
    assert (run["state"], run["exit_code"], run["command"]) == ("finished", 1, ["sh", "job.sh"])
    assert [attempt["exit_code"] for attempt in run["attempts"]] == [137, 1]
    assert run["findings"][0]["cause"] == "disk-full"
    assert "job-memory" in [resource["name"] for resource in run["resources"]]
