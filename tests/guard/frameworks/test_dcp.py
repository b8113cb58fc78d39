import errno
import itertools
import os
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.guard.frameworks.kills import kill_points, launch, recover, rescue_command
from tests.guard.jobs import MB, Listener, files_in, fill, forked, leave_no_room_elsewhere, printed, protect, tmpfs
from torchward.storage import syscalls

pytestmark = pytest.mark.filterwarnings("ignore")


class Subclass(dcp.FileSystemWriter):
    def finish(self, metadata, results):
        assert (self.path / "__0_0.distcp").exists()
        super().finish(metadata, results)


def state(value, megabytes=2):
    return {f"layer{n}": torch.full((MB // 4,), float(value)) for n in range(megabytes)}


def values_in(folder, megabytes=2):
    dcp.load(loaded := state(0, megabytes), checkpoint_id=folder, no_dist=True)
    return {tensor[-1].item() for tensor in loaded.values()}


def save(value, folder, megabytes=2, threads=2, writer=dcp.FileSystemWriter, **options):
    dcp.save(state(value, megabytes), storage_writer=writer(folder, thread_count=threads), **options)


def shards_in(folder):
    return {name: data for name, data in files_in(folder).items() if name != ".metadata"}


@forked
def test_an_overwritten_checkpoint_has_torchs_files(tmp_path):
    for value in (1, 2):
        save(value, tmp_path / "stock", threads=1)
    run = Listener()
    protect()
    for value in (1, 2):
        save(value, tmp_path / "guarded", threads=1)
    assert shards_in(tmp_path / "guarded") == shards_in(tmp_path / "stock")
    assert values_in(tmp_path / "guarded") == {2}
    assert [event["path"] for event in run.events("save-finished")] == [str(tmp_path / "guarded")] * 2


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, Subclass])
@forked
def test_a_full_disk_keeps_the_checkpoint_that_was_being_overwritten_and_rescues_the_new_one(tmp_path, writer):
    folder, run = tmpfs(tmp_path / "disk", "size=4m") / "latest", Listener()
    protect()
    save(1, folder)
    old = files_in(folder)
    with pytest.raises(dcp.CheckpointException, match="No space left on device") as caught:
        save(2, folder, megabytes=6, writer=writer)
    [failed] = run.events("save-failed")
    assert failed["finding"]["cause"] == "disk-full" and "torchward: " in printed(caught.value)
    assert files_in(folder) == old and os.listdir(folder.parent) == ["latest"]
    subprocess.run(["mount", "-o", "remount,size=16m", folder.parent], check=True)
    subprocess.run(rescue_command(failed["finding"]), shell=True, check=True)
    assert values_in(folder, megabytes=6) == {2}


@pytest.mark.parametrize(
    "how", ["plain", "without hard links", "a subclass", "no collectives", "room for one", "two ranks"]
)
@forked
def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_checkpoint(tmp_path, how):
    def refuse(*_):
        raise OSError(errno.ENOTSUP, "as on FAT or CIFS")

    def overwrite(arm):
        if how == "without hard links":
            syscalls.hard_link = syscalls.exchange = refuse
        arm()
        save(2, folder, **options)

    disk, ranks = tmpfs(tmp_path / "disk", "size=3m" if how == "room for one" else "size=8m"), 1 + (how == "two ranks")
    options = {"a subclass": {"writer": Subclass}, "no collectives": {"use_collectives": False}}.get(how, {})
    options["threads"] = 2 if how == "a subclass" else 1
    folder, outcomes = disk / "latest", []
    os.environ["XDG_STATE_HOME"] = str(tmp_path / "state")
    protect()
    save(0, tmp_path / "imports", threads=1)
    launch(lambda: save(1, folder, **options), ranks)
    names = sorted(os.listdir(folder))
    for _ in kill_points(disk, overwrite, ranks, stride=1 if how in ("plain", "two ranks") else 2):
        if how in ("plain", "no collectives", "two ranks"):
            outcomes.append(values_in(folder))
        recover(disk)
        outcomes.append(values_in(folder))
        assert (os.listdir(disk), sorted(os.listdir(folder))) == (["latest"], names)
    assert [values for values, _ in itertools.groupby(outcomes)] == [{1}, {2}]
    assert not list(tmp_path.glob("state/torchward/copies/*old"))


@forked
def test_a_failure_in_a_writer_thread_is_not_taken_for_a_success(tmp_path, monkeypatch):
    def fail_in_the_thread(self, path, mode):
        if threading.current_thread() is not threading.main_thread():
            failing.set()
            return stock(self, "/dev/full", mode)
        failing.wait()
        return stock(self, path, mode)

    stock, failing = dcp.filesystem.FileSystem.create_stream, threading.Event()
    monkeypatch.setattr(dcp.filesystem.FileSystem, "create_stream", fail_in_the_thread)
    protect()
    with pytest.raises(dcp.CheckpointException, match="No space left on device"):
        save(1, tmp_path / "step")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("elsewhere", [True, False], ids=["with a safety copy", "with no room anywhere"])
@forked
def test_a_checkpoint_that_fits_only_in_the_old_ones_place_is_overwritten(tmp_path, capfd, elsewhere):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    if not elsewhere:
        leave_no_room_elsewhere(tmp_path)
    protect()
    save(1, disk / "latest")
    fill(disk)
    save(2, disk / "latest")
    assert values_in(disk / "latest") == {2} and not any(path.is_symlink() for path in disk.rglob("*"))
    assert ("no room for a second copy" in capfd.readouterr().err) != elsewhere


@forked
def test_checkpoints_spill_from_a_disk_with_no_free_byte_and_overwrites_keep_one_copy(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=1m")
    fill(disk)
    protect(spill_dir=spill)
    for value in (1, 2):
        save(value, disk / "latest")
        assert values_in(disk / "latest") == {value}
    assert len(files_in(spill)) == len(os.listdir(disk / "latest")) == 3


@forked
def test_a_background_save_that_nobody_checks_is_reported(tmp_path):
    disk, run = tmpfs(tmp_path / "disk", "size=1m"), Listener()
    protect()
    dcp.async_save(state(1), checkpoint_id=disk / "step").exception()
    assert [event["finding"]["cause"] for event in run.events("save-failed")] == ["disk-full"]


@forked
def test_only_the_rank_that_ran_out_of_room_is_blamed_and_every_ranks_shard_is_rescued(tmp_path):
    def job():
        rank = torch.distributed.get_rank()
        for _ in range(2):
            dcp.save({f"rank{rank}": torch.zeros(10)}, checkpoint_id=disk / "step_1")
        with pytest.raises(dcp.CheckpointException):
            planner = AfterRankZero() if rank else None
            dcp.save({f"rank{rank}": torch.ones(MB if rank else 10)}, checkpoint_id=disk / "step_2", planner=planner)

    class AfterRankZero(dcp.DefaultSavePlanner):
        """Or rank 0 might find the disk full too."""

        def resolve_data(self, item):
            while not any(path.stat().st_size for path in disk.glob(".torchward-*/new/__0_0.distcp")):
                time.sleep(0.01)
            return super().resolve_data(item)

    disk, run = tmpfs(tmp_path / "disk", "size=1m"), Listener()
    protect()
    launch(job, ranks=2)
    [finding] = [event["finding"] for event in run.events("save-failed") if event["finding"]]
    assert (finding["cause"], finding["evidence"][0]["rank"]) == ("disk-full", 1)
    assert os.listdir(disk) == ["step_1"]
    assert sorted(os.listdir(disk / "step_1")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    rescued = rescue_command(finding).split()[1]
    dcp.load(loaded := {"rank0": torch.zeros(10), "rank1": torch.zeros(MB)}, checkpoint_id=rescued, no_dist=True)
    assert all(tensor.all() for tensor in loaded.values())
