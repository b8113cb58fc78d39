import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.guard.jobs import MB, Listener, dies_in_child, files_in, fill, forked, kill_self, printed, protect, tmpfs
from torchward.storage import syscalls

pytestmark = pytest.mark.filterwarnings("ignore")


def state(value, megabytes=2):
    return {f"layer{n}": torch.full((MB // 4,), float(value)) for n in range(megabytes)}


def values_in(folder, megabytes=2):
    dcp.load(loaded := state(0, megabytes), checkpoint_id=folder, no_dist=True)
    return {tensor[-1].item() for tensor in loaded.values()}


def save(value, folder, megabytes=2, threads=2):
    dcp.save(state(value, megabytes), storage_writer=dcp.FileSystemWriter(folder, thread_count=threads))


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


@forked
def test_a_full_disk_keeps_the_checkpoint_that_was_being_overwritten(tmp_path):
    folder = tmpfs(tmp_path / "disk", "size=4m") / "latest"
    protect()
    save(1, folder)
    old = files_in(folder)
    with pytest.raises(dcp.CheckpointException) as caught:
        save(2, folder, megabytes=6)
    assert "disk-full (certain)" in printed(caught.value)
    assert files_in(folder) == old


@forked
def test_a_kill_at_any_step_of_an_overwrite_leaves_one_whole_checkpoint(tmp_path):
    def overwrite(fatal_call):
        calls = itertools.count()

        def fatally(call):
            return lambda *args, **options: kill_self() if next(calls) == fatal_call else call(*args, **options)

        for module, name in [(syscalls, "replace"), (syscalls, "unlink"), (os, "link"), (os, "fsync")]:
            setattr(module, name, fatally(getattr(module, name)))
        save(2, tmp_path)

    protect()
    outcomes = []
    for fatal_call in itertools.count():
        save(1, tmp_path)
        assert sorted(os.listdir(tmp_path)) == [".metadata", "__0_0.distcp", "__0_1.distcp"]
        if dies_in_child(lambda: overwrite(fatal_call)) != signal.SIGKILL:  # noqa: B023
            break
        outcomes.append(values_in(tmp_path))
    assert [values for values, _ in itertools.groupby(outcomes)] == [{1}, {2}]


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


@forked
def test_a_checkpoint_that_fits_only_in_the_old_ones_place_is_overwritten(tmp_path, capfd):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect()
    save(1, disk / "latest")
    fill(disk)
    save(2, disk / "latest")
    assert values_in(disk / "latest") == {2}
    assert "no room for a second copy" in capfd.readouterr().err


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
def test_only_the_rank_that_ran_out_of_room_is_blamed_and_the_folder_is_set_aside(tmp_path):
    class AfterRankZero(dcp.DefaultSavePlanner):
        """Or rank 0 might find the disk full too."""

        def resolve_data(self, item):
            while not ((first := disk / "step_2/__0_0.distcp").exists() and first.stat().st_size):
                time.sleep(0.01)
            return super().resolve_data(item)

    def rank(number):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=number)
        for name, size in (("step_1", 1000), ("step_1", 1000), ("step_2", MB)):
            with contextlib.suppress(dcp.CheckpointException):
                own = {f"rank{number}": torch.zeros(size if number else 10)}
                dcp.save(own, checkpoint_id=disk / name, planner=AfterRankZero() if number and size == MB else None)
        torch.distributed.barrier()

    disk, run = tmpfs(tmp_path / "disk", "size=1m"), Listener()
    protect()
    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=[number]) for number in range(2)]
    for act in ("start", "join"):
        for process in ranks:
            getattr(process, act)()
    findings = [event["finding"] for event in run.events("save-failed") if event["finding"]]
    assert [(finding["cause"], finding["evidence"][0]["rank"]) for finding in findings] == [("disk-full", 1)]
    assert sorted(os.listdir(disk)) == [".step_2.set-aside", "step_1"]
    assert sorted(os.listdir(disk / "step_1")) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
