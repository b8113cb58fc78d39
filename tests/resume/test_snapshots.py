"""The stored format. The files in `stored/v1-resume` are never changed: a new version adds its own."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from torchward.record import events

STORED = Path(__file__).parents[1] / "stored/v1-resume"


@pytest.fixture
def job(script):
    job = script("")
    shutil.copytree(STORED / "state", job.state)
    for folder in (job.folder, job.root / "unbroken"):
        shutil.copy(STORED / "train.py", folder)
    return job


def test_a_snapshot_of_version_1_resumes_exactly(job):
    assert torch.load(job.state / "step-00000007.pt", weights_only=True)["model"]["weight"].shape == (1, 2)
    launch = job.run()
    assert (launch.one(events.Resumed).step, launch.one(events.Resumed).verdict) == (7, "exact")
    assert launch.output == job.unbroken().output


def test_a_snapshot_of_a_later_version_is_refused(job):
    path = job.state / "resume-00000007.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    assert "newer torchward" in job.run().one(events.ResumeRefused).reason


def test_a_snapshot_without_its_notes_is_refused_and_kept(job):
    (job.state / "resume-00000007.json").write_text("{")
    assert "no notes" in job.run().one(events.ResumeRefused).reason
    assert (job.state / "step-00000007.pt").exists()


def test_a_snapshot_of_version_1_from_two_ranks_resumes_exactly(script):
    job, stored = script(""), STORED.with_name("v1-resume-two-ranks")
    job.ranks = 2
    for folder in (job.folder, job.root / "unbroken"):
        shutil.copy(stored / "train.py", folder)
    shutil.copytree(stored / "state", job.state)
    launch = job.run()
    assert [each.verdict for each in launch.all(events.Resumed)] == ["exact"] * 2
    assert launch.result == job.unbroken().result
