"""Ordinary scripts (plain torch, Lightning, `Trainer`, `torch.distributed.checkpoint`) end as if nothing happened."""

import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import SHARED, needs_shared, run

pytestmark = [needs_shared, pytest.mark.slow]

KILLER = Path(__file__).with_name("kill_in_third_save.py")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
OFFLINE = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


@dataclass
class Job:
    name: str
    ending: str = ""
    files: dict | None = None

    def command(self, *wrapper):
        launcher = TORCHRUN if self.name == "ddp" else []
        return [sys.executable, *launcher, *wrapper, SHARED / "jobs" / f"{self.name}_train.py", "out"]


def ending_of(result):
    assert result.returncode == 0, result.stderr
    return re.findall(r"done step 60 loss \S+", result.stdout)[0]


def files_in(folder):
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=["plain", "lightning", "hf", "ddp"])
def job(request, tmp_path_factory):
    """The job, with what an undisturbed run without torchward gives."""
    job, folder = Job(request.param), tmp_path_factory.mktemp("undisturbed")
    job.ending = ending_of(run(*job.command(), cwd=folder, env=OFFLINE))
    job.files = files_in(folder / "out")
    shutil.rmtree(folder)
    return job


def test_undisturbed_job_gives_the_same_results(job, jobs):
    result = jobs.run(job.command(), "--checkpoint-dir", "out", env=OFFLINE)
    assert ending_of(result) == job.ending
    assert files_in(jobs.folder / "out").keys() == job.files.keys()
    assert "torchward" not in result.stderr
    assert jobs.report["findings"] == []


def test_job_resumes_after_a_full_disk(job, jobs, mounts):
    mounts.tmpfs(jobs.folder / "out", f"size={int(sum(job.files.values()) / 6 * 2.4)}")
    command = jobs.command(job.command(), "--checkpoint-dir", "out")
    assert mounts.run(*command, cwd=jobs.folder, env=OFFLINE).returncode == 1
    assert jobs.answer == ("disk-full", "certain", "error")
    assert jobs.report["findings"][0]["evidence"][0]["rank"] in ((0, 1) if job.name == "ddp" else (None, 0))
    mounts.remount(jobs.folder / "out", "size=200m")
    result = mounts.run(*command, cwd=jobs.folder, env=OFFLINE)
    assert "resumed from step 20" in result.stdout
    assert ending_of(result) == job.ending


def test_job_is_restarted_after_a_kill_in_its_third_save(job, jobs):
    result = jobs.run(job.command(KILLER), "--restarts", 1, env=OFFLINE)
    assert "resumed from step 20" in result.stdout, result.stderr
    assert ending_of(result) == job.ending


def test_job_resumes_past_what_a_kill_left_when_it_had_no_protection(job, jobs):
    assert run(*job.command(KILLER), cwd=jobs.folder, env={**OFFLINE, "TMPDIR": jobs.folder}).returncode != 0
    result = jobs.run(job.command(), "--checkpoint-dir", "out", env=OFFLINE)
    assert "resumed from step 20" in result.stdout, result.stderr
    assert ending_of(result) == job.ending


@pytest.mark.parametrize("rank", [0, 1])
def test_failed_save_is_put_down_to_the_rank_that_met_it(jobs, mounts, rank):
    mounts.tmpfs(jobs.folder / f"disk{rank}", "size=64k")
    (jobs.folder / f"disk{1 - rank}").mkdir()
    script = jobs.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        torch.save(torch.zeros(100_000), f"disk{dist.get_rank()}/model.pt")
        dist.barrier()
    """)
    mounts.run(*jobs.command([sys.executable, *TORCHRUN, script[1]]), cwd=jobs.folder, env=OFFLINE)
    assert jobs.answer == ("disk-full", "certain", "error")
    assert jobs.report["findings"][0]["evidence"][0]["rank"] == rank
