import errno
import os
import shutil

import pytest

from tests.storage.faults import each_failure, power_losses
from torchward.record.save_report import SaveReport
from torchward.storage import folders
from torchward.storage.folders import recovery
from torchward.storage.folders.transaction import FolderTransaction
from torchward.storage.save import FileContent, save_file

OBSERVER = SaveReport("step")
OLD, NEW = {"index": b"old", "shard": b"old shard"}, {"index": b"new", "shard": b"new shard"}


def lay_out(folder, tree):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, data in tree.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def holding(files):
    return {f"step/{name}": data for name, data in (files or {}).items()}


def save(folder, staged=True):
    transaction = FolderTransaction(str(folder / "step"), OBSERVER, staged=staged, dedicated=True, strict=True)
    try:
        with transaction.receiving_files():
            transaction.make()
            for name, data in NEW.items():
                save_file(
                    os.path.join(transaction.folder, name),
                    FileContent(lambda temp, data=data: temp.write(data)),
                    OBSERVER,
                    strict=True,
                )
        transaction.commit()
    finally:
        transaction.abort()


def after_a_restart(folder):
    folders.sweep(str(folder))
    recovery.recover_in(str(folder))
    for entry in folder.glob("*pending~"):
        if not entry.stat().st_size:  # The journal removes an empty entry only after a minute.
            entry.unlink()
    assert set(os.listdir(folder)) <= {"step"}
    return {path.name: path.read_bytes() for path in (folder / "step").iterdir()} if os.listdir(folder) else None


@pytest.mark.parametrize("old", [OLD, None], ids=["replace", "new"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "io"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("staged", [True, False], ids=["staged", "in place"])
def test_a_folder_is_whole_whichever_call_fails(tmp_path, old, error, staged):
    for call, raised in each_failure(lambda: lay_out(tmp_path, holding(old)), lambda: save(tmp_path, staged), error):
        assert after_a_restart(tmp_path) in ([old, NEW] if raised else [NEW]), call


@pytest.mark.parametrize("old", [OLD, None], ids=["replace", "new"])
def test_a_folder_is_whole_after_a_power_loss_at_any_point(tmp_path, old):
    lay_out(tmp_path / "run", holding(old))
    for finished, tree in power_losses(tmp_path / "run", lambda: save(tmp_path / "run")):
        lay_out(tmp_path / "rebooted", tree)
        assert after_a_restart(tmp_path / "rebooted") in ([NEW] if finished else [old, NEW])


def test_a_folder_is_never_seen_half_removed(tmp_path):
    lay_out(tmp_path / "run", holding(OLD))
    for _, tree in power_losses(tmp_path / "run", lambda: folders.remove(str(tmp_path / "run" / "step"))):
        lay_out(tmp_path / "rebooted", tree)
        assert after_a_restart(tmp_path / "rebooted") in (OLD, None)


def test_removing_never_follows_a_symlink(tmp_path):
    lay_out(tmp_path / "elsewhere", OLD)
    lay_out(tmp_path / "step", OLD)
    (tmp_path / "step" / "inner").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for name in ("step", "link"):
        folders.remove(str(tmp_path / name))
    assert os.listdir(tmp_path) == ["elsewhere"]
    assert sorted(os.listdir(tmp_path / "elsewhere")) == sorted(OLD)


def test_a_file_in_the_place_of_a_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        folders.make_folder(str(tmp_path / "file"))
