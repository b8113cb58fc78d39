import os
import subprocess

import pytest
import torch

import torchward
from tests.guard.frameworks.kills import launch
from tests.guard.jobs import MB, forked, tmpfs


def save(folder, step, size):
    with torchward.Checkpoints(folder) as checkpoints:
        checkpoints.save(step, {"own": torch.full((size,), float(torch.distributed.get_rank()))})


@forked
def test_a_full_disk_leaves_a_rescue_copy_with_every_ranks_shard(tmp_path):
    def job():
        save(disk, 1, 10)
        with pytest.raises(torchward.SaveError) as caught:
            save(disk, 2, MB // 4)
        [command] = [fix.command for fix in caught.value.findings[0].fixes if "rescued copy" in fix.text]
        (tmp_path / "command").write_text(command)

    disk = tmpfs(tmp_path / "disk", "size=1500k")
    launch(job, ranks=2)
    assert torchward.latest(disk) == str(disk / "step-00000001") and not list(disk.glob(".torchward-*~"))
    subprocess.run(["mount", "-o", "remount,size=8m", disk], check=True)
    subprocess.run((tmp_path / "command").read_text(), shell=True, check=True)
    assert torchward.latest(disk) == str(disk / "step-00000002")


@forked
def test_every_rank_spills_its_shard(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=512k")
    os.environ["TORCHWARD_SPILL_DIR"] = str(tmp_path / "spill")
    launch(lambda: save(disk, 1, MB // 4), ranks=2)
    assert torchward.latest(disk) == str(disk / "step-00000001")
    assert [path.is_symlink() for path in (disk / "step-00000001").glob("*.distcp")] == [True, True]
