"""A loader that torchward 0.1 saved in mid-epoch, with `read(folder, 4)`. The stored file is never changed."""

import shutil
from pathlib import Path

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import torchward


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + torch.rand(())


def read(folder, total):
    torch.manual_seed(0)
    loader = StatefulDataLoader(Augmented(), 2, shuffle=True, num_workers=1, generator=torch.Generator().manual_seed(1))
    state, batches = {"loader": loader, "seen": []}, (batch for _ in range(9) for batch in loader)
    for _ in torchward.Checkpoints(folder).steps(state, total):
        state["seen"] += next(batches).tolist()
    return state["seen"]


def test_a_loader_saved_by_the_first_release_resumes_exactly(tmp_path, caplog):
    stored = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    assert read(stored, 8) == read(tmp_path / "unstopped", 8)
    assert "resumed from step 4" in caplog.text
