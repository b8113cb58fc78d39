"""Out-of-memory kills by a real kernel, in a cgroup v2 container."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.platforms.guest.machine import Guest
from tests.support.processes import TORCHWARD

pytestmark = pytest.mark.timeout(1800)

SCRIPTS = Path(__file__).with_name("guest")


@pytest.fixture(scope="module")
def guest():
    machine = Guest()
    try:
        machine.shell("mkdir /mnt/volume; mount -t tmpfs tmpfs /mnt/volume")
        yield machine
    finally:
        machine.close()


@pytest.fixture(autouse=True)
def _empty_volume(guest):
    guest.shell("rm -rf /mnt/volume/.torchward-runs")


def in_container(*command, whole):
    return shlex.join(map(str, ["bash", SCRIPTS / "container.sh", int(whole), *command]))


def job(how):
    return [*TORCHWARD, "run", "--", sys.executable, SCRIPTS / "hungry.py", how, "--output=/mnt/volume/out"]


def run_job(guest, how, *, whole):
    """Unless it does so at once, the job starts to eat memory when the record on its volume has a sample."""
    sampled = "until grep -qsr job-memory /mnt/volume/.torchward-runs; do sleep 1; done; touch /run/watched"
    start = f"rm -f /run/watched; bash -c '{sampled}' >/dev/null 2>&1 &"
    return guest.run(f"{start}\n{in_container(*job(how), whole=whole)}; code=$?; kill $! 2>/dev/null; exit $code")


def first_finding(guest):
    return json.loads(guest.shell("cat /mnt/volume/.torchward-runs/*/report.json"))["findings"][0]


def test_a_job_that_is_killed_alone_is_told_its_limit_however_soon_that_happens(guest):
    done = run_job(guest, "at-once", whole=False)
    assert done.returncode == 137, done.stderr
    assert "oom-killed (certain)  The kernel killed" in done.stderr
    assert "the limit is 157 MB; the measured peak is 157 MB" in first_finding(guest)["details"]


def test_a_job_that_grew_until_it_was_killed_is_named(guest):
    done = run_job(guest, "slowly", whole=False)
    assert "oom-killed (certain)  The kernel killed python" in done.stderr
    assert "close to its memory limit" not in done.stderr


def test_a_parent_that_fails_after_its_child_was_killed_is_not_named_as_the_victim(guest):
    done = run_job(guest, "child-then-bug", whole=False)
    assert done.returncode == 1 and "KeyError: 'result'" in done.stderr, done.stderr
    finding = first_finding(guest)
    assert finding["cause"] == "oom-killed"
    assert f"pid {json.loads(guest.shell('grep -hr attempt-started /mnt/volume'))['pid']})" not in json.dumps(finding)


def test_a_job_that_exits_0_is_told_that_its_child_was_killed(guest):
    done = run_job(guest, "child", whole=False)
    assert done.returncode == 0, done.stderr
    assert "because memory ran out" in done.stderr and "The job exited 0" in done.stderr
    assert first_finding(guest)["severity"] == "warning"


def test_where_run_dies_with_the_job_it_warns_first_and_a_new_container_reports_why(guest):
    done = run_job(guest, "slowly", whole=True)
    assert done.returncode == 137, done.stderr
    assert "The job is close to its memory limit" in done.stderr and "The kernel killed" not in done.stderr
    report = json.loads(guest.shell(in_container(*TORCHWARD, "report", "--json", whole=True)))
    finding = report["findings"][0]
    assert (finding["cause"], finding["confidence"], finding["severity"]) == ("oom-killed", "likely", "error")


def test_the_next_run_tells_of_a_kill_that_came_too_fast_for_a_warning(guest):
    assert run_job(guest, "at-once", whole=True).returncode == 137
    again = guest.run(in_container("env", "FIXED=1", *job("at-once"), whole=True))
    assert again.returncode == 0, again.stderr
    assert "was probably killed because memory ran out" in again.stderr
