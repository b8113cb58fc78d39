import os
import subprocess
import sys

import pytest

from torchward.storage.lock import lock_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and flock")

HOLDS_AND_FORKS = """
import os, sys
from torchward.storage.lock import lock_folder
lock = lock_folder(sys.argv[1])
if os.fork() == 0:
    print(flush=True)
sys.stdin.read()
"""


def test_a_killed_job_holds_no_lock_although_its_worker_lives(tmp_path):
    command = [sys.executable, "-c", HOLDS_AND_FORKS, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(OSError, match=f"process {job.pid} on"):
            lock_folder(str(tmp_path))
        job.kill()
        job.wait()
        lock_folder(str(tmp_path)).release()
    assert os.listdir(tmp_path) == []


def test_a_read_only_folder_is_used_without_a_lock(tmp_path, mounts):
    folder = mounts.tmpfs(tmp_path / "disk", "ro")
    lock_folder(str(folder)).release()
    assert os.listdir(folder) == []
