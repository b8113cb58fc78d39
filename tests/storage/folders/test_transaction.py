import errno
import os
import time

import pytest

from tests.guard.frameworks.kills import kill_points, launch, recover
from tests.guard.jobs import dies_in_child, files_in, fill, forked, kill_self, tmpfs
from torchward.record.save_report import SaveReport
from torchward.storage import syscalls
from torchward.storage.failure import WriteError
from torchward.storage.folders.recovery import WorkFolder
from torchward.storage.folders.transaction import FolderTransaction
from torchward.storage.policy import SavePolicy
from torchward.storage.save import FileContent, save_file

OLD = {"config.json": b"old", "model.bin": b"o" * 40_000, "notes.txt": b"mine"}
NEW = {"config.json": b"new", "model.bin": b"n" * 40_000, "optimizer/0.bin": b"new state"}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def save(folder, *, staged, after_each=lambda name: None):
    report = SaveReport(str(folder))
    transaction = FolderTransaction(str(folder), report, staged=staged, dedicated=True)
    try:
        with transaction.receiving_files():
            transaction.make()
            for name, data in NEW.items():
                path = transaction.locate(str(folder / name))
                os.makedirs(os.path.dirname(path), exist_ok=True)
                save_file(path, FileContent(lambda temp, data=data: temp.write(data), len(data)), report)
                after_each(name)
        transaction.commit()
    finally:
        transaction.abort()


def refuse(name, code, when=lambda *args: True):
    original = getattr(syscalls, name)

    def call(*args):
        if when(*args):
            raise OSError(code, os.strerror(code))
        return original(*args)

    setattr(syscalls, name, call)


@pytest.mark.parametrize("old", [OLD, {}], ids=["replace", "new"])
@pytest.mark.parametrize("how", ["staged", "in place", "NFS", "gcsfuse", "room for one", "room for one, in place"])
@forked
def test_every_kill_point_is_recovered_to_the_old_folder_or_the_new_one(tmp_path, old, how):
    os.environ["XDG_STATE_HOME"] = str(tmp_path / "state")
    disk, states = tmpfs(tmp_path / "disk", "size=72k" if "room" in how else "size=1m"), []
    if how in ("NFS", "gcsfuse"):
        refuse("exchange", errno.EINVAL)
    if how == "gcsfuse":
        refuse("hard_link", errno.ENOSYS)
        refuse("rename", errno.EMFILE, lambda source, _: os.path.isdir(source))
    write(disk / "step", old)
    for _ in kill_points(disk, lambda arm: (arm(), save(disk / "step", staged="in place" not in how))):
        left = files_in(disk / "step")
        recover(disk)
        assert left == files_in(disk / "step") or how != "staged"
        assert not list(disk.glob(".torchward-*")) and not any(path.is_symlink() for path in disk.rglob("*"))
        states += [] if files_in(disk / "step") in states else [files_in(disk / "step")]
    assert states == [old, old | NEW]
    assert not list(tmp_path.glob("state/torchward/copies/*old"))


@pytest.mark.parametrize("killed_after", ["config.json", "model.bin"])
@pytest.mark.parametrize("old", [OLD, {}], ids=["replace", "new"])
@forked
def test_recovery_leaves_a_folder_that_was_saved_again_without_torchward(tmp_path, old, killed_after):
    write(tmp_path / "step", old)
    assert launch(lambda: save(tmp_path / "step", staged=False, after_each=lambda n: n == killed_after and kill_self()))
    time.sleep(0.05)  # File times advance in steps of a few milliseconds.
    write(tmp_path / "step", newer := dict.fromkeys(NEW, b"newer"))
    recover(tmp_path)
    assert (os.listdir(tmp_path), files_in(tmp_path / "step")) == (["step"], old | newer)


@forked
def test_the_old_folder_still_loads_after_a_kill_while_its_files_are_on_another_disk(tmp_path):
    write(step := tmpfs(tmp_path / "disk", "size=72k") / "step", OLD)
    assert launch(lambda: save(step, staged=True, after_each=lambda name: name == "model.bin" and kill_self()))
    assert (step / "model.bin").is_symlink() and files_in(step) == OLD
    recover()
    assert not (step / "model.bin").is_symlink() and files_in(step) == OLD


@pytest.mark.parametrize("spills", [True, False])
@forked
def test_a_disk_too_full_for_a_new_folder_spills_or_rescues(tmp_path, spills):
    """As ext4 is, where a folder takes a block."""
    fill(disk := tmpfs(tmp_path / "disk", "size=64k"))
    refuse("mkdir", errno.ENOSPC, lambda path, *_: os.path.realpath(path).startswith(str(disk)))
    os.environ.update(SavePolicy(spill_dir=str(tmp_path / "s") if spills else None).to_environment())
    if spills:
        save(disk / "step", staged=True)
        assert files_in(disk / "step") == NEW
    else:
        with pytest.raises(WriteError) as caught:
            save(disk / "step", staged=True)
        assert (os.listdir(disk), files_in(caught.value.rescued)) == (["filler"], NEW)


@forked
def test_a_slower_rank_that_writes_the_same_file_is_not_taken_for_a_later_save(tmp_path):
    def first_rank(name):
        if name == "model.bin":
            time.sleep(0.05)  # File times advance in steps of a few milliseconds.
            dies_in_child(lambda: save(tmp_path / "step", staged=False, after_each=kill_self))
            kill_self()

    write(tmp_path / "step", OLD)
    assert launch(lambda: save(tmp_path / "step", staged=False, after_each=first_rank))
    recover(tmp_path)
    assert (os.listdir(tmp_path), files_in(tmp_path / "step")) == (["step"], OLD)


@forked
def test_a_file_is_undone_that_one_rank_wrote_just_as_another_moved_the_old_one(tmp_path):
    def second_rank():
        WorkFolder.mark = mark
        transaction = FolderTransaction(str(step), SaveReport(str(step)), staged=False, dedicated=True)
        with transaction.receiving_files():
            transaction.make()
            transaction.before_write(str(step / "config.json"))
            (step / "config.json").write_bytes(b"new")
            kill_self()

    def mark_late(work, kind, name=None):
        if kind == "replaced":
            dies_in_child(second_rank)
            kill_self()
        mark(work, kind, name)

    write(step := tmp_path / "step", OLD)
    mark, WorkFolder.mark = WorkFolder.mark, mark_late
    assert launch(lambda: save(step, staged=False))
    recover(tmp_path)
    assert (os.listdir(tmp_path), files_in(step)) == (["step"], OLD)
