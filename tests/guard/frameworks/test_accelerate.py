import os

import pytest
import torch

from tests.guard.jobs import MB, Listener, files_in, fill, forked, printed, protect, tmpfs

accelerate = pytest.importorskip("accelerate")


class Job:
    """Its model takes 1 MiB, and its optimizer 2 MiB more once it has taken a step."""

    def __init__(self, project=None, **naming):
        project = project and accelerate.utils.ProjectConfiguration(str(project), None, True, **naming)
        self.accelerator = accelerate.Accelerator(cpu=True, project_config=project)
        model = torch.nn.Linear(512, 512, bias=False)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def step(self):
        self.model(torch.ones(512)).sum().backward()
        self.optimizer.step()


@forked
def test_saves_leave_accelerates_files_and_count_as_one_checkpoint_each(tmp_path):
    def save_three(project, limit):
        accelerate.utils.set_seed(0)
        job = Job(project, total_limit=limit)
        for _ in range(3):
            job.step()
            job.accelerator.save_state()
        return {name: len(data) for name, data in files_in(project).items()}

    stock = [save_three(tmp_path / f"stock{limit}", limit) for limit in (1, 2)]
    run = Listener()
    protect()
    assert [save_three(tmp_path / f"guarded{limit}", limit) for limit in (1, 2)] == stock
    saved = [os.path.basename(event["path"]) for event in run.events("save-finished")]
    assert saved == ["checkpoint_0", "checkpoint_1", "checkpoint_2"] * 2


@forked
def test_the_only_checkpoint_is_not_deleted_for_one_that_cannot_be_written(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=2560k")
    protect()
    job = Job(disk, total_limit=1)
    job.accelerator.save_state()
    old = files_in(disk / "checkpoints")
    job.step()
    with pytest.raises(RuntimeError) as caught:
        job.accelerator.save_state()
    assert "disk-full (certain)" in printed(caught.value)
    assert files_in(disk / "checkpoints") == old
    job.accelerator.load_state()


@forked
def test_the_only_checkpoint_makes_way_where_there_is_room_for_just_one(tmp_path, capfd):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect()
    job = Job(disk, total_limit=1)
    for _ in range(3):
        job.step()
        job.accelerator.save_state()
    assert os.listdir(disk / "checkpoints") == ["checkpoint_2"]
    assert capfd.readouterr().err.count("no room for a second copy") == 1


@forked
def test_a_failed_overwrite_leaves_no_mixture_of_old_and_new_files(tmp_path):
    folder = tmpfs(tmp_path / "disk", "size=2560k") / "state"
    protect()
    job = Job()
    job.accelerator.save_state(folder)
    old = files_in(folder)
    job.step()
    with pytest.raises(RuntimeError):
        job.accelerator.save_state(folder)
    assert files_in(folder) == old


@forked
def test_an_overwrite_on_a_full_disk_spills_and_loads(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", f"size={4 * MB}")
    protect(spill_dir=spill)
    job = Job()
    job.accelerator.save_state(disk / "state")
    fill(disk)
    job.step()
    job.accelerator.save_state(disk / "state")
    saved = job.model.weight.clone()
    job.step()
    job.accelerator.load_state(disk / "state")
    assert torch.equal(job.model.weight, saved)
