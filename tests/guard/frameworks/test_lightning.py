import importlib
import os

import pytest
import torch

from tests.guard.jobs import MB, Listener, forked, give_up_privileges, printed, protect, tmpfs


@pytest.fixture(scope="module", params=["lightning.fabric", "lightning_fabric"])
def save(request):
    pytest.importorskip(request.param)
    return importlib.import_module(f"{request.param}.plugins").TorchCheckpointIO().save_checkpoint


def state(megabytes):
    return {"weights": torch.zeros(megabytes * MB // 4)}


@forked
def test_a_checkpoint_has_lightnings_bytes_and_mode(tmp_path, save):
    save(state(1), stock := tmp_path / "stock.ckpt")
    protect()
    save(state(1), f"file://{tmp_path}/guarded.ckpt")
    guarded = tmp_path / "guarded.ckpt"
    assert (guarded.read_bytes(), guarded.stat().st_mode) == (stock.read_bytes(), stock.stat().st_mode)


@forked
def test_a_full_disk_keeps_the_old_checkpoint_and_leaves_nothing_in_tmpdir(tmp_path, save, monkeypatch):
    disk = tmpfs(tmp_path / "disk", "size=3m")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    protect()
    save(state(1), disk / "last.ckpt")
    with pytest.raises(OSError) as caught:
        save(state(4), disk / "last.ckpt")
    assert "disk-full (certain)" in printed(caught.value)
    assert len(torch.load(disk / "last.ckpt")["weights"]) == MB // 4
    assert (os.listdir(disk), os.listdir(tmp_path)) == (["last.ckpt"], ["disk"])


@forked
def test_a_link_to_another_checkpoint_is_replaced_not_written_through(tmp_path, save):
    protect()
    save({"epoch": 1}, tmp_path / "epoch=1.ckpt")
    (tmp_path / "last.ckpt").symlink_to("epoch=1.ckpt")
    save({"epoch": 2}, tmp_path / "last.ckpt")
    assert [torch.load(tmp_path / name)["epoch"] for name in ("epoch=1.ckpt", "last.ckpt")] == [1, 2]


@forked
def test_the_permission_error_that_lightning_swallows_is_reported(tmp_path, save):
    (tmp_path / "locked").mkdir(0o555)
    give_up_privileges()
    run = Listener()
    protect()
    for epoch in range(2):
        save({}, tmp_path / f"locked/{epoch}.ckpt")
    assert [event["finding"]["cause"] for event in run.events("save-failed")] == ["permission-denied"] * 2
    [trouble] = run.events("trouble")
    assert "saves nothing" in trouble["finding"]["details"][-1]


@forked
def test_a_url_is_left_to_lightning(save):
    import fsspec

    protect()
    save({"epoch": 1}, "memory://run/a.ckpt")
    assert torch.load(fsspec.open("memory://run/a.ckpt").open()) == {"epoch": 1}


@forked
def test_a_version_that_saves_another_way_is_named_once_and_left_alone(save, capfd):
    torch_io = importlib.import_module(save.__module__)
    torch_io._atomic_save = other = lambda state, destination: None
    protect()
    assert torch_io._atomic_save is other
    assert capfd.readouterr().err.count("without protection for Lightning's checkpoints (lightning") == 1
