import os
import pickle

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
