"""Tests that need an NVIDIA GPU. `make test-gpu` runs them without the rest of the suite's fixtures."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _on_a_gpu(tmp_path, monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    torch.cuda.empty_cache()
