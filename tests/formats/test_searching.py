import os
import pickle

import numpy
import pytest
import torch

import torchward
from tests.formats import samples
from torchward import formats
from torchward.storage.quarantine import set_aside
from torchward.storage.tempfiles import temporary_path

GOOD = samples.zip_bytes({"w": torch.ones(3)})


def write(folder, *names, data=GOOD):
    """Each is written later than the one before."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        when = 1e9 + sum(len(files) for *_, files in os.walk(folder))
        os.utime(path, (when, when))


def newest_first(folder, glob=None):
    return [os.path.relpath(entry.path, folder) for entry in formats.newest_first(folder, glob)]


@pytest.mark.parametrize(
    "names",
    [
        ["model_10.pt", "model_9.pt", "best.pt"],
        ["ckpt_000100.pt", "ckpt_000020.pt", "resnet152.pt"],
        ["epoch=10-step=110.ckpt", "step=30.ckpt", "epoch=1-step=20.ckpt"],
        ["epoch=10-val_loss=0.11.ckpt", "epoch=3-val_loss=0.25.ckpt", "epoch=2-val_loss=12.50.ckpt"],
        ["resnet18_epoch10.pt", "resnet50_epoch9.pt"],
        ["gpt2_1000.pt", "gpt2_900.pt"],
        ["net10.pth", "net9.pth"],
        ["epoch_2_step_5.pt", "epoch_1_step_900.pt"],
        ["weights.12-0.30.ckpt", "weights.3-0.90.ckpt"],
        ["seed_1_lr1e-4_200.pt", "seed_7_lr3e-5_100.pt"],
        ["model_2k.pt", "model_1500.pt"],
        ["model_1.5M.pt", "model_1M.pt", "model_900k.pt"],
        ["run7_2000steps.pt", "run9_300steps.pt"],
        ["checkpoint_10.pth.tar", "checkpoint_9.pth.tar", "model_best.pth.tar"],
        ["ckpt_20260102_010000.pt", "ckpt_20260101_230000.pt"],
        ["state-10.pkl", "state-9.pkl"],
    ],
    ids=lambda names: names[0],
)
def test_the_step_in_a_name_outranks_the_time(tmp_path, names):
    write(tmp_path, *names)
    assert newest_first(tmp_path) == names


@pytest.mark.parametrize(
    "names",
    [
        ["final.pt", "best.pt"],
        ["ckpt_100.pt", "gpt2-124M.pt"],
        ["model_30_final.pt", "model_20.pt", "model_10.pt"],
        ["model_20.pt", "model_10.pt", "vit_base_224.pt"],
        ["last.ckpt", "last-v2.ckpt", "last-v1.ckpt"],
        ["last-v1.ckpt", "epoch=1-step=20.ckpt", "last.ckpt", "epoch=0-step=10.ckpt"],
        ["epoch=1-step=20-v1.ckpt", "epoch=1-step=20.ckpt"],
        ["epoch_2.pt", "step_900.pt", "epoch_1.pt", "step_400.pt"],
    ],
    ids=lambda names: names[0],
)
def test_time_decides_where_names_cannot(tmp_path, names):
    write(tmp_path, *reversed(names))
    assert newest_first(tmp_path) == names


def test_what_else_lies_in_an_output_folder_is_passed_over(tmp_path):
    write(tmp_path, "ckpt_1.pt", "ckpt_2.pt.tmp", ".torchward-new-step-9/model.pt", "tmp-checkpoint-9/model.pt")
    write(tmp_path, "log_99.txt", "runs/Jan01_12/events.out.tfevents.99", "epoch_9/sample.png", "notes_7", data=b"x")
    write(tmp_path, "tokens_99.bin", data=bytes(5000))
    write(tmp_path, "stats_99.pkl", data=pickle.dumps([1]))
    write(tmp_path, "DONE_99", "._ckpt_1.pt", os.path.basename(temporary_path("")), "ckpt_3.pt", data=b"")
    for empty in ("epoch_10", "version_3", "run_5", "20260101", "checkpoints"):
        (tmp_path / empty).mkdir()
    (tmp_path / "loop").symlink_to(tmp_path)
    set_aside(str(tmp_path / "ckpt_3.pt"))
    assert [(os.path.basename(r.path), r.verdict) for r in formats.check(tmp_path)] == [("ckpt_1.pt", "ok")]
    write(tmp_path, "training_args.bin", "data/train_500.pt", "ckpt7/step_1.pt", "ckpt7/step_2.pt")
    assert newest_first(tmp_path) == ["ckpt_1.pt"]


@pytest.mark.parametrize(
    "name", ["4711/model_3.pt", "0/checkpoints/a.ckpt", "20260101/last.pt", "my_epoch_90/net_3.pt"]
)
def test_the_folder_of_a_whole_run_is_not_taken_for_one_checkpoint(tmp_path, name):
    write(tmp_path, name)
    write(tmp_path, "data/train-00003-of-00100.bin", data=b"tokens")
    assert newest_first(tmp_path) == []
    assert [result.path for result in formats.check(tmp_path)] == [str(tmp_path / name)]


def test_an_empty_file_is_a_checkpoint_if_its_series_is(tmp_path):
    write(tmp_path, "state_1.pkl")
    write(tmp_path, "state_2.pkl", data=b"")
    assert [result.verdict for result in formats.search(tmp_path).passed_over] == ["damaged"]


def test_lightning_s_versions_are_searched(tmp_path):
    names = [f"lightning_logs/version_{n}/checkpoints/epoch={n}-step={n}0.ckpt" for n in (2, 1)]
    write(tmp_path, *names)
    assert newest_first(tmp_path) == names


def test_a_slash_in_the_name_of_lightning_s_metric_makes_no_checkpoint_folder(tmp_path):
    names = ["epoch=3-step=40-val/loss=0.40.ckpt", "epoch=2-step=30-val/loss=0.50.ckpt"]
    write(tmp_path, *names)
    (tmp_path / "epoch=1-step=20-val").mkdir()  # Lightning removed its file.
    assert newest_first(tmp_path) == names
    assert [result.verdict for result in formats.check(tmp_path)] == ["ok", "ok"]


def test_a_pattern_narrows_the_search(tmp_path):
    write(tmp_path, "optim_2.pt", "model_1.pt", "a/step_10/ema.pt", "a/step_9/ema.pt")
    assert newest_first(tmp_path, "model_*") == ["model_1.pt"]
    assert newest_first(tmp_path, "a/*/ema.pt") == ["a/step_10/ema.pt", "a/step_9/ema.pt"]
    assert newest_first(tmp_path, "**/step_*") == ["a/step_10", "a/step_9"]


def test_links_are_followed_and_a_dangling_one_is_damaged(tmp_path):
    write(tmp_path, "spill/step_1/model.pt", "spill/step_2.pt")
    out = tmp_path / "out"
    out.mkdir()
    for name, target in {"step_1": "step_1", "step_2.pt": "step_2.pt", "last.ckpt": "step_2.pt", "step_3": "?"}.items():
        (out / name).symlink_to(tmp_path / "spill" / target)
    assert sorted(newest_first(out)) == ["last.ckpt", "step_1", "step_2.pt", "step_3"]
    assert [result.verdict for result in formats.check(out)] == ["ok", "ok", "ok", "damaged"]


def test_latest_reads_no_further_than_the_first_good_one_and_logs_the_rest(tmp_path, caplog):
    write(tmp_path, "ckpt_2.pt")
    write(tmp_path, "ckpt_1.pt", "ckpt_3.pt", data=GOOD[:-9])
    assert torchward.latest(tmp_path) == str(tmp_path / "ckpt_2.pt")
    assert ["ckpt_3.pt: it is cut short" in record.getMessage() for record in caplog.records] == [True]


def test_latest_never_lets_a_job_start_over_in_silence(tmp_path):
    assert torchward.latest(tmp_path / "not yet") is None
    write(tmp_path, "ckpt_1.pt", data=b"")
    with pytest.raises(torchward.DamagedCheckpoint) as raised:
        torchward.latest(tmp_path)
    assert [finding.cause for finding in raised.value.findings] == ["checkpoint-truncated"]


WEIGHTS = samples.zip_bytes(samples.small_model().state_dict())
FULL = samples.zip_bytes(samples.training_state())
NO_STEP = samples.zip_bytes(samples.training_state() | {"step": None})
OPTIMIZER = samples.zip_bytes(samples.training_state()["optim"])
TENSOR = samples.zip_bytes(torch.ones(3))
PICKLE = pickle.dumps({"params": {"dense/kernel": numpy.ones(9)}})
ARRAY = samples.npy_bytes(numpy.ones(9))
SB3 = samples.stable_baselines_bytes()


def search(folder, files, glob=None):
    """Write `files` from oldest to newest, and search them."""
    for name, data in files.items():
        write(folder, name, data=data)
    return formats.search(folder, glob)


def names_of(results):
    return [os.path.basename(result.path) for result in results]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"ckpt_200.pkl": PICKLE, "ckpt_100.pkl": PICKLE}, "ckpt_200.pkl"),
        ({"ckpt_100.pkl": pickle.dumps([1]), "ckpt_200.pkl": pickle.dumps([2])[:-1]}, "ckpt_100.pkl"),
        ({"results_1.pkl": PICKLE, "results_2.pkl": PICKLE[:-9]}, "results_1.pkl"),
        ({"step_2.npy": ARRAY, "step_3.npy": ARRAY[:-1], "rewards_9.npy": ARRAY}, "step_2.npy"),
        ({"run_1.pkl": pickle.dumps({"step": 1}), "run_2.pkl": b""}, "run_1.pkl"),
        ({"checkpoint_1": PICKLE, "checkpoint_2": b""}, "checkpoint_1"),
        (
            {"ppo_5_steps.zip": SB3, "ppo_9_steps.zip": SB3[:-99], "ppo_replay_buffer_9_steps.pkl": PICKLE[:9]},
            "ppo_5_steps.zip",
        ),
        ({"step_1/params.pkl": PICKLE, "step_2/params.pkl": PICKLE[:-9]}, "step_1"),
        ({"checkpoint_2.pt": FULL, "val_preds_2.pt": TENSOR}, "checkpoint_2.pt"),
        ({"checkpoint_2.pt": GOOD, "out_3.pt": TENSOR, "attention_3.pt": TENSOR}, "checkpoint_2.pt"),
        ({"gpt_1.pt": WEIGHTS, "gpt_2.pt": WEIGHTS, "attn_epoch3.pt": GOOD, "step_9.npy": ARRAY}, "gpt_2.pt"),
        ({"step_2/model.pt": WEIGHTS, "eval_step_3/out.pt": TENSOR}, "step_2"),
        ({"model_2.pt": WEIGHTS, "adam_2.pt": OPTIMIZER}, "model_2.pt"),
        ({"checkpoint_2.pt": FULL, "ema_2.pt": WEIGHTS, "model_2.pt": WEIGHTS}, "checkpoint_2.pt"),
        ({"checkpoint_2.pt": FULL, "checkpoint_2.zip": samples.zip_of({"a.pt": FULL})}, "checkpoint_2.pt"),
        ({"checkpoint.pt": FULL, "model_1.pt": WEIGHTS, "model_2.pt": WEIGHTS}, "model_2.pt"),
        ({"epoch_10.pt": FULL, "checkpoint.pt": FULL}, "checkpoint.pt"),
        ({"epoch_10.pt": FULL, "checkpoint.pt": WEIGHTS}, "checkpoint.pt"),
        ({"checkpoint.pt": FULL, "epoch_10.pt": FULL}, "epoch_10.pt"),
        ({"unet_epoch10.pt": NO_STEP, "unet.pt": NO_STEP}, "unet.pt"),
        ({"epoch_10.pt": FULL, "my_run.pt": FULL}, "my_run.pt"),
        ({"epoch_10.pt": FULL, "final.pt": WEIGHTS, "best_miou.pt": FULL}, "epoch_10.pt"),
        ({"epoch_10.pt": b"", "best.pt": FULL}, "best.pt"),
        ({"resnet50.pt": FULL, "tuned_1.pt": WEIGHTS, "tuned_2.pt": WEIGHTS}, "tuned_2.pt"),
        ({"vit-epoch=1-val_f1=0.50.ckpt": FULL, "vit-epoch=1-step=9.ckpt": FULL, "last.ckpt": FULL}, "last.ckpt"),
        ({"checkpoint-1/weights.npz": samples.zip_of({"w.npy": ARRAY})}, "checkpoint-1"),
        ({"G_1.pt": FULL, "D_1.pt": FULL, "checkpoint.pt": FULL}, "checkpoint.pt"),
        ({"model_1_a3f9c2.pt": FULL, "model_2_0b77de.pt": FULL}, "model_2_0b77de.pt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_latest_chooses_the_newest_that_holds_the_state_of_training(tmp_path, files, expected):
    assert search(tmp_path, files).good.path == str(tmp_path / expected)


def test_predictions_are_no_fallback_and_are_never_set_aside(tmp_path):
    found = search(
        tmp_path, {"checkpoint_2.pt": FULL[:-9], "val_preds_2.pt": TENSOR, "val_preds_3.pt": b"", "val.pt": GOOD}
    )
    assert (found.only_damaged, names_of(found.passed_over), found.also_damaged) == (True, ["checkpoint_2.pt"], ())
    assert formats.verify(tmp_path / "val_preds_2.pt").holds_model is False
    assert formats.latest(tmp_path, "val_preds_*") == str(tmp_path / "val_preds_2.pt")


@pytest.mark.parametrize(
    "files",
    [
        ["G_1.pt", "D_1.pt", "G_2.pt", "D_2.pt"],
        ["actor.pt", "critic.pt"],
        ["unet_1.pt", "unet_ema_1.pt", "unet_2.pt", "unet_ema_2.pt"],
        ["10_net_G.pth", "10_net_D.pth", "latest_net_G.pth", "latest_net_D.pth"],
        ["model.pt", "ema.pt"],
    ],
    ids=lambda files: files[0],
)
def test_series_compete_where_their_contents_do_not_decide(tmp_path, files):
    found = search(tmp_path, dict.fromkeys(files, WEIGHTS))
    assert (found.good, found.only_damaged) == (None, False)
    assert sorted(map(os.path.basename, found.competing.values())) == sorted(files[-2:])
    assert all(formats.latest(tmp_path, glob) == path for glob, path in found.competing.items())
    with pytest.raises(LookupError, match="glob"):
        torchward.latest(tmp_path)


def test_a_cut_file_of_a_competing_series_is_still_passed_over(tmp_path):
    found = search(tmp_path, {"G_1.pt": WEIGHTS, "D_1.pt": WEIGHTS, "G_2.pt": WEIGHTS[:99]})
    assert (len(found.competing), names_of(found.passed_over), found.only_damaged) == (2, ["G_2.pt"], False)


@pytest.mark.parametrize("name", ["best.pt", "checkpoint.pt", "optimizer_1.pt", "best_model.pkl"])
@pytest.mark.parametrize("is_newer", [False, True])
def test_a_cut_file_beside_a_good_one_is_reported(tmp_path, name, is_newer):
    files = [(name, (OPTIMIZER if "optim" in name else FULL)[:-99]), ("epoch_1.pt", FULL)]
    found = search(tmp_path, dict(reversed(files) if is_newer else files))
    assert names_of([found.good, *found.passed_over, *found.also_damaged]) == ["epoch_1.pt", name]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("run1/ckpt_1.pt", GOOD),
        ("train/exp/weights/last.pt", GOOD),
        ("model_10.h5", b"\x89HDF"),
        ("checkpoint_10", b"\x83\xa4step"),
        ("ckpt_1.pkl", pickle.dumps(1, protocol=0)),
        ("table.pkl", pickle.dumps([1])),
        ("table_1.npy", ARRAY[:-1]),
        ("optimizer.pt", OPTIMIZER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_may_be_a_checkpoint_is_named_and_never_called_damaged(tmp_path, name, data):
    found = search(tmp_path, {name: data})
    assert (found.good, found.only_damaged) == (None, False)
    with pytest.raises(LookupError, match=name):
        torchward.latest(tmp_path)


def test_arrays_under_any_other_name_are_offered_only_to_a_pattern(tmp_path):
    found = search(tmp_path, {"q_1.npy": ARRAY, "q_2.npy": ARRAY, "q_3.npy": ARRAY[:-1]})
    assert (found.good, found.passed_over, found.also_damaged, len(found.possible)) == (None, (), (), 3)
    assert formats.latest(tmp_path, "*.npy") == str(tmp_path / "q_2.npy")
    assert [result.verdict for result in formats.check(tmp_path)] == ["ok", "ok", "damaged"]


def test_logs_configuration_and_data_let_a_new_job_start(tmp_path):
    names = ["checkpoint.json", "model.yaml", "ckpt.log", "model.py", "config.pkl", "model_args.pkl", "meta.pkl"]
    files = dict.fromkeys(names, pickle.dumps({"lr": 1})) | {"val_preds_1.pt": TENSOR, "images/7.npy": ARRAY}
    search(tmp_path, files | {"loss.npy": ARRAY, ".torchward-model.pt": FULL, "logs/train.log": b"x"})
    assert [torchward.latest(tmp_path, glob) for glob in (None, "*")] == [None, None]


def test_a_name_alone_tells_what_may_be_a_checkpoint():
    assert all(map(formats.may_be_checkpoint, ["a/x.pt", "x.pkl.gz", "x.npz", "x.h5", "checkpoint_3", "model.bin"]))
    assert not any(map(formats.may_be_checkpoint, ["model.json", "ckpt.log", ".torchward-a.pt", "tokens.bin", "x"]))


def test_check_resolves_no_path_again_for_each_level_of_a_deep_folder(tmp_path, monkeypatch):
    write(tmp_path, "d/" * 200 + "model.pt")
    calls, lstat = [], os.lstat
    monkeypatch.setattr(os, "lstat", lambda path, **options: calls.append(path) or lstat(path, **options))
    assert [result.verdict for result in formats.check(tmp_path)] == ["ok"]
    assert len(calls) < 400


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(tmp_path):
    write(tmp_path, "ckpt_1.pt")
    (tmp_path / "ckpt_2.pt").symlink_to("ckpt_2.pt")
    with pytest.raises(OSError, match="symbolic links"):
        formats.search(tmp_path)
    assert [result.verdict for result in formats.check(tmp_path)] == ["ok", "unknown"]


def test_urls_are_checked_in_a_few_large_reads(s3):
    whole = samples.zip_bytes({str(number): torch.rand(5000) for number in range(600)})
    s3.put("run/ckpt_1.pt", whole)
    s3.put("run/ckpt_2.pt", samples.flipped(whole, samples.span_of(whole, "data/500")[0]))
    s3.put("run/step_3/__0_0.distcp", GOOD)
    requests = []
    s3.drops = lambda data: requests.extend([data] * data.startswith(b"GET ")) or False
    found = formats.search(f"{s3.url}/run")
    assert found.good.path == f"{s3.url}/run/ckpt_1.pt"
    assert [(r.verdict, r.damaged_tensors) for r in found.passed_over] == [("damaged", ()), ("damaged", ("500",))]
    assert 0 < len(requests) < 15
    assert [result.verdict for result in formats.check(f"{s3.url}/run")] == ["ok", "damaged", "damaged"]
    assert formats.latest(f"{s3.url}/not-yet") is None


@pytest.mark.parametrize(
    ("older", "newer", "answer"),
    [
        (("model_91.pt", 1), ("model_89.pt", 2), "model_89.pt"),
        (("ckpt_12-31-2023.pt", 1), ("ckpt_01-01-2024.pt", 2), "ckpt_01-01-2024.pt"),
        (("ckpt_200.pt", 200), ("ckpt_100.pt", 100), "ckpt_200.pt"),
        (("ckpt.pt", 200), ("ckpt_old.pt", 100), "ckpt.pt"),
    ],
)
def test_scores_dates_and_old_copies_in_names_do_not_decide(tmp_path, older, newer, answer):
    for time, (name, step) in enumerate((older, newer), start=1):
        torch.save({"model": torch.nn.Linear(1, 1).state_dict(), "step": step}, tmp_path / name)
        os.utime(tmp_path / name, (time * 1000, time * 1000))
    assert torchward.latest(tmp_path) == str(tmp_path / answer)
