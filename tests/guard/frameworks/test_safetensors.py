import os
import signal

import pytest
import torch

from tests.guard.jobs import MB, dies_in_child, forked, limit_file_size, printed, protect, tmpfs
from torchward.storage import syscalls

safetensors = pytest.importorskip("safetensors")
from safetensors.torch import load_file, save_file  # noqa: E402


def tensors(megabytes):
    return {"weight": torch.zeros(megabytes * MB // 4)}


@forked
def test_a_file_has_safetensors_bytes_and_mode_and_treats_a_link_as_it_does(tmp_path):
    def save_over_link(folder):
        folder.mkdir()
        (folder / "blob").touch()
        (folder / "model.safetensors").symlink_to("blob")
        save_file(tensors(1), folder / "model.safetensors", {"format": "pt"})
        return {path.name: (path.read_bytes(), path.lstat().st_mode) for path in folder.iterdir()}

    stock = save_over_link(tmp_path / "stock")
    protect()
    assert save_over_link(tmp_path / "guarded") == stock


@forked
def test_the_file_that_replaces_another_is_the_one_that_is_synced(tmp_path):
    synced = []
    save_file(tensors(1), path := tmp_path / "model.safetensors")
    syscalls.fsync = lambda fd: synced.append(os.fstat(fd).st_ino)
    protect()
    save_file(tensors(2), path)
    assert path.stat().st_ino in synced


@forked
def test_a_full_disk_keeps_the_old_file_and_names_the_cause(tmp_path):
    path = tmpfs(tmp_path / "disk", "size=3m") / "model.safetensors"
    protect()
    save_file(tensors(1), path)
    with pytest.raises(safetensors.SafetensorError) as caught:
        save_file(tensors(4), path)
    assert "disk-full (certain)" in printed(caught.value) and "needs 4.2 MB" in printed(caught.value)
    assert (len(load_file(path)["weight"]), os.listdir(path.parent)) == (MB // 4, [path.name])


@forked
def test_a_missing_folder_raises_safetensors_own_error(tmp_path):
    protect()
    with pytest.raises(safetensors.SafetensorError):
        save_file(tensors(1), tmp_path / "missing/model.safetensors")


@forked
def test_a_file_spills(tmp_path, spill):
    path = tmpfs(tmp_path / "disk", "size=1m") / "model.safetensors"
    protect(spill_dir=spill)
    save_file(tensors(2), path)
    assert path.is_symlink() and len(load_file(path)["weight"]) == MB // 2


@forked
def test_what_a_killed_save_leaves_is_swept_by_the_next(tmp_path):
    def die_saving():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_file_size(MB)
        save_file(tensors(2), path)

    path = tmp_path / "model.safetensors"
    (tmp_path / ".tmpAb12Cd").touch()
    os.chdir("/proc")  # No core file.
    protect()
    assert dies_in_child(die_saving) == signal.SIGXFSZ
    save_file(tensors(1), path)
    assert sorted(os.listdir(tmp_path)) == [".tmpAb12Cd", path.name]
