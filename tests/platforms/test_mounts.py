"""Wherever plain torch can save, torchward can: on real rclone mounts, and on stand-ins for the others."""

import errno
import json
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import torchward
import torchward.checkpoint.distributed.shard_loading
import torchward.checkpoint.distributed.shard_saving
from tests.checkpoint.test_checkpoints import count_to
from tests.guard.frameworks.kills import launch, recover
from tests.guard.jobs import MB, dies_in_child, forked, kill_self, protect
from tests.platforms.mounts import mount, require_fuse
from tests.platforms.namespaces import wait_for
from tests.support.processes import torchward as command
from torchward.storage import places, syscalls

STRICT_MOUNTPOINT = "mountpoint"
MOUNTPOINT = "mountpoint --allow-overwrite --allow-delete"
WRITE_BACK = "rclone --vfs-cache-mode writes"
OVERWRITING = [
    MOUNTPOINT,
    "mountpoint --allow-overwrite --unnamed",
    "gcsfuse --unnamed",
    "cifs",
    "rclone --vfs-cache-mode off",
    WRITE_BACK,
]
ALL = [STRICT_MOUNTPOINT, *OVERWRITING]


@pytest.fixture(autouse=True)
def _fuse(tmp_path, monkeypatch):
    require_fuse()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


class OtherPickle:
    """Makes the guard hand the file to torch's own writer."""

    Pickler, __name__ = pickle.Pickler, "other"


