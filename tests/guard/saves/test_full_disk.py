import datetime
import os
import threading
import time

import pytest
import torch

from tests.guard.jobs import MB, Listener, files_in, fill, forked, printed, protect, tmpfs

pytestmark = pytest.mark.usefixtures("either_writer")


def tensor(value):
    return torch.full((MB // 4,), float(value))


@forked
def test_a_spilled_checkpoint_loads_from_the_path_that_was_asked_for(tmp_path, spill):
    torch.save(tensor(1), tmp_path / "a.pt")
    disk, run = tmpfs(tmp_path / "disk", "size=2m"), Listener()
    fill(disk)
    protect(spill_dir=spill)
    torch.save(tensor(1), disk / "a.pt")
    assert (disk / "a.pt").is_symlink() and (disk / "a.pt").read_bytes() == (tmp_path / "a.pt").read_bytes()
    [trouble] = run.events("trouble")
    assert (trouble["finding"]["cause"], trouble["finding"]["severity"]) == ("disk-full", "warning")
    assert trouble["finding"]["summary"].startswith(f"{disk} ran out of space")
    assert [event["event"] for event in run.events("save-")] == ["save-started", "save-finished"]


@forked
def test_a_spill_never_overwrites_a_copy_whose_link_the_script_has_renamed(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=512k")
    protect(spill_dir=spill)
    for step in (1, 2):
        torch.save(tensor(step), disk / "tmp.pt")
        os.replace(disk / "tmp.pt", disk / f"{step}.pt")
    assert [torch.load(disk / f"{step}.pt")[0] for step in (1, 2)] == [1, 2]


@forked
def test_overwriting_a_spilled_checkpoint_keeps_one_copy_and_comes_home_once_there_is_room(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=2m")
    filler = fill(disk)
    protect(spill_dir=spill)
    for step in (1, 2):
        torch.save(tensor(step), disk / "last.pt")
    assert (torch.load(disk / "last.pt")[0], len(files_in(spill))) == (2, 1)
    filler.unlink()
    torch.save(tensor(3), disk / "last.pt")
    assert (torch.load(disk / "last.pt")[0], (disk / "last.pt").is_symlink(), os.listdir(spill)) == (3, False, [])


@forked
def test_a_spilled_copy_outlives_a_save_to_one_of_its_two_names(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=512k")
    protect(spill_dir=spill)
    pytest.importorskip("safetensors", "0.8", reason="older ones write through a hard link")
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"w": tensor(1)}, disk / "last")
    os.link(disk / "last", disk / "best", follow_symlinks=False)
    safetensors.save_file({"w": tensor(2)}, disk / "last")
    assert [safetensors.load_file(disk / name)["w"][0] for name in ("best", "last")] == [1, 2]


@forked
def test_where_no_link_can_be_made_the_copy_is_kept_and_the_save_still_fails(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=2m,nr_inodes=1")
    protect(spill_dir=spill)
    with pytest.raises(RuntimeError) as caught:
        torch.save(tensor(1), disk / "a.pt")
    [copy] = spill.glob("*/a.pt")
    assert torch.load(copy)[0] == 1 and f"a complete copy is at {copy}" in printed(caught.value)


@forked
def test_a_full_spill_folder_is_left_clean_and_is_named_in_the_error(tmp_path):
    disk, spill = tmpfs(tmp_path / "disk", "size=512k"), tmpfs(tmp_path / "spill", "size=512k")
    protect(spill_dir=spill)
    with pytest.raises(RuntimeError) as caught:
        torch.save(tensor(1), disk / "a.pt")
    assert f"could not be saved in {spill} either" in printed(caught.value)
    assert os.listdir(spill) == os.listdir(disk) == []


@forked
def test_a_spill_folder_in_memory_gets_a_warning(tmp_path, capfd):
    disk = tmpfs(tmp_path / "disk", "size=512k")
    protect(spill_dir=tmpfs(tmp_path / "spill", "size=4m"))
    torch.save(tensor(1), disk / "a.pt")
    assert "spill is in memory" in capfd.readouterr().err


@forked
def test_a_held_job_goes_on_when_room_is_made(tmp_path):
    def make_room():
        while not run.events("trouble"):
            time.sleep(0.02)
        filler.unlink()

    disk, run = tmpfs(tmp_path / "disk", "size=2m"), Listener()
    filler = fill(disk)
    protect(wait_for_space=300)
    (thread := threading.Thread(target=make_room)).start()
    torch.save(tensor(1), disk / "a.pt")
    thread.join()
    assert torch.load(disk / "a.pt")[0] == 1
    assert "There is room again" in run.events("notice")[0]["text"]


@forked
def test_a_wait_that_runs_out_raises_and_says_that_it_waited(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=512k")
    protect(wait_for_space=0.2)
    with pytest.raises(RuntimeError) as caught:
        torch.save(tensor(1), disk / "a.pt")
    assert "The job waited 0.2 seconds" in printed(caught.value)


@forked
def test_a_wait_longer_than_the_collective_timeout_is_warned_of_at_the_first_save(tmp_path, capfd):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    protect(wait_for_space=3600)
    other = os.fork()
    timeout = datetime.timedelta(minutes=5)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", timeout, 2, int(other == 0))
    torch.distributed.barrier()
    if other == 0:
        os._exit(0)
    torch.save(1, tmp_path / "a.pt")
    assert "can last 60 minutes, but the other ranks give up on a collective after 5 minutes" in capfd.readouterr().err
