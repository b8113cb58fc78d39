"""Checkpoint folders as the frameworks really write them, in each state that a kill or a full disk leaves."""

import argparse
import contextlib
import json
import os
import pickle
import shutil
import zlib

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

from tests.formats import samples
from tests.formats.samples import causes_of, flipped
from torchward import formats
from torchward.storage.folders import UNFINISHED

pytestmark = pytest.mark.filterwarnings("ignore")

TRAINER_ORDER = [
    *("config.json", "generation_config.json", "model.safetensors", "training_args.bin"),
    *("optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"),
]
ACCELERATE_ORDER = ["model.safetensors", "optimizer.bin", "random_states_0.pkl"]
DCP_ORDER = ["__0_0.distcp", ".metadata"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """One folder of each kind. They share a fixture because importing the frameworks is what takes time."""
    from accelerate import Accelerator
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    root = tmp_path_factory.mktemp("written")
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    for name, only_model in (("trainer", False), ("only-model", True)):
        options = {"max_steps": 2, "save_steps": 1, "report_to": "none", "use_cpu": True, "save_only_model": only_model}
        trainer = Trainer(GPT2LMHeadModel(config), TrainingArguments(root / name, **options), train_dataset=data)
        trainer.train()
        trainer.save_model()
        trainer.save_state()
    trainer.model.save_pretrained(root / "sharded", max_shard_size="2KB")
    accelerator, model = Accelerator(cpu=True), samples.small_model()
    accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    accelerator.save_state(root / "accelerate" / "step_1")
    dcp.save(samples.training_state(), checkpoint_id=root / "dcp" / "step_1")
    return root


@pytest.fixture
def root(written, tmp_path):
    return shutil.copytree(written, tmp_path / "root")


def verdicts(path):
    return {os.path.relpath(result.path, path): result.verdict for result in formats.check(path)}


def test_what_the_frameworks_write_is_ok(root):
    trainers = [
        f"{name}{step}" for name in ("only-model", "trainer") for step in ("", "/checkpoint-1", "/checkpoint-2")
    ]
    assert verdicts(root) == dict.fromkeys(["accelerate/step_1", "dcp/step_1", "sharded", *trainers], "ok")
    assert formats.latest(root / "trainer") == str(root / "trainer" / "checkpoint-2")


@pytest.mark.parametrize(
    ("whole", "next_name", "order"),
    [
        ("trainer/checkpoint-2", "checkpoint-3", TRAINER_ORDER),
        ("only-model/checkpoint-2", "checkpoint-3", [*TRAINER_ORDER[:4], TRAINER_ORDER[-1]]),
        ("accelerate/step_1", "step_2", ACCELERATE_ORDER),
        ("dcp/step_1", "step_2", DCP_ORDER),
    ],
)
def test_a_save_that_stopped_at_any_moment_is_damaged_and_passed_over(root, whole, next_name, order):
    whole, folder = root / whole, (root / whole).with_name(next_name)
    assert sorted(order) == sorted(os.listdir(whole))
    folder.mkdir()
    for name in order:
        data = (whole / name).read_bytes()
        for length in (None, 0, len(data) // 2):
            if length is not None:
                (folder / name).write_bytes(data[:length])
            found = formats.search(whole.parent)
            assert found.good.path == str(whole), (name, length)
            assert [(r.path, r.verdict) for r in found.passed_over] == [(str(folder), "damaged")], (name, length)
        (folder / name).write_bytes(data)
    assert formats.latest(whole.parent) == str(folder)


@pytest.mark.parametrize("name", ["checkpoint-10", "step_000010", "global_step10"])
def test_a_first_save_that_only_made_its_folder_is_damaged(tmp_path, name):
    (tmp_path / name).mkdir()
    assert formats.search(tmp_path).only_damaged


def test_a_first_save_that_only_other_ranks_reached_is_damaged(tmp_path):
    (tmp_path / "checkpoint-10").mkdir()
    torch.save(1, tmp_path / "checkpoint-10/rng_state_1.pth")
    assert formats.search(tmp_path).only_damaged


@pytest.mark.parametrize("name", ["optimizer.pt", "scheduler.pt", "model.safetensors", "trainer_state.json"])
def test_a_trainer_folder_says_which_file_it_lacks(root, name):
    (root / "trainer/checkpoint-2" / name).unlink()
    result = formats.verify(root / "trainer/checkpoint-2")
    assert (result.verdict, causes_of(result)) == ("damaged", ["checkpoint-incomplete"])
    assert name in result.summary


def test_a_trainer_folder_without_rng_state_is_ok_with_a_warning(root):
    (root / "trainer/checkpoint-2/rng_state.pth").unlink()
    result = formats.verify(root / "trainer/checkpoint-2")
    assert (result.verdict, [finding.severity for finding in result.findings]) == ("ok", ["warning"])


def as_saved_by_ranks(folder, ranks, **arguments):
    """Give a one-process checkpoint the files and the `training_args.bin` that several ranks write."""
    saved = torch.load(folder / "training_args.bin", weights_only=False)
    vars(saved).update(arguments)
    state = argparse.Namespace(num_processes=ranks)  # A real PartialState would share this with every other one.
    saved.distributed_state = state
    torch.save(saved, folder / "training_args.bin")
    for rank in range(ranks):
        shutil.copy(folder / "rng_state.pth", folder / f"rng_state_{rank}.pth")
    (folder / "rng_state.pth").unlink()
    return folder


@pytest.mark.parametrize(
    ("ranks", "absent", "verdict"),
    [(2, [], "ok"), (2, [1], "damaged"), (4, [1], "damaged"), (4, [3], "damaged"), (4, [2, 3], "unknown")],
)
def test_a_trainer_folder_needs_the_rng_state_of_every_rank(root, ranks, absent, verdict):
    folder = as_saved_by_ranks(root / "trainer/checkpoint-1", ranks)
    for rank in absent:
        (folder / f"rng_state_{rank}.pth").unlink()
    result = formats.verify(folder)
    assert result.verdict == verdict
    assert all(f"rng_state_{rank}.pth" in result.summary for rank in absent)


def test_a_node_s_own_share_of_the_rng_states_is_judged_by_the_checkpoints_before_it(root):
    first, second = (as_saved_by_ranks(root / f"trainer/checkpoint-{step}", 4) for step in (1, 2))
    for folder, verdict in ((second, "damaged"), (first, "ok")):
        for rank in (2, 3):
            (folder / f"rng_state_{rank}.pth").unlink()
        assert formats.verify(second).verdict == verdict


def test_with_save_on_each_node_no_rank_is_missed(root):
    folder = as_saved_by_ranks(root / "trainer/checkpoint-1", 2, save_on_each_node=True)
    (folder / "rng_state_1.pth").unlink()
    assert formats.verify(folder).verdict == "ok"


@pytest.mark.parametrize("other_rank", [[], ["rng_state_1.pth"]])
def test_a_first_save_that_stopped_at_any_moment_is_never_ok(root, tmp_path, other_rank):
    folder = tmp_path / "out/checkpoint-1"
    (folder / ".torchward-1a2b~~").mkdir(parents=True)
    for name in other_rank:
        torch.save(1, folder / name)
    for name in TRAINER_ORDER[:-1]:
        shutil.copy(root / "trainer/checkpoint-1" / name, folder)
        expected = "unknown" if name == "model.safetensors" and not other_rank else "damaged"
        assert verdicts(folder.parent) == {"checkpoint-1": expected}, name


def test_a_script_s_own_weights_only_folder_is_ok(root, tmp_path):
    config = json.loads((root / "trainer/config.json").read_text())
    for name, use_cache in (("final", False), ("step_5", False), ("checkpoint-5", True)):
        (folder := tmp_path / name / name).mkdir(parents=True)
        shutil.copy(root / "trainer/model.safetensors", folder)
        (folder / "config.json").write_text(json.dumps(config | {"use_cache": use_cache}))
        assert formats.latest(folder.parent) == str(folder)


def test_torchward_s_own_files_change_no_verdict(root):
    (root / "trainer/checkpoint-2/model.safetensors").unlink()
    (root / "accelerate/step_2").mkdir()
    before = verdicts(root)
    with contextlib.ExitStack() as open_files:
        for folder in [root, *(path for path in root.rglob("*") if path.is_dir())]:
            (folder / ".torchward-new-checkpoint-9").mkdir()
            torch.save(1, folder / ".torchward-new-checkpoint-9/model.pt")
            open_files.enter_context(open(folder / ".torchward-optimizer.pt", "wb"))
        assert verdicts(root) == before
        assert formats.latest(root / "trainer") == str(root / "trainer/checkpoint-1")


def test_a_folder_has_a_step_and_the_size_of_its_own_files(root):
    folder = (root / "trainer/checkpoint-2").rename(root / "renamed")
    result = formats.verify(folder)
    assert (result.step, result.size) == (2, sum(path.stat().st_size for path in folder.iterdir()))
    assert result.modified == max(path.stat().st_mtime for path in folder.iterdir())


def test_a_final_model_is_never_what_a_trainer_resumes_from(root):
    for step in (1, 2):
        (root / f"trainer/checkpoint-{step}/trainer_state.json").unlink()
    assert formats.search(root / "trainer").only_damaged
    assert verdicts(root / "trainer") == {".": "ok", "checkpoint-1": "damaged", "checkpoint-2": "damaged"}


def test_the_files_of_a_checkpoint_folder_are_never_offered_one_by_one(root):
    for folder in ("trainer/checkpoint-2", "accelerate/step_1", "dcp/step_1", "sharded"):
        assert formats.newest_first(root / folder) == []


def test_latest_gives_a_folder_that_is_itself_the_checkpoint(root):
    assert formats.latest(root / "dcp/step_1") == str(root / "dcp/step_1")
    found = formats.search(root / "sharded", or_itself=True)
    assert (found.good, bool(found.possible)) == (None, True)


def test_only_a_file_that_the_framework_reads_casts_doubt_by_its_format(root):
    for name, verdict in (("extra.pt", "ok"), ("optimizer.pt", "unknown")):
        (root / "trainer/checkpoint-2" / name).write_bytes(bytes(range(256)))
        assert formats.verify(root / "trainer/checkpoint-2").verdict == verdict


def test_lora_adapters_and_models_saved_by_step_are_ok(tmp_path):
    for step in (1, 2):
        folder = tmp_path / f"checkpoint-{step}"
        folder.mkdir()
        (folder / "adapter_config.json").write_text("{}")
        (folder / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>")
        safetensors.torch.save_file({"lora": torch.ones(1)}, folder / "adapter_model.safetensors")
    assert set(verdicts(tmp_path).values()) == {"ok"}


def test_a_missing_shard_is_named_with_its_tensors(root):
    index = json.loads((root / "sharded/model.safetensors.index.json").read_text())["weight_map"]
    shard = max(index.values())
    (root / "sharded" / shard).unlink()
    result = formats.verify(root / "sharded")
    assert (result.summary, causes_of(result)) == (f"lacks {shard}", ["checkpoint-incomplete"])
    assert set(result.damaged_tensors) == {name for name in index if index[name] == shard}
    (root / "sharded/model.safetensors.index.json").unlink()
    assert formats.verify(root / "sharded").summary == f"lacks {shard}"


def test_a_shard_from_another_model_is_found(root):
    safetensors.torch.save_file({"other": torch.ones(1)}, min((root / "sharded").glob("*.safetensors")))
    assert causes_of(formats.verify(root / "sharded")) == ["checkpoint-incomplete"]


def test_the_index_of_weights_that_were_not_downloaded_is_no_damage(root):
    index = {"weight_map": {"w": "pytorch_model-00001-of-00002.bin"}}
    (root / "sharded/pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert formats.verify(root / "sharded").verdict == "ok"


@pytest.mark.parametrize("outside", ["../outside.bin", "{root}/outside.bin", "..\\outside.bin"])
def test_a_path_outside_the_folder_is_reported_and_not_read(root, outside):
    os.mkfifo(root / "outside.bin")
    outside = outside.format(root=root)
    (root / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": outside}}))
    metadata = dcp.FileSystemReader(root / "dcp/step_1").read_metadata()
    next(iter(metadata.storage_data.values())).relative_path = outside
    (root / "dcp/step_1/.metadata").write_bytes(pickle.dumps(metadata))
    for folder in ("sharded", "dcp/step_1"):
        result = formats.verify(root / folder)
        assert result.verdict == "damaged"
        assert f"outside its folder: {outside}" in result.summary


def test_a_flipped_bit_in_a_distributed_shard_names_its_tensor(root):
    shard = root / "dcp/step_1/__0_0.distcp"
    whole = shard.read_bytes()
    shard.write_bytes(flipped(whole, whole.index(samples.training_state()["model"]["fc.weight"].numpy().tobytes())))
    result = formats.verify(shard.parent)
    assert (result.format, result.verified, result.damaged_tensors) == ("dcp", "contents", ("model.fc.weight",))


def test_ranks_share_out_the_shards(tmp_path):
    dcp.save(samples.training_state(), storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2))
    (tmp_path / "__0_1.distcp").unlink()
    assert [formats.verify(tmp_path, share=(rank, 3)).verdict for rank in range(3)] == ["ok", "damaged", "ok"]


def test_the_checksum_after_metadata_is_verified(root):
    path = root / "dcp/step_1/.metadata"
    signed = path.read_bytes() + b"\ntorchward-crc32 %08x\n" % zlib.crc32(path.read_bytes())
    path.write_bytes(signed)
    assert formats.verify(path.parent).verdict == "ok"
    path.write_bytes(flipped(signed, signed.index(b"fc.weight")))
    assert causes_of(formats.verify(path.parent)) == ["checkpoint-corrupt"]


def test_distributed_shards_in_safetensors_are_ok(tmp_path):
    format = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save(samples.training_state(), storage_writer=dcp.FileSystemWriter(tmp_path, serialization_format=format))
    result = formats.verify(tmp_path)
    assert (result.verdict, result.verified) == ("ok", "structure")


def test_a_folder_marked_unfinished_is_in_progress(root):
    (root / "dcp/step_1" / UNFINISHED).touch()
    found = formats.search(root / "dcp")
    assert ([result.verdict for result in found.passed_over], found.only_damaged) == (["in-progress"], False)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_deepspeed_needs_every_rank_s_files(tmp_path, stage):
    """The names and keys are those of DeepSpeed's `save_checkpoint`."""
    folder = tmp_path / "global_step100"
    folder.mkdir()
    (tmp_path / "latest").write_text(folder.name)
    state = {"dp_world_size": 2, "mp_world_size": 1, "param_shapes": [{}] if stage else None}
    prefixes = ["zero_pp_rank_0_", "zero_pp_rank_1_"] if stage == 3 else [""]
    names = [f"{prefix}mp_rank_00_model_states.pt" for prefix in prefixes]
    names += [f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(2) if stage]
    for name in names:
        torch.save(state, folder / name)
    assert formats.latest(tmp_path) == str(folder)
    for name in names:
        (folder / name).unlink()
        assert name.removeprefix("bf16_") in formats.verify(folder).summary or stage == 0
        assert formats.search(tmp_path).only_damaged
        torch.save(state, folder / name)


def test_a_part_in_a_subfolder_counts(root):
    folder = root / "trainer/checkpoint-2"
    (folder / "optimizer.pt").unlink()
    shutil.copytree(root / "dcp/step_1", folder / "optimizer_0")
    assert formats.verify(folder).verdict == "ok"
    (folder / "optimizer_0/.metadata").unlink()
    assert formats.verify(folder).summary.startswith("holds optimizer_0, which lacks .metadata")


def test_anyone_s_step_folder_with_fewer_files_is_passed_over_but_not_called_damaged(tmp_path):
    for step, names in {1: ["model.pt", "optim.pt"], 2: ["model.pt"]}.items():
        (tmp_path / f"step_{step}").mkdir()
        for name in names:
            torch.save(1, tmp_path / f"step_{step}" / name)
    assert verdicts(tmp_path) == {"step_1": "ok", "step_2": "unknown"}
