import json
import logging
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from tests.guard.frameworks.kills import kill_points, launch, recover, rescue_command, visible_files
from tests.guard.frameworks.models import Trainer, callback, new_model, new_trainer, train, transformers, warm_up
from tests.guard.jobs import Listener, files_in, fill, forked, kill_self, printed, protect, tmpfs
from torchward.host.disks.writers import is_marked

get_last_checkpoint = transformers.trainer_utils.get_last_checkpoint


class WithChecksum(Trainer):
    """Reads a file back, and computes the path for itself."""

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            (folder / "size.txt").write_text(f"{output_dir} {(folder / 'model.safetensors').stat().st_size}")


def comparable(files):
    return {name: None if name.endswith("training_args.bin") else data for name, data in files.items()}


def after_first_save(action):
    return callback(on_save=lambda state: state.global_step == 1 and action())


@pytest.mark.parametrize("trainer", [Trainer, WithChecksum])
@forked
def test_trainer_leaves_its_own_files_and_each_folder_counts_as_one_checkpoint(tmp_path, trainer):
    def outcome():
        train(out := tmp_path / "out", trainer=trainer)
        result = comparable(files_in(out)), {path: path.stat().st_mode for path in out.rglob("*")}
        shutil.rmtree(out)
        return result

    stock, run = outcome(), Listener()
    protect()
    assert outcome() == stock
    saved = [os.path.basename(event["path"]) for event in run.events("save-finished")]
    assert saved == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


@forked
def test_the_best_checkpoint_rotation_callbacks_and_log_messages_see_the_real_paths(tmp_path):
    def outcome():
        out, seen, handler = tmp_path / "out", [], logging.Handler()
        handler.emit = lambda record: str(out) in record.getMessage() and seen.append(record.getMessage())
        look = callback(on_save=lambda state: seen.append((state.best_model_checkpoint, sorted(files_in(out)))))
        best = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "save_total_limit": 1}
        transformers.logging.add_handler(handler)
        train(out, look, log_level="info", **best)
        transformers.logging.remove_handler(handler)
        seen.append(
            json.loads(Path(get_last_checkpoint(out), "trainer_state.json").read_text())["best_model_checkpoint"]
        )
        shutil.rmtree(out)
        return seen

    stock = outcome()
    protect()
    assert outcome() == stock


@forked
def test_an_upload_finds_the_whole_checkpoint_at_its_real_path(tmp_path):
    pushed = []
    protect()
    trainer = new_trainer(tmp_path, max_steps=1)
    trainer.args.push_to_hub, trainer._finish_current_push = True, lambda: None
    trainer._push_from_checkpoint = lambda folder: pushed.append((folder, sorted(files_in(tmp_path))))
    trainer.train()
    assert pushed == [(str(tmp_path / "checkpoint-1"), sorted(files_in(tmp_path)))]


@pytest.mark.parametrize(
    ("ranks", "trainer", "existing"),
    [(1, Trainer, False), (1, Trainer, True), (2, Trainer, False), (1, WithChecksum, True), (2, WithChecksum, False)],
    ids=["new", "over an old one", "two ranks", "a subclass over an old one", "a subclass on two ranks"],
)
@pytest.mark.slow
@forked
def test_every_kill_point_leaves_whole_checkpoints_that_resume_to_the_same_weights(tmp_path, ranks, trainer, existing):
    def stop_at(step):
        class Stop(transformers.TrainerCallback):
            def on_save(self, args, state, control, **_):
                control.should_training_stop = state.global_step == step

        return Stop()

    def save_step_two(arm):
        protect()
        train(out, callback(on_step_end=lambda _: arm()), stop_at(2), resume=out / "checkpoint-1", trainer=trainer)

    def final_weights(resume):
        """Without torchward."""
        job = lambda: torch.save(train(tmp_path / "rest", resume=resume), tmp_path / f"{os.environ.get('RANK', 0)}.pt")  # noqa: E731
        launch(job, ranks)
        return torch.load(tmp_path / "0.pt")

    out = tmp_path / "out"
    warm_up(tmp_path / "warm-up")
    launch(lambda: train(out, stop_at(1), trainer=trainer), ranks)
    if existing:
        launch(lambda: train(tmp_path / "other", stop_at(2), learning_rate=0.1, trainer=trainer), ranks)
        (tmp_path / "other/checkpoint-2").rename(out / "checkpoint-2")
        (out / "checkpoint-2/eval").mkdir()
        for name in ("notes.txt", "eval/scores.json"):
            (out / "checkpoint-2" / name).write_text("mine")
    old, expected, states = comparable(files_in(out)), final_weights(None), []
    for _ in kill_points(out, save_step_two, ranks, stride=1 if trainer is Trainer else 7):
        left = comparable(visible_files(out))
        recover(out)
        state = comparable(visible_files(out))
        assert left == state or trainer is not Trainer, "A start without torchward would have seen a part of a save."
        assert not list(out.rglob(".torchward-*"))
        if state not in states:
            states.append(state)
            if not (existing and state == old):
                assert torch.equal(final_weights(get_last_checkpoint(out)), expected)
    assert len(states) == 2 and states[0] == old and old.keys() <= states[1].keys()


@forked
def test_a_start_on_another_machine_resumes_past_a_folder_that_was_being_written_in_place(tmp_path):
    class Killed(Trainer):
        def _save_rng_state(self, output_dir):
            kill_self() if self.state.global_step == 2 else super()._save_rng_state(output_dir)

    expected = train(tmp_path / "unbroken")
    assert launch(lambda: (protect(), train(tmp_path / "out", trainer=Killed)))
    os.environ["XDG_STATE_HOME"] = str(tmp_path / "another home")
    protect()
    assert torch.equal(train(tmp_path / "out", resume=max((tmp_path / "out").glob("checkpoint-*"))), expected)


