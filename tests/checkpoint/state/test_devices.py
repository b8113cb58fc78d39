from types import SimpleNamespace

import pytest
import torch

import torchward
from torchward.checkpoint.state.devices import choose_device


@pytest.mark.parametrize(
    ("saved", "live", "in_use", "available", "expected"),
    [
        pytest.param("cuda:1", ("cuda:1", 3), [], 2, "cuda:1", id="its own GPU"),
        pytest.param("cuda:0", ("cuda:1", 3), ["cuda:0"], 2, "cuda:1", id="the job has moved it"),
        pytest.param("cuda:0", ("cpu", 3), ["cpu"], 2, "cpu", id="resumed on the CPU"),
        pytest.param("cpu", ("cuda:1", 3), [], 2, "cuda:1", id="resumed on a GPU"),
        pytest.param("cuda:0", ("cuda:1", 0), [], 2, "cuda:1", id="a tensor that has grown"),
        pytest.param("cuda:1", ("cpu", 0), [], 2, "cuda:1", id="a placeholder on the CPU"),
        pytest.param("cuda:1", None, [], 2, "cuda:1", id="made in the first step"),
        pytest.param("cuda:1", None, ["cuda:0", "cuda:1"], 2, "cuda:1", id="a model on two GPUs"),
        pytest.param("cuda:0", None, ["cpu", "cuda:3"], 4, "cuda:3", id="a rank on another GPU"),
        pytest.param("cuda", None, ["cuda:1"], 2, "cuda:1", id="saved without an index"),
        pytest.param("cuda:3", None, [], 1, "cuda", id="fewer GPUs"),
        pytest.param("cuda:1", None, [], 0, "cpu", id="no GPU"),
        pytest.param("cpu", None, ["cuda:1"], 2, "cpu", id="kept on the CPU"),
        pytest.param("mps:0", None, ["mps:0"], 1, "mps:0", id="MPS"),
    ],
)
def test_a_tensor_is_restored_to_its_own_device(saved, live, in_use, available, expected):
    live = live and SimpleNamespace(device=torch.device(live[0]), shape=(live[1],), is_meta=False)
    in_use = [torch.device(name) for name in in_use]
    assert choose_device(torch.device(saved), live, torch.Size([3]), in_use, available) == torch.device(expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_a_tensor_saved_from_a_gpu_is_restored_without_one(tmp_path, device):
    torchward.Checkpoints(tmp_path).save(1, {"ema": torch.ones(2)})
    saved = torch.load(path := tmp_path / "step-00000001.pt")
    saved["torchward"]["conversions"].append((("ema",), "device", device))
    torch.save(saved, path)
    torchward.Checkpoints(tmp_path).restore(state := {"ema": None})
    assert state["ema"].tolist() == [1, 1]
