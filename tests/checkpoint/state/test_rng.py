import pytest
import torch

import torchward


@pytest.mark.parametrize("name", ["mps", "xpu"])
def test_the_generator_of_another_kind_of_gpu_is_restored(tmp_path, monkeypatch, name):
    """The backend is a stand-in, whose state is one tensor."""
    state = torch.tensor([7], dtype=torch.uint8)
    stand_in = {
        "get_rng_state": lambda device=0: state.clone(),
        "set_rng_state": lambda new, device=0: state.copy_(new),
    }
    if name == "xpu":
        stand_in |= dict.fromkeys(["is_initialized", "is_available", "init", "device_count"], lambda: 1)
        stand_in |= {"current_device": lambda: 0, "get_rng_state_all": lambda: [state.clone()]}
        stand_in |= {"set_rng_state_all": lambda states: state.copy_(*states)}
    else:
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    for function, replacement in stand_in.items():
        monkeypatch.setattr(getattr(torch, name), function, replacement)
    torchward.Checkpoints(tmp_path).save(1, {})
    state += 1
    torchward.Checkpoints(tmp_path).restore({})
    assert state.item() == 7
