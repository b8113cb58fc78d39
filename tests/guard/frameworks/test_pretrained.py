import os
import subprocess

import pytest
import torch

from tests.guard.frameworks.kills import kill_points, recover, rescue_command, visible_files
from tests.guard.frameworks.models import Model, new_model, new_tokenizer
from tests.guard.jobs import MB, Listener, files_in, fill, forked, protect, tmpfs

WHOLE, FEW, MANY = "1GB", "70KB", "30KB"


def weights_in(folder):
    return Model.from_pretrained(folder).lm_head.weight


@pytest.mark.parametrize(("old", "new"), [(FEW, MANY), (MANY, WHOLE), (WHOLE, FEW)])
@forked
def test_a_model_saved_over_another_leaves_the_files_that_transformers_would(tmp_path, old, new):
    def outcome(folder):
        new_model().save_pretrained(folder, max_shard_size=old)
        new_model().save_pretrained(folder, max_shard_size=FEW, variant="ema")
        (folder / "config.json").chmod(0o640)
        folder.chmod(0o750)
        with open(folder / "train.log", "w") as log:
            new_model(seed=1).save_pretrained(save_directory=folder, max_shard_size=new)
            log.write("saved")
        tokenizer_files = [os.path.relpath(path, folder) for path in new_tokenizer().save_pretrained(folder)]
        return files_in(folder), tokenizer_files, [path.stat().st_mode for path in (folder, *sorted(folder.iterdir()))]

    stock = outcome(tmp_path / "stock")
    protect()
    assert outcome(tmp_path / "guarded") == stock
    assert sorted(os.listdir(tmp_path)) == ["guarded", "stock"]


@pytest.mark.parametrize("where", ["a plain folder", "a mount point", "the working folder", "no room for two copies"])
@forked
def test_a_kill_leaves_the_old_model_or_the_new_one_whatever_their_shards(tmp_path, where):
    def save(arm):
        if where == "the working folder":
            os.chdir(folder)
        arm()
        model.save_pretrained("." if where == "the working folder" else folder, max_shard_size="90KB")
        assert os.path.samefile(".", folder) == (where == "the working folder")

    model, root = new_model(seed=1), tmpfs(tmp_path / "disk", "size=4m")
    folder = root if where == "a mount point" else root / "model"
    protect()
    new_model().save_pretrained(folder, max_shard_size=MANY)
    (folder / "notes.txt").write_text("mine")
    if where == "no room for two copies":
        fill(root, leave=40_000)
    old, states = files_in(folder), []
    for _ in kill_points(root, save, stride=1 if where == "a plain folder" else 3):
        left = visible_files(folder)
        recover(root, folder)
        assert left == files_in(folder) or where != "a plain folder"
        assert not list(root.rglob(".torchward-*")) and not any(path.is_symlink() for path in folder.iterdir())
        if files_in(folder) not in states:
            states.append(files_in(folder))
    assert len(states) == 2 and states[0] == old
    assert states[1]["notes.txt"] == b"mine" and torch.equal(weights_in(folder), model.lm_head.weight)


@pytest.mark.parametrize("shards", [WHOLE, MANY])
@forked
def test_a_full_disk_leaves_the_old_model_with_its_old_config_and_rescues_the_new_one(tmp_path, shards):
    disk, run = tmpfs(tmp_path / "disk", f"size={MB}"), Listener()
    protect()
    new_model().save_pretrained(folder := disk / "model", max_shard_size=shards)
    old = files_in(disk)
    with pytest.raises(Exception, match="No space left on device"):
        new_model(width=256).save_pretrained(folder, max_shard_size=WHOLE if shards == WHOLE else "2MB")
    assert files_in(disk) == old and not any(path.is_symlink() for path in folder.iterdir())
    subprocess.run(["mount", "-o", "remount,size=16m", disk], check=True)
    subprocess.run(rescue_command(run.events("save-failed")[0]["finding"]), shell=True, check=True)
    assert weights_in(folder).shape[1] == 256
    new_model(width=16).save_pretrained(folder)
    assert Model.from_pretrained(folder).config.n_embd == 16


@forked
def test_an_adapter_is_replaced_at_once_and_keeps_its_model_card(tmp_path):
    peft = pytest.importorskip("peft")

    def adapter(rank):
        config = peft.LoraConfig(r=rank, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(new_model(), config)
        model.add_adapter("second", config)
        return model

    def lay_out(folder):
        adapter(2).save_pretrained(folder)
        (folder / "README.md").write_text("# My adapter\n")
        return files_in(folder)

    new, folder = adapter(4), tmp_path / "out/adapter"
    old, _ = lay_out(folder), lay_out(tmp_path / "stock")
    new.save_pretrained(tmp_path / "stock")
    protect()
    for _ in kill_points(folder.parent, lambda arm: (arm(), new.save_pretrained(folder))):
        assert visible_files(folder) in (old, files_in(tmp_path / "stock"))
    assert files_in(folder) == files_in(tmp_path / "stock")


@forked
def test_a_tokenizer_on_a_full_disk_spills_and_returns_its_real_paths(tmp_path, spill):
    folder = tmpfs(tmp_path / "disk", "size=1m") / "tokenizer"
    stock, old = new_tokenizer().save_pretrained(folder), files_in(folder)
    fill(folder.parent)
    protect(spill_dir=spill)
    assert new_tokenizer().save_pretrained(folder) == stock
    assert files_in(folder) == old
