import errno
import logging
import os
import sys
import threading

import pytest
import torch

import torchward
from tests.checkpoint import training
from tests.checkpoint.killing import kill_and_resume
from tests.checkpoint.launching import results
from tests.support.processes import torchward as command


def listing(folder):
    return sorted(os.listdir(folder))


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"data.pkl") + 100] ^= 1
    path.write_bytes(data)


def count_to(folder, total, every=None, **options):
    state = {"count": 0}
    with torchward.Checkpoints(folder, **options) as checkpoints:
        for _ in checkpoints.steps(state, total, every):
            state["count"] += 1
    return state["count"]


@pytest.mark.parametrize("background", [True, False])
def test_a_run_stopped_after_every_step_ends_on_the_same_weights(tmp_path, background):
    _, expected = training.train(tmp_path / "unstopped", 24, every=None)
    for step in range(1, 25):
        ran, weights = training.train(tmp_path / "stopped", 24, 1, stop_after=step, keep=1, background=background)
        assert ran == [step]
    assert weights == expected


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_on_the_same_weights(tmp_path):
    assert [same for _, same in kill_and_resume(tmp_path, 1, 4, {"workers": 1})] == [True] * 4


def test_every_nth_step_and_the_last_are_saved_and_nothing_else_is_left(tmp_path):
    count_to(tmp_path / "new" / "folder", 7, 3)
    assert listing(tmp_path / "new" / "folder") == ["step-00000003.pt", "step-00000006.pt", "step-00000007.pt"]


def test_steps_are_saved_by_the_clock(tmp_path, monkeypatch):
    class Clock:
        now = 0

        def monotonic(self):
            return self.now

    monkeypatch.setattr("torchward.checkpoint.checkpoints.time", clock := Clock())
    for _ in torchward.Checkpoints(tmp_path).steps({}, 7, every_seconds=25):
        clock.now += 10
    assert listing(tmp_path) == ["step-00000003.pt", "step-00000006.pt", "step-00000007.pt"]


def test_a_finished_run_is_restored_and_runs_no_step(tmp_path):
    _, weights = training.train(tmp_path, 4)
    assert training.train(tmp_path, 4) == ([], weights)
    assert training.train(tmp_path, 2) == ([], weights)
    assert training.train(tmp_path, 6)[0] == [5, 6]


def test_plain_torch_loads_a_checkpoint(tmp_path):
    _, weights = training.train(tmp_path, 3)
    saved, fresh = torch.load(tmp_path / "step-00000003.pt", weights_only=True), training.build()
    assert list(saved) == [*fresh, "torchward"]
    for key in ("model", "optim", "scheduler", "scaler", "loader"):
        fresh[key].load_state_dict(saved[key])
    assert training.digest(fresh) == weights


def test_a_file_that_plain_torch_saved_is_resumed(tmp_path):
    torch.save({"count": 5}, tmp_path / "step-00000005.pt")
    assert count_to(tmp_path, 8) == 8


def test_a_step_left_by_an_exception_is_not_saved_and_the_one_before_is(tmp_path):
    state = {"count": 0}
    with pytest.raises(ZeroDivisionError), torchward.Checkpoints(tmp_path) as checkpoints:
        steps = checkpoints.steps(state, 5, every=1)
        for step in steps:
            state["count"] += 1 / (3 - step)
    assert listing(tmp_path) == ["step-00000001.pt", "step-00000002.pt"]


def test_a_background_save_holds_the_state_as_it_was(tmp_path):
    state = {"weights": torch.zeros(1 << 20), "log": []}
    with torchward.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(0, state)
        state["weights"] += 1
        state["log"].append("later")
        assert checkpoints.restore(state) == 0
    assert not state["weights"].any()
    assert state["log"] == []


def test_without_a_with_block_a_save_is_done_when_it_returns(tmp_path):
    torchward.Checkpoints(tmp_path).save(1, {"count": 1})
    assert listing(tmp_path) == ["step-00000001.pt"]


def test_restoring_from_no_folder_gives_none_and_makes_none(tmp_path):
    assert torchward.Checkpoints(tmp_path / "absent").restore({"count": 0}) is None
    assert listing(tmp_path) == []


def test_it_works_outside_the_main_thread(tmp_path):
    thread = threading.Thread(target=count_to, args=(tmp_path, 2))
    thread.start()
    thread.join()
    assert listing(tmp_path) == ["step-00000002.pt"]


