import json
import os
import sys

import pytest

from tests.host.trees import write_tree
from torchward.doctor import quick_checks
from torchward.doctor.facts import folder

SCRIPT = """
import json, sys
from torchward.doctor import quick_checks
findings = quick_checks(*json.loads(sys.argv[1]))
assert all(finding.severity == "warning" for finding in findings)
assert not {"psutil", "torch"} & set(sys.modules)
print(*(finding.cause for finding in findings))
"""


@pytest.fixture
def warnings(mounts, tmp_path):
    def run(checkpoint_dir=None, spill_dir=None, program=sys.executable, without=(), setup=":"):
        arguments = json.dumps([checkpoint_dir, spill_dir, [str(program), "train.py"], without])
        result = mounts.run(
            "bash", "-c", f'{setup}; exec "$@"', "-", sys.executable, "-c", SCRIPT, arguments, cwd=tmp_path
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return run


def test_a_job_that_can_work_gets_no_warning_and_nothing_is_created(warnings, mounts, tmp_path):
    disk = mounts.tmpfs(tmp_path / "disk", "size=1m")
    assert warnings("disk/not/yet", "spill") == []
    assert warnings("s3://bucket/ckpt") == []
    assert (os.listdir(disk), os.listdir(tmp_path)) == ([], ["disk"])


def test_no_room_for_the_next_checkpoint_is_reported_unless_it_can_be_spilled(warnings, mounts, tmp_path):
    (mounts.tmpfs(tmp_path / "disk", "size=1m") / "step-1.pt").write_bytes(bytes(600_000))
    assert warnings("disk") == ["disk-full"]
    assert warnings("disk", "spill") == []
    assert warnings("disk", "spill", without=["saves"]) == ["disk-full"]
    assert warnings("disk", "spill", setup="ulimit -f 500") == ["file-too-large"]


def test_a_disk_with_no_byte_free_is_reported_before_the_first_checkpoint(warnings, mounts, tmp_path):
    (mounts.tmpfs(tmp_path / "disk", "size=1m") / "data.tar").write_bytes(bytes(1 << 20))
    assert warnings("disk") == ["disk-full"]


def test_a_folder_that_takes_no_file_is_reported(warnings, mounts, tmp_path):
    mounts.tmpfs(tmp_path / "disk", "size=1m,ro")
    assert warnings("disk/ckpt") == warnings(None, "disk/spill") == ["read-only-filesystem"]


def test_a_spill_folder_on_the_checkpoints_own_disk_is_reported(warnings):
    assert warnings("ckpt", "spill") == ["disk-full"]


def test_what_the_guard_prevents_is_reported_only_when_it_is_off(warnings, mounts):
    mounts.tmpfs("/dev/shm", "size=64m")
    assert warnings(setup="ulimit -Sn 64") == []
    assert warnings(setup="ulimit -Sn 64", without=["shm"]) == ["fd-exhausted", "shm-exhausted"]
    assert warnings(setup="ulimit -n 64") == ["fd-exhausted"]


def test_an_old_numpy_is_reported_only_where_its_bug_can_occur(warnings, tmp_path):
    write_tree(tmp_path, {"env/bin/python": "", "env/lib/python3.9/site-packages/numpy-1.22.4.dist-info/METADATA": ""})
    (python := tmp_path / "env/bin/python").chmod(0o755)
    assert warnings(program=python) == []
    assert warnings(program=python, setup="ulimit -v 8000000") == ["numpy-zero-size-bug"]


def test_a_check_that_breaks_never_stops_the_job(tmp_path, monkeypatch):
    assert quick_checks("a\0b", "x" * 5000, []) == []
    monkeypatch.setattr(folder, "read_folder", lambda path: 1 / 0)
    assert quick_checks(str(tmp_path), None, ["python"]) == []
