import mmap
import os
import subprocess
import sys

import pytest

from torchward.host.disks import writers

FORK_AND_DIE = """
import os, sys
from torchward.host.disks.writers import writing
with writing(sys.argv[1]):
    if os.fork() == 0:
        print(flush=True)
        sys.stdin.read()
        os._exit(0)
    sys.stdin.read()
"""


def test_a_mark_is_shared_and_leaves_no_file(tmp_path):
    folder = str(tmp_path)
    with writers.writing(folder):
        with writers.writing(folder):
            assert os.listdir(folder) == []
        assert writers.is_marked(folder)
    assert not writers.is_marked(folder)


def test_a_mark_dies_with_its_process_although_a_forked_worker_lives_on(tmp_path):
    command = [sys.executable, "-c", FORK_AND_DIE, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert writers.is_marked(str(tmp_path))
        job.kill()
        job.wait()
        assert not writers.is_marked(str(tmp_path))


def test_a_folder_that_cannot_be_opened_stops_nothing(tmp_path):
    (tmp_path / "file").touch()
    with writers.writing(str(tmp_path / "file" / "step_1")):
        assert not writers.is_marked(str(tmp_path / "file" / "step_1"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
@pytest.mark.parametrize("on_a_network", [False, True])
def test_a_writer_is_told_from_a_reader(tmp_path, monkeypatch, on_a_network):
    if on_a_network:
        monkeypatch.setattr(writers, "_LOCAL_FILE_SYSTEMS", ())
    (tmp_path / "link").symlink_to("file")
    for mode, expected in (("wb", True), ("rb", False)):
        with open(tmp_path / "file", mode):
            assert writers.any_open_for_writing([str(tmp_path / "link")]) is expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_file_is_open_while_it_is_read_or_mapped(tmp_path):
    (path := tmp_path / "file").write_bytes(b"x")
    with open(path, "rb") as file:
        assert writers.is_open(str(path))
        mapping = mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
    with mapping:
        assert writers.is_open(str(path))
    assert not writers.is_open(str(path))
