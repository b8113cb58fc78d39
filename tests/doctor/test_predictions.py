"""On real mounts and limits, doctor predicts the fault that a real job then meets, and both pass after the fix."""

import json
import os
import re
import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.support.processes import TORCHWARD, run

pytestmark = pytest.mark.slow

JOB = [sys.executable, Path(__file__).with_name("job.py")]
MIB = 1 << 20
ONE_THREAD = {"OMP_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1}
SAVE_FLAGS = ["--checkpoint-size", "2MiB", "--keep", 2]


def predict(run, cause, error, flags, job, fix, setup=""):
    """`setup` is shell text that goes before each command. `fix` takes the finding, and may return more of it."""

    def in_shell(*command):
        return run("bash", "-ec", f"{setup}\n$WRAPPER {shlex.join(map(str, command))}", env=ONE_THREAD)

    before = in_shell(*TORCHWARD, "doctor", "--quick", "--json", *flags)
    assert (before.returncode, before.stderr) == (1, ""), before.stdout
    finding = json.loads(before.stdout)["findings"][0]
    assert (finding["cause"], finding["severity"]) == (cause, "error")
    failed = in_shell(*JOB, *job)
    assert failed.returncode != 0
    assert re.search(error, failed.stderr)

    setup += f"\n{fix(finding) or ''}"
    after = in_shell(*TORCHWARD, "doctor", "--quick", *flags)
    assert after.returncode == 0, after.stdout + after.stderr
    survived = in_shell(*JOB, *job)
    assert survived.returncode == 0, survived.stderr


@pytest.fixture
def predicts(mounts, tmp_path):
    return partial(predict, partial(mounts.run, cwd=tmp_path))


def pasted(word):
    return lambda finding: next(fix["command"] for fix in finding["fixes"] if word in (fix["command"] or ""))


def saving(folder):
    return ["--checkpoint-dir", folder, *SAVE_FLAGS], ["save", folder, 2 * MIB, 2]


def loading(workers, size=1000):
    return ["--workers", workers, "--batch-bytes", size], ["load", workers, size]


@pytest.mark.parametrize(
    ("cause", "error", "broken", "mended"),
    [
        ("disk-full", "No space left", "size=5m", "size=6m"),
        ("inodes-exhausted", "No space left", "size=8m,nr_inodes=4", "nr_inodes=5"),
        ("read-only-filesystem", "Read-only file system", "size=8m,ro", "rw"),
    ],
)
def test_a_disk_that_is_just_too_small_or_read_only(predicts, mounts, tmp_path, cause, error, broken, mended):
    disk = mounts.tmpfs(tmp_path / "disk", broken)

    def mend(finding):
        shutil.rmtree(disk / "ckpt", ignore_errors=True)
        mounts.remount(tmp_path / "disk", mended)

    predicts(cause, error, *saving("disk/ckpt"), mend)


def test_a_folder_that_is_not_ours(predicts, tmp_path):
    (tmp_path / "ckpt").mkdir(0o555)
    unprivileged = "WRAPPER='unshare -U'"
    predicts("permission-denied", "Permission denied", *saving("ckpt"), lambda _: "chmod u+w ckpt", unprivileged)


def test_a_link_to_a_disk_that_is_not_mounted(predicts, tmp_path):
    (tmp_path / "out").symlink_to("mnt")
    predicts("missing-directory", "File exists", *saving("out/ckpt"), lambda finding: (tmp_path / "mnt").mkdir())


def test_a_limit_on_the_size_of_files(predicts):
    predicts("file-too-large", "File too large", *saving("ckpt"), pasted("ulimit -f"), "ulimit -Sf 2000")


def test_a_small_dev_shm(predicts, mounts):
    mounts.tmpfs("/dev/shm", "size=8m")
    predicts("shm-exhausted", "No space left", *loading(2, 2 * MIB), lambda _: mounts.remount("/dev/shm", "size=13m"))


def test_a_read_only_dev_shm(predicts, mounts):
    mounts.tmpfs("/dev/shm", "size=8m,ro")
    predicts("shm-exhausted", "Read-only", *loading(2), lambda finding: mounts.remount("/dev/shm", "rw"))


def test_too_few_open_files(predicts):
    refused = "Too many open files|exited unexpectedly"  # A worker may lack the descriptor to print a traceback.
    predicts("fd-exhausted", refused, *loading(8), pasted("ulimit -n"), "ulimit -Sn 41")


def test_a_limit_on_the_address_space(predicts):
    refused = "(?i)memory|bad_alloc|failed to map"
    predicts("host-oom", refused, *loading(1), pasted("ulimit -v"), "ulimit -Sv 300000")


def test_a_limit_on_the_size_of_files_that_a_batch_exceeds(predicts):
    predicts("file-too-large", "File too large", *loading(1, 2 * MIB), pasted("ulimit -f"), "ulimit -Sf 2000")


@pytest.mark.parametrize("limit", [1, 12])
def test_too_few_processes(tmp_path, limit):
    """The kernel exempts root, so this runs as a user who has no other process, and may still read our files."""
    stranger = f"setpriv --reuid={10**9 + os.getpid()} --inh-caps=+dac_override --ambient-caps=+dac_override"
    if run("sh", "-c", f"{stranger} true").returncode:
        pytest.skip("needs root and setpriv")
    setup = f"WRAPPER='exec {stranger}'; export USER=stranger; ulimit -Su {limit}"
    refused = "can't start new thread|temporarily unavailable"
    predict(partial(run, cwd=tmp_path), "thread-limit", refused, *loading(4), pasted("ulimit -u"), setup)


def test_a_tmpdir_too_long_for_a_socket(predicts, mounts, tmp_path):
    if sys.version_info >= (3, 13):
        pytest.skip("later releases fall back on /tmp")
    long = tmp_path / ("x" * 80)
    long.mkdir()
    mounts.tmpfs("/mnt", "size=100m")
    setup = f"export TMPDIR={long} HOME=/mnt"
    predicts("loader-timeout", "AF_UNIX path too long", *loading(1), pasted("TMPDIR"), setup)
