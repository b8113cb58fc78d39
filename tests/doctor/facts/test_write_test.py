import errno
import os
import threading

import pytest

from torchward.doctor.facts import machine
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.write_test import try_writing_in
from torchward.storage import syscalls
from torchward.storage.files import commit


@pytest.fixture(params=["unnamed", "named, as on NFS"], autouse=True)
def _both_kinds_of_temporary_file(request, monkeypatch):
    if request.param != "unnamed":
        monkeypatch.setattr(commit, "_O_TMPFILE", 0)


def failing(error):
    def call(*arguments):
        raise error

    return call


def test_neither_a_file_nor_a_folder_is_left(tmp_path):
    folder = try_writing_in(str(tmp_path / "not/yet"))
    assert (folder.write_errno, folder.exists, os.listdir(tmp_path)) == (None, False, [])


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_ctrl_c_leaves_nothing(tmp_path, monkeypatch, call):
    monkeypatch.setattr(syscalls, call, failing(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        try_writing_in(str(tmp_path))
    assert os.listdir(tmp_path) == []


def test_a_quota_that_shows_only_on_sync_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(syscalls, "fsync", failing(OSError(errno.EDQUOT, "Disk quota exceeded")))
    assert (try_writing_in(str(tmp_path)).write_errno, os.listdir(tmp_path)) == (errno.EDQUOT, [])


def test_the_largest_file_is_the_one_that_the_file_system_takes(tmp_path):
    if (largest := try_writing_in(str(tmp_path)).largest_file) is None:
        pytest.skip("this file system has no limit within reach")
    with open(tmp_path / "sparse", "wb") as file, pytest.raises(OSError, match="File too large"):
        file.truncate(largest + 1)
    os.truncate(tmp_path / "sparse", largest)
    (tmp_path / "sparse").unlink()


def test_a_mount_that_does_not_answer_is_given_up_on(tmp_path, monkeypatch):
    revived = threading.Event()
    monkeypatch.setattr(machine, "read_folder", lambda path: revived.wait())
    monkeypatch.setattr(machine, "MOUNT_TIMEOUT_SECONDS", 0.01)
    with pytest.raises(TimeoutError, match="has not answered"):
        machine.gather_facts(Job(checkpoint_dir=str(tmp_path)), python=None)
    revived.set()