def weights(value, size=MB // 2):
    return {"w": torch.full((size,), float(value))}


def value_in(path):
    return torch.load(path)["w"][-1].item()


def can_delete(kind):
    return not kind.startswith("mountpoint") or "--allow-delete" in kind


def local_copies(tmp_path):
    return [path for path in (tmp_path / "state").rglob("*") if not path.is_dir()]


def steps_in(folder):
    return sorted(int(name[5:13]) for name in os.listdir(folder) if name.startswith("step-"))


def kill_in_upload_to(folder):
    def half_write(fd, data, write=syscalls.write):
        if os.readlink(f"/proc/self/fd/{fd}").startswith(str(folder)) and len(data) > 500:
            write(fd, data[: len(data) // 2])
            kill_self()
        return write(fd, data)

    syscalls.write = half_write


@pytest.mark.parametrize("kind", OVERWRITING)
@forked
def test_every_writer_creates_and_overwrites_a_file_and_leaves_nothing_else(tmp_path, kind, capfd):
    def with_open(state, path):
        with open(path, "wb") as file:
            torch.save(state, file)

    writers = {
        "library": torchward.save,
        "background": lambda state, path: torchward.save_async(state, path).result(),
        "guard": lambda state, path: torch.save(state, path),
        "torchs_writer": lambda state, path: torch.save(state, path, pickle_module=OtherPickle()),
        "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
        "open": with_open,
    }
    folder = mount(tmp_path, kind).path
    protect()
    for value in (1, 2):
        for name, save in writers.items():
            save(weights(value), folder / f"{name}.pt")
            assert value_in(folder / f"{name}.pt") == value, name
        safetensors.torch.save_file(weights(value), folder / "model.safetensors")
        assert safetensors.torch.load((folder / "model.safetensors").read_bytes())["w"][-1] == value
    assert sorted(os.listdir(folder)) == sorted([*(f"{name}.pt" for name in writers), "model.safetensors"])
    assert not local_copies(tmp_path)
    assert "torchward" not in capfd.readouterr().err


@forked
def test_export_saves_where_locks_are_mandatory(tmp_path):
    program = torch.export.export(torch.nn.Identity(), (torch.ones(2),))
    folder = mount(tmp_path, "cifs").path
    protect()
    for _ in range(2):
        torch.export.save(program, folder / "model.pt2")
    assert torchward.check(folder / "model.pt2")[0].verdict == "ok"


@pytest.mark.parametrize("has_local_room", [True, False])
@forked
def test_a_save_is_uploaded_once_and_no_temporary_file_is(tmp_path, has_local_room):
    mounted = mount(tmp_path, "mountpoint --allow-overwrite")
    if not has_local_room:
        places.spare_room = lambda folder: 0
    protect()
    for value, save in enumerate([torchward.save, torch.save, torchward.save]):
        save(weights(value, 5 * MB), mounted.path / "model.pt")
    torch.save(weights(3), mounted.path / "model.pt", pickle_module=OtherPickle())
    assert [name for name, _ in mounted.logged("upload")] == ["model.pt"] * 4
    assert value_in(mounted.store / "model.pt") == 3


@forked
def test_an_overwrite_that_the_mount_forbids_fails_as_torchs_does_and_leaves_nothing(tmp_path):
    mounted = mount(tmp_path, STRICT_MOUNTPOINT)
    torchward.save(weights(1), path := mounted.path / "model.pt")
    with pytest.raises(RuntimeError) as plain:
        torch.save(weights(2), path)
    with pytest.raises(torchward.SaveError) as caught:
        torchward.save(weights(2), path)
    protect()
    with pytest.raises(RuntimeError) as guarded:
        torch.save(weights(2), path)
    assert (caught.value.errno, str(guarded.value)) == (errno.EPERM, str(plain.value))
    assert "--allow-overwrite" in caught.value.findings[0].details[0]
    assert (mounted.stored(), value_in(path), local_copies(tmp_path)) == (["model.pt"], 1, [])


@forked
def test_an_upload_that_a_kill_cut_short_is_completed_from_the_local_copy(tmp_path):
    def job():
        kill_in_upload_to(folder)
        torchward.save(weights(2), folder / "model.pt")

    folder = mount(tmp_path, MOUNTPOINT).path
    torchward.save(weights(1), folder / "model.pt")
    assert dies_in_child(job) == signal.SIGKILL
    assert os.path.getsize(folder / "model.pt") < 2 * MB
    assert "has now been completed" in recover()[0]
    assert (value_in(folder / "model.pt"), local_copies(tmp_path)) == (2, [])


@pytest.mark.parametrize("kind", [STRICT_MOUNTPOINT, "mountpoint --allow-delete", MOUNTPOINT])
@pytest.mark.parametrize("machine", ["same", "another"])
@forked
def test_a_job_that_was_killed_in_an_upload_gets_past_that_step(tmp_path, kind, machine):
    def job():
        kill_in_upload_to(folder)
        count_to(folder, 2)

    folder = mount(tmp_path, kind).path / "run"
    count_to(folder, 1)
    assert dies_in_child(job) == signal.SIGKILL
    if machine == "another":
        os.environ["XDG_STATE_HOME"] = str(tmp_path / "another")
    count_to(folder, 2)
    assert torchward.Checkpoints(folder).restore(state := {"count": 0}) == state["count"] == 2


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("ranks", [1, 2])
@forked
def test_checkpoints_save_prune_and_resume(tmp_path, kind, ranks, capfd):
    def train(total):
        state = {"w": torch.zeros(3)}
        with torchward.Checkpoints(folder, keep=2) as checkpoints:
            for _ in checkpoints.steps(state, total, every=1):
                state["w"] += 1
        assert state["w"][0] == total

    mounted = mount(tmp_path, kind)
    folder = mounted.path / "run"
    assert not launch(lambda: (train(3), train(5)), ranks)
    assert steps_in(folder) == ([4, 5] if can_delete(kind) else [1, 2, 3, 4, 5])
    assert {each.verdict for each in torchward.check(folder)} == {"ok"}
    assert Path(torchward.latest(folder)).stem == "step-00000005"
    assert not list(folder.rglob(".torchward-*~"))
    said = [line for line in capfd.readouterr().err.splitlines() if "torchward" in line and "resumed" not in line]
    assert len(said) == (0 if can_delete(kind) else 2) and all("does not allow deleting" in line for line in said)
    if ranks > 1:
        dcp.load(state := {"w": torch.zeros(3)}, checkpoint_id=folder / "step-00000005", no_dist=True)
        assert state["w"][0] == 5


@pytest.mark.parametrize("kind", [STRICT_MOUNTPOINT, "gcsfuse"])
@forked
def test_a_folder_that_a_kill_left_unfinished_is_passed_over_and_saved_again(tmp_path, kind):
    def train(total, is_killed=False):
        state = {"own": torch.zeros(1000)}
        with torchward.Checkpoints(folder, background=False) as checkpoints:
            for _ in checkpoints.steps(state, total, every=1):
                state["own"] += 1 + torch.distributed.get_rank()
                if is_killed and torch.distributed.get_rank():
                    kill_in_upload_to(folder)
        assert state["own"][0] == total * (1 + torch.distributed.get_rank())

    folder = mount(tmp_path, kind).path / "run"
    launch(lambda: train(1), ranks=2)
    assert launch(lambda: train(2, is_killed=True), ranks=2)
    assert torchward.latest(folder) == str(folder / "step-00000001")
    assert not launch(lambda: (train(2), train(3)), ranks=2)
    assert torchward.check(folder / "step-00000002")[0].verdict == "ok"


@pytest.mark.parametrize("kind", [MOUNTPOINT, "gcsfuse"])
@forked
def test_a_damaged_folder_is_set_aside_file_by_file(tmp_path, kind):
    mounted = mount(tmp_path, kind)
    launch(lambda: count_to(mounted.path / "run", 2, 1), ranks=2)
    os.truncate(mounted.store / "run/step-00000002/__0_0.distcp", 10)
    assert torchward.Checkpoints(mounted.path / "run").restore({"count": 0}) == 1
    assert steps_in(mounted.path / "run") == [1]
    assert "run/.step-00000002.set-aside/.metadata" in mounted.stored()


@pytest.mark.parametrize("kind", ["gcsfuse", "cifs", "rclone --vfs-cache-mode off"])
@forked
def test_the_guard_saves_a_distributed_checkpoint(tmp_path, kind):
    folder = mount(tmp_path, kind).path
    protect()
    for value in (1, 2):
        dcp.save(weights(value, 9), checkpoint_id=folder / "step_1", no_dist=True)
    dcp.load(state := weights(0, 9), checkpoint_id=folder / "step_1", no_dist=True)
    assert (state["w"][0], os.listdir(folder)) == (2, ["step_1"])


@pytest.mark.parametrize("kind", ALL)
@forked
def test_a_second_job_on_this_machine_is_kept_out(tmp_path, kind):
    folder = mount(tmp_path, kind).path
    for _ in range(2):
        with torchward.Checkpoints(folder), pytest.raises(OSError, match="Another job"):
            torchward.Checkpoints(folder).save(1, {})


@forked
def test_where_uploads_come_later_the_last_stored_checkpoint_is_not_pruned(tmp_path, caplog):
    mounted = mount(tmp_path, f"{WRITE_BACK} --vfs-write-back 2s")
    count_to(mounted.path, 1, keep=1)
    wait_for(lambda: mounted.stored() == ["step-00000001.pt"], "the upload")
    count_to(mounted.path, 2, keep=1)
    assert "step-00000001.pt" in mounted.stored()
    assert "keeping 2 checkpoints, not 1: rclone" in caplog.text
    count_to(mounted.path, 3, keep=1)
    assert steps_in(mounted.path) == [2, 3]


@forked
def test_a_pruned_file_takes_no_room_in_drives_trash(tmp_path):
    mounted = mount(tmp_path, "drive")
    count_to(mounted.path, 4, 1, keep=1)
    trash = [entry for entry in mounted.logged("trash") if entry[0].startswith("step-")]
    assert (trash, steps_in(mounted.path)) == ([("step-00000001.pt", 0), ("step-00000002.pt", 0)], [3, 4])


@pytest.mark.parametrize(
    ("kind", "cause", "phrase", "left"),
    [
        (STRICT_MOUNTPOINT, "permission-denied", "--allow-overwrite --allow-delete", [".torchward-probe"]),
        (MOUNTPOINT, None, "Mountpoint for S3 has no rename", []),
        ("gcsfuse", None, "rename, overwrite and lock work", []),
        (WRITE_BACK, "ephemeral-storage", "at least 2", []),
        ("drive", "ephemeral-storage", "trash", []),
    ],
)
@forked
def test_doctor_says_what_a_mount_allows_and_promises(tmp_path, kind, cause, phrase, left):
    mounted = mount(tmp_path, kind)
    done = command("doctor", "--checkpoint-dir", mounted.path / "run", "--json")
    findings = [each for each in json.loads(done.stdout)["findings"] if str(mounted.path) in json.dumps(each)]
    assert [(each["cause"], each["severity"]) for each in findings] == ([(cause, "warning")] if cause else [])
    assert phrase in done.stdout
    assert os.listdir(mounted.path) == left


TRAINING = """
import os, signal, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
for step in range(12):
    if step == int(os.environ.get("STOP_AT", -1)):
        os.kill(os.getpid(), signal.SIGTERM)
    model(torch.randn(4)).square().sum().backward()
    model.weight.data -= 0.01 * model.weight.grad
print("weights", model.weight.tolist())
"""


@pytest.mark.parametrize("kind", [STRICT_MOUNTPOINT, "gcsfuse", "rclone --vfs-cache-mode off"])
@forked
def test_resume_continues_exactly_and_knows_that_it_has_finished(tmp_path, kind):
    def run(**env):
        return command("run", "--resume", state, "--", sys.executable, "train.py", cwd=tmp_path, env=env)

    state = mount(tmp_path, kind).path / "state"
    (tmp_path / "train.py").write_text(TRAINING)
    stopped, resumed = run(STOP_AT=4), run()
    assert "saved step" in stopped.stderr, stopped.stderr
    assert "match the first run exactly" in resumed.stderr and "weights" in resumed.stdout, resumed.stderr
    assert "Cannot" not in stopped.stderr + resumed.stderr
    assert "already finished" in run().stderr


@forked
def test_a_resumed_job_goes_on_saving_to_a_mount_without_rename(tmp_path):
    def run(**env):
        return command("run", "--resume", "state", "--", sys.executable, "train.py", cwd=job, env=env)

    mounted, job = mount(tmp_path, "mountpoint --allow-overwrite"), tmp_path / "job"
    job.mkdir()
    saves = (
        f"    torch.save(step, '{mounted.path}/last.pt')\n    torch.save(step, f'{mounted.path}/{{step}}.pt')\nprint"
    )
    (job / "train.py").write_text(TRAINING.replace("print", saves))
    run(STOP_AT=4)
    resumed = run()
    assert resumed.returncode == 0 and "match the first run exactly" in resumed.stderr, resumed.stderr
    saved = {name: torch.load(mounted.store / name) for name in mounted.stored()}
    assert saved == {"last.pt": 11, **{f"{step}.pt": step for step in range(12)}}, resumed.stderr
