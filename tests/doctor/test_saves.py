"""What `doctor` says of a folder's file system. `tests/platforms/test_mounts.py` runs it on mounts."""

import errno
import fcntl
import os
from dataclasses import replace

import psutil
import pytest

from tests.doctor.test_checkup import folder, python
from torchward.doctor.checks.saves import check_saves
from torchward.doctor.checks.space import check_quota
from torchward.doctor.checkup import run_checks
from torchward.doctor.facts import machine, write_test
from torchward.doctor.facts.folder import Abilities
from torchward.doctor.facts.job import Job


def raising(error):
    def call(*arguments, **options):
        raise error

    return call


def test_the_steps_of_a_save_are_tried_and_leave_nothing(tmp_path):
    assert (write_test.try_saving_in(str(tmp_path / "new")), os.listdir(tmp_path)) == (Abilities(), [])


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", raising(OSError(errno.ENOSYS, "Function not implemented")))
    finding = check_saves(replace(folder(type="lustre"), abilities=write_test.try_saving_in(str(tmp_path)))).finding
    assert (finding.cause, finding.severity) == ("file-locked", "warning")
    assert "-o flock" in finding.fixes[1].text


@pytest.mark.parametrize(("kind", "status"), [("nfs4", "skipped"), ("cifs", "skipped"), ("ext4", "ok")])
def test_a_quota_that_cannot_be_read_is_not_ok(kind, status):
    assert check_quota(Job(), folder(type=kind), None, []).status == status


@pytest.mark.parametrize(
    ("probe", "check"),
    [
        ("machine_memory", "memory"),
        ("find_cgroup", "memory"),
        ("read_gpus", "gpus"),
        ("read_quotas", "quota"),
        ("rlimit", "open-files"),
        ("tightest_task_limit", "processes"),
        ("measure_checkpoints", "space"),
        ("try_saving_in", "saves"),
    ],
)
def test_a_probe_that_raises_costs_only_its_own_checks(tmp_path, monkeypatch, probe, check):
    monkeypatch.setattr(machine, probe, raising(RuntimeError("no such call")))
    job = Job(checkpoint_dir=str(tmp_path), checkpoint_size=1000, keep=2, workers=2, batch_bytes=1000)
    checks = {each.name: each for each in run_checks(job, machine.gather_facts(job, python())).checks}
    assert (checks[check].status, checks["write"].status) == ("skipped", "ok")
    assert "RuntimeError: no such call" in checks[check].fact


def test_a_drive_that_cannot_be_listed_does_not_stop_the_write_test(tmp_path, monkeypatch):
    monkeypatch.setattr("torchward.doctor.facts.folder.mount_at", lambda path: None)
    monkeypatch.setattr(psutil, "disk_partitions", raising(OSError(errno.EINVAL, "Invalid function")))
    assert write_test.try_writing_in(str(tmp_path)).write_errno is None
