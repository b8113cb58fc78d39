import os
from pathlib import Path

import pytest
import torch

from tests.guard.frameworks.kills import kill_points, launch, recover, visible_files
from tests.guard.jobs import MB, Listener, files_in, fill, forked, leave_no_room_elsewhere, printed, protect, tmpfs
from torchward.guard.saves import ranks as saving_ranks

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
            assert job.accelerator.save_state().parent == project / "checkpoints"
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


@pytest.mark.parametrize("elsewhere", [True, False], ids=["with a safety copy", "with no room anywhere"])
@forked
def test_the_only_checkpoint_makes_way_where_there_is_room_for_just_one(tmp_path, capfd, elsewhere):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    if not elsewhere:
        leave_no_room_elsewhere(tmp_path)
    protect()
    job = Job(disk, total_limit=1)
    for _ in range(3):
        job.step()
        job.accelerator.save_state()
    assert os.listdir(disk / "checkpoints") == ["checkpoint_2"]
    assert capfd.readouterr().err.count("no room for a second copy") == (not elsewhere)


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


@pytest.mark.parametrize(
    ("ranks", "naming", "hook"),
    [(1, True, False), (1, False, False), (2, False, False), (1, True, True), (2, False, True)],
    ids=["automatic names", "one folder", "two ranks", "automatic names and a hook", "two ranks and a hook"],
)
@forked
def test_every_kill_point_leaves_the_old_state_or_the_new_one(tmp_path, ranks, naming, hook):
    def write_extra(models, weights, folder):
        assert os.path.dirname(folder) == str(out / "checkpoints")
        Path(folder, "extra.txt").write_text(str(models[0].state_dict().popitem()[1].sum()))

    def save(steps, arm=lambda: None):
        accelerate.utils.set_seed(steps)
        protect()
        job = Job(out if naming else None, **({"total_limit": 1, "iteration": steps} if naming else {}))
        if hook:
            job.accelerator.register_save_state_pre_hook(write_extra)
        for _ in range(steps):
            job.step()
        arm()
        job.accelerator.save_state(str(out / "checkpoints/state"))

    def latest():
        """What `load_state` picks."""
        return visible_files(max((out / "checkpoints").iterdir()))

    out = tmp_path / "out"
    launch(lambda: save(1), ranks)
    states = [latest()]
    for _ in kill_points(out, lambda arm: save(2, arm), ranks, stride=5 if hook else 1):
        left = latest()
        recover(out, out / "checkpoints")
        assert left == latest() or hook
        assert not list(out.rglob(".torchward-*"))
        states += [] if latest() in states else [latest()]
    assert len(states) == 2 and states[0].keys() == states[1].keys()
    assert all(states[0][name] != states[1][name] for name in states[0])


@forked
def test_a_save_from_the_main_process_alone_does_not_hang_the_others(tmp_path):
    def job():
        protect()
        saving_ranks.JOIN_SECONDS = 0.1
        job = Job()
        for _ in range(2):
            if job.accelerator.is_main_process:
                job.accelerator.save_state(tmp_path / "state")
            job.step()

    launch(job, ranks=2)
    assert sorted(files_in(tmp_path)) == [
        f"state/{name}" for name in ("model.safetensors", "optimizer.bin", "random_states_0.pkl")
    ]