@forked
def test_nodes_with_disks_of_their_own_each_get_their_checkpoint(tmp_path):
    def job():
        rank, out = os.environ["RANK"], tmp_path / "out"
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        protect()
        train(out, save_on_each_node=True, max_steps=1)
        (tmp_path / f"seen{rank}").write_text(json.dumps(sorted(files_in(out))))

    launch(job, ranks=2, prepare=lambda: tmpfs(tmp_path / "out", "size=4m"))
    for rank in (0, 1):
        names = json.loads((tmp_path / f"seen{rank}").read_text())
        assert {"checkpoint-1/optimizer.pt", "checkpoint-1/trainer_state.json"} <= set(names)
        assert [name for name in names if "rng" in name or "torchward" in name] == [
            f"checkpoint-1/rng_state_{rank}.pth"
        ]


@pytest.mark.parametrize("trainer", [Trainer, WithChecksum])
@pytest.mark.parametrize("room", [0, 200_000], ids=["at a small file", "at a large file"])
@forked
def test_a_full_disk_fails_the_save_keeps_the_last_checkpoint_and_rescues_the_new_one(tmp_path, room, trainer):
    disk, run = tmpfs(tmp_path / "disk", "size=4m"), Listener()
    expected = train(tmp_path / "unbroken")
    protect()
    with pytest.raises((OSError, RuntimeError)) as caught:
        train(disk, after_first_save(lambda: fill(disk, room)), trainer=trainer)
    [failed] = run.events("save-failed")
    assert (failed["path"], failed["finding"]["cause"]) == (str(disk / "checkpoint-2"), "disk-full")
    assert printed(caught.value).count("torchward: ") == 1
    assert sorted(os.listdir(disk)) == ["checkpoint-1", "filler"]
    (disk / "filler").unlink()
    subprocess.run(rescue_command(failed["finding"]), shell=True, check=True)
    assert sorted(os.listdir(disk / "checkpoint-2")) == sorted(os.listdir(disk / "checkpoint-1"))
    assert torch.equal(train(tmp_path / "again", resume=get_last_checkpoint(disk)), expected)


@forked
def test_a_rescue_copy_holds_the_files_of_every_rank(tmp_path):
    def job():
        protect()
        with pytest.raises(Exception, match="No space left"):
            train(disk, after_first_save(lambda: os.environ["RANK"] == "0" and fill(disk, 100_000)))

    disk, run = tmpfs(tmp_path / "disk", "size=4m"), Listener()
    launch(job, ranks=2)
    (disk / "filler").unlink()
    assert os.listdir(disk) == ["checkpoint-1"]
    [command] = {rescue_command(event["finding"]) for event in run.events("save-failed") if event["finding"]}
    subprocess.run(command, shell=True, check=True)
    assert sorted(os.listdir(disk / "checkpoint-2")) == sorted(os.listdir(disk / "checkpoint-1"))


@pytest.mark.parametrize("trainer", [Trainer, WithChecksum])
@forked
def test_trainer_goes_on_from_a_disk_with_no_free_byte_and_resumes_from_what_it_spilled(tmp_path, spill, trainer):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect(spill_dir=spill)
    weights = train(disk, after_first_save(lambda: fill(disk)), trainer=trainer)
    assert sorted(os.listdir(disk / "checkpoint-2")) == sorted(os.listdir(disk / "checkpoint-1"))
    assert torch.equal(train(tmp_path / "again", resume=disk / "checkpoint-2"), weights)


@forked
def test_the_small_files_of_peft_spill_and_wait(tmp_path, spill):
    peft = pytest.importorskip("peft")

    def job(out, on_full=lambda: None, **settings):
        protect(**settings)
        model = peft.get_peft_model(new_model(), peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        train(out, after_first_save(lambda: (fill(out), on_full())), model=model, max_steps=2)
        assert sorted(os.listdir(out / "checkpoint-2")) == sorted(os.listdir(out / "checkpoint-1"))
        for name in ("README.md", "tokenizer.json", "adapter_model.safetensors"):
            assert (out / "checkpoint-2" / name).stat().st_size

    first, second = (tmpfs(tmp_path / name, "size=2m") for name in ("first", "second"))
    launch(lambda: job(first, spill_dir=spill))
    launch(lambda: job(second, threading.Timer(0.5, (second / "filler").unlink).start, wait_for_space=60))


@forked
def test_a_folder_is_marked_while_trainer_writes_it_in_place(tmp_path, monkeypatch):
    marks = []
    monkeypatch.setattr(Trainer, "_save_rng_state", lambda self, path: marks.append(is_marked(path)))
    protect()
    train(tmp_path)
    assert (marks, is_marked(str(tmp_path / "checkpoint-3"))) == ([True] * 3, False)


@forked
def test_the_weights_are_set_aside_when_a_later_file_cannot_be_pickled(tmp_path, capfd):
    protect()
    trainer = new_trainer(tmp_path)
    trainer.args.lock = threading.Lock()
    with pytest.raises(TypeError):
        trainer.train()
    assert os.listdir(tmp_path) == [".checkpoint-1.set-aside"]
    assert (tmp_path / ".checkpoint-1.set-aside/model.safetensors").exists()
    assert "To undo: mv" in capfd.readouterr().err