@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, lambda path: os.truncate(path, 1000), lambda path: path.write_bytes(b"")],
    ids=["flipped", "cut", "empty"],
)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_resumed(tmp_path, damage, caplog):
    _, expected = training.train(tmp_path, 6)
    damage(tmp_path / "step-00000006.pt")
    damaged = (tmp_path / "step-00000006.pt").read_bytes()
    assert training.train(tmp_path, 6) == ([4, 5, 6], expected)
    assert (tmp_path / ".step-00000006.pt.set-aside").read_bytes() == damaged
    assert "set aside" in caplog.text


def test_with_no_good_checkpoint_it_never_starts_over(tmp_path):
    count_to(tmp_path, 2, 1)
    for path in tmp_path.iterdir():
        flip_a_bit(path)
    for _ in range(2):
        with pytest.raises(torchward.DamagedCheckpoint, match="2 checkpoints and no good one") as caught:
            count_to(tmp_path, 3)
        assert caught.value.findings[0].cause == "checkpoint-corrupt"
    assert listing(tmp_path) == ["step-00000001.pt", "step-00000002.pt"]


def test_a_later_layout_is_refused_and_left_alone(tmp_path):
    torch.save({"count": 1, "torchward": {"version": 2}}, tmp_path / "step-00000001.pt")
    with pytest.raises(ValueError, match="Upgrade torchward"):
        count_to(tmp_path, 2, keep=1)
    assert listing(tmp_path) == ["step-00000001.pt"]


def test_a_second_job_on_a_folder_is_refused_until_the_first_ends(tmp_path):
    with torchward.Checkpoints(tmp_path), pytest.raises(OSError, match=f"Another job .process {os.getpid()}") as caught:
        results(1, count_to, tmp_path, 1)
    assert caught.value.errno == errno.EBUSY
    assert results(1, count_to, tmp_path, 1) == [1]


def test_a_running_jobs_checkpoints_can_be_read(tmp_path):
    count_to(tmp_path, 1)
    with torchward.Checkpoints(tmp_path):
        assert torchward.Checkpoints(tmp_path).restore({"count": 0}) == 1


FILLS_THE_DISK = """
import sys, torch, torchward
state = {"weights": torch.zeros(100_000)}
def train(checkpoints):
    for step in checkpoints.steps(state, 9, every=1):
        if step == 2:
            state["weights"] = torch.zeros(1_000_000)
        if step == 3 and sys.argv[2] == "break":
            break
if sys.argv[2] == "break":
    train(torchward.Checkpoints(sys.argv[1], keep=1))
else:
    with torchward.Checkpoints(sys.argv[1], keep=1) as checkpoints:
        train(checkpoints)
"""


@pytest.mark.parametrize("ending", ["with", "break"])
def test_a_full_disk_fails_the_job_and_the_old_checkpoint_stays(tmp_path, mounts, ending):
    seen = mounts.tmpfs(tmp_path / "disk", "size=2m")
    ended = mounts.run(sys.executable, "-c", FILLS_THE_DISK, tmp_path / "disk", ending)
    assert ended.returncode == 1
    assert "SaveError: [Errno 28] No space left on device" in ended.stderr
    assert listing(seen) == ["step-00000001.pt"]


def test_it_resumes_under_torchward_run(tmp_path):
    results(1, training.train, tmp_path / "run", stop_after=7)
    _, expected = results(1, training.train, tmp_path / "unstopped")[0]
    ended = command(
        "run", "--checkpoint-dir", tmp_path / "run", "--", sys.executable, training.__file__, tmp_path / "run"
    )
    assert f'done [[7, 8, 9, 10, 11, 12], "{expected}"]' in ended.stdout, ended.stderr


@pytest.mark.parametrize(
    "misuse",
    [
        lambda folder: torchward.Checkpoints(folder, keep=0),
        lambda folder: torchward.Checkpoints(folder, keep_every=1.5),
        lambda folder: torchward.Checkpoints(""),
        lambda folder: torchward.Checkpoints(folder).steps({}, 10, every=0),
        lambda folder: torchward.Checkpoints(folder).steps({}, 10, every_seconds=-1),
        lambda folder: torchward.Checkpoints(folder).save(-1, {}),
        lambda folder: torchward.Checkpoints(folder).save(1, {"torchward": 1}),
    ],
)
def test_a_bad_argument_is_refused_at_once(tmp_path, misuse):
    with pytest.raises(ValueError):
        misuse(tmp_path)
    assert listing(tmp_path) == []


def test_a_resume_and_a_finished_run_say_so_on_standard_error(tmp_path, capsys):
    count_to(tmp_path, 2)
    assert capsys.readouterr().err == ""
    count_to(tmp_path, 3)
    assert capsys.readouterr().err == f"torchward: resumed from step 2 ({tmp_path / 'step-00000002.pt'})\n"
    count_to(tmp_path, 3)
    assert capsys.readouterr().err.startswith("torchward: already finished: restored step 3 ")


