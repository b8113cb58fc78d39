import os

import pytest
import torch

from tests.guard.jobs import MB, Listener, files_in, fill, forked, printed, protect, tmpfs
from torchward.host.writers import is_marked

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module", autouse=True)
def _imported_once():
    return transformers.Trainer, transformers.GPT2LMHeadModel, transformers.PreTrainedTokenizerFast


def new_model(width=32):
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=512, n_positions=8, n_embd=width, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def train(out, after_first_save=lambda: None, resume=None):
    """Three steps, each with a checkpoint. Returns the final weights."""
    import tokenizers

    class Hook(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 1:
                after_first_save()

    model = new_model()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    options = {"max_steps": 3, "save_steps": 1, "report_to": "none", "use_cpu": True, "disable_tqdm": True}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(str(out), **options),
        data_collator=transformers.default_data_collator,
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(0, 512, (24, 8))],
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words),
        callbacks=[Hook()],
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return model.lm_head.weight


@forked
def test_trainer_leaves_its_own_files_and_each_folder_counts_as_one_checkpoint(tmp_path):
    def outcome():
        train(out := tmp_path / "out")
        files = files_in(out)
        out.rename(tmp_path / str(len(os.listdir(tmp_path))))
        return {name: data for name, data in files.items() if not name.endswith("training_args.bin")}, sorted(files)

    stock, run = outcome(), Listener()
    protect()
    assert outcome() == stock
    saved = [os.path.basename(event["path"]) for event in run.events("save-finished")]
    assert saved == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


@pytest.mark.parametrize("room", [0, 200_000], ids=["at a small file", "at a large file"])
@forked
def test_after_a_full_disk_trainer_finds_the_last_good_checkpoint(tmp_path, room):
    disk, run = tmpfs(tmp_path / "disk", "size=4m"), Listener()
    protect()
    with pytest.raises((OSError, RuntimeError)) as caught:
        train(disk, lambda: fill(disk, room))
    [failed] = run.events("save-failed")
    assert (failed["path"], failed["finding"]["cause"]) == (str(disk / "checkpoint-2"), "disk-full")
    assert printed(caught.value).count("torchward: ") == 1
    assert transformers.trainer_utils.get_last_checkpoint(disk) == str(disk / "checkpoint-1")


@forked
def test_trainer_goes_on_from_a_disk_with_no_free_byte_and_resumes_from_what_it_spilled(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect(spill_dir=spill)
    weights = train(disk, lambda: fill(disk))
    assert sorted(os.listdir(disk / "checkpoint-2")) == sorted(os.listdir(disk / "checkpoint-1"))
    assert torch.equal(train(tmp_path / "again", resume=disk / "checkpoint-2"), weights)


@forked
def test_a_folder_is_marked_while_trainer_writes_it(tmp_path, monkeypatch):
    marks = []
    monkeypatch.setattr(transformers.Trainer, "_save_rng_state", lambda self, path: marks.append(is_marked(path)))
    protect()
    train(tmp_path)
    assert (marks, is_marked(str(tmp_path / "checkpoint-3"))) == ([True] * 3, False)


@forked
def test_a_failed_save_pretrained_leaves_the_old_model_with_its_old_config(tmp_path):
    folder = tmpfs(tmp_path / "disk", f"size={MB}") / "model"
    protect()
    new_model().save_pretrained(folder)
    old = files_in(folder)
    with pytest.raises(Exception, match="No space left on device"):
        new_model(width=256).save_pretrained(folder)
    assert files_in(folder) == old
    new_model(width=16).save_pretrained(folder)
    assert transformers.GPT2LMHeadModel.from_pretrained(folder).config.n_embd == 16
