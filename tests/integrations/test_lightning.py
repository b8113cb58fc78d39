import os

import pytest
import torch

import torchward
from tests.checkpoint.test_checkpoints import flip_a_bit

lightning = pytest.importorskip("lightning")

from torchward.integrations.lightning import TorchwardCheckpointIO  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.epochs = []

    def training_step(self, batch, index):
        self.epochs.append(self.current_epoch)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(folder, epochs, resume_from=None, keep=-1):
    torch.manual_seed(0)
    net = Net()
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=[TorchwardCheckpointIO()],
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=keep)],
    )
    trainer.fit(
        net, torch.utils.data.DataLoader(torch.randn(2, 4), 2), ckpt_path=resume_from or torchward.latest(folder)
    )
    return net


def test_a_trainer_resumes_past_a_damaged_checkpoint(tmp_path):
    expected = fit(tmp_path / "new" / "run", 3)
    flip_a_bit(newest := tmp_path / "new" / "run" / "epoch=2-step=3.ckpt")
    with pytest.raises(torchward.DamagedCheckpoint):
        fit(newest.parent, 3, resume_from=newest)
    resumed = fit(newest.parent, 3)
    assert resumed.epochs == [2]
    assert torch.equal(resumed.layer.weight, expected.layer.weight)


def test_a_trainer_saves_prunes_and_resumes_on_object_storage(s3):
    fit(f"{s3.url}/run", 2, keep=1)
    assert fit(f"{s3.url}/run", 3, keep=1).epochs == [2]
    assert s3.names() == ["run/epoch=2-step=3.ckpt"]


def test_a_folder_that_cannot_be_written_fails_the_run(tmp_path, mounts):
    folder = mounts.tmpfs(tmp_path / "disk", "ro")
    with pytest.raises(torchward.SaveError, match="Read-only"):
        TorchwardCheckpointIO().save_checkpoint({}, folder / "run" / "last.ckpt")
    assert os.listdir(folder) == []


def test_a_trainer_of_pytorch_lightning_takes_the_plugin_too(tmp_path):
    older = pytest.importorskip("pytorch_lightning")
    plugin = TorchwardCheckpointIO()
    trainer = older.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path, plugins=[plugin])
    assert trainer.strategy.checkpoint_io is plugin


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    plugin = TorchwardCheckpointIO()
    plugin.save_checkpoint({"epoch": 1}, "~/last.ckpt")
    assert plugin.load_checkpoint("~/last.ckpt") == torch.load(tmp_path / "home" / "last.ckpt") == {"epoch": 1}
    plugin.remove_checkpoint("~/last.ckpt")
    assert list(tmp_path.rglob("*")) == [tmp_path / "home"]