@pytest.mark.parametrize("to_console", [False, True])
def test_a_notice_is_printed_once_with_or_without_a_logging_handler(tmp_path, capsys, monkeypatch, to_console):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()] if to_console else [])
    count_to(tmp_path, 1)
    count_to(tmp_path, 2)
    assert capsys.readouterr().err.count("resumed from step 1") == 1


def test_starting_over_beside_other_checkpoints_is_pointed_out(tmp_path, caplog):
    (tmp_path / "train.log").write_text("loss 1")
    assert torchward.Checkpoints(tmp_path).restore({}) is None
    assert not caplog.text
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "ckpt_500.pt")
    count_to(tmp_path, 2)
    assert "starting from step 1" in caplog.text
    assert "ckpt_500.pt" in caplog.text
    torchward.Checkpoints(tmp_path).save(1, {})
    assert "saving step 1 without a restore" in caplog.text


def test_a_key_is_added_to_a_running_experiment(tmp_path, caplog):
    def run(total, **options):
        state = {"count": 0, "ema": -1}
        initialize = {"ema": lambda: state.update(ema=state["count"] * 10)}
        for _ in torchward.Checkpoints(tmp_path, **{"new_keys": initialize} | options).steps(state, total):
            state["count"] += 1
            state["ema"] += 1
        return state

    count_to(tmp_path, 2)
    with pytest.raises(ValueError, match=r"new_keys=\['ema'\]"):
        run(3, new_keys=())
    assert run(2, new_keys=["ema"]) == {"count": 2, "ema": -1}
    assert "state['ema'] is new" in caplog.text
    assert run(3) == {"count": 3, "ema": 21}
    assert run(4) == {"count": 4, "ema": 22}


def test_a_run_starts_from_a_scripts_own_checkpoint_and_then_from_its_folder(tmp_path):
    torch.save({"count": 50, "step": 5, "notes": "unused"}, old := tmp_path / "old.pt")
    assert count_to(tmp_path / "run", 7, start_from=old) == 52
    old.unlink()
    assert count_to(tmp_path / "run", 8, start_from=old) == 53
    assert count_to(tmp_path / "fork", 9, start_from=tmp_path / "run" / "step-00000007.pt") == 54
    assert count_to(tmp_path / "by function", 9, start_from=lambda: 6) == 3
    with pytest.raises(FileNotFoundError):
        count_to(tmp_path / "mistyped", 1, start_from=old)


def test_a_run_starts_from_bare_weights_only_if_the_rest_is_declared_new(tmp_path):
    trained, state = torch.nn.Linear(2, 2), {"net": torch.nn.Linear(2, 2), "epoch": 0}
    torch.save(trained.state_dict(), old := tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=r"lacks state\['epoch'\]"):
        torchward.Checkpoints(tmp_path / "run", start_from=old).restore(state)
    assert torchward.Checkpoints(tmp_path / "run", start_from=old, new_keys=["epoch"]).restore(state) == 0
    assert torch.equal(state["net"].weight, trained.weight)


def test_unfinished_work_is_left_alone_where_the_folder_cannot_be_locked(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    (staging := tmp_path / ".torchward-new-0123456789abcdef").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("fcntl.flock", refuse)
        count_to(tmp_path, 1)
    assert staging.exists()
    count_to(tmp_path, 2)
    assert not staging.exists()


SPILLS = """
import os, sys, torch, torchward
for total in (2, 4):
    state = {"weights": torch.zeros(300_000)}
    for step in torchward.Checkpoints(sys.argv[1], keep=1).steps(state, total, every=1):
        state["weights"] += 1
    print(state["weights"][0].item(), os.path.islink(f"{sys.argv[1]}/step-{total:08}.pt"))
"""


def test_a_checkpoint_that_spills_to_another_disk_is_resumed_and_pruned_there(tmp_path, mounts):
    seen = mounts.tmpfs(tmp_path / "disk", "size=1m")
    (spill := tmp_path / "spill").mkdir()
    ended = mounts.run(sys.executable, "-c", SPILLS, tmp_path / "disk", env={"TORCHWARD_SPILL_DIR": spill})
    assert ended.stdout == "2.0 True\n4.0 True\n", ended.stderr
    assert listing(seen) == ["step-00000004.pt"]
    assert len([path for path in spill.rglob("*") if path.is_file() and path.stat().st_size > 1e6]) == 1
