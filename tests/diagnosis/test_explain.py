"""`torchward.explain` on errors that the installed torch really raises."""

import argparse
import gzip
import json
import pickle
import threading
import zipfile

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import torchward
from tests.diagnosis.reading import FULL
from torchward.findings import root_cause

pytestmark = pytest.mark.filterwarnings("ignore")

STATE = {"weight": torch.ones(50_000), "bias": torch.ones(50_000)}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 400000\n"


def cause_of(action):
    with pytest.raises(BaseException) as raised:
        action()
    finding = root_cause(torchward.explain(raised.value))
    return finding.cause if finding else "none"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("length", [0, 10, 100, 5000, 200_000, -1])
def test_a_file_cut_anywhere_is_truncated(tmp_path, length, zipped, weights_only):
    torch.save(STATE, "a.pt", _use_new_zipfile_serialization=zipped)
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:length])
    cause = cause_of(lambda: torch.load("a.pt", weights_only=weights_only))
    assert cause == "checkpoint-truncated" or (length < 1000 and cause == "checkpoint-corrupt")


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "git-lfs-pointer"),
        (b"<!DOCTYPE html><html>Sign in</html>", "not-a-checkpoint"),
        (json.dumps({"error": "denied"}).encode(), "not-a-checkpoint"),
        (b"404: Not Found", "not-a-checkpoint"),
        (bytes(20_000), "checkpoint-corrupt"),
        (pickle.dumps({"a": 1}, protocol=2), "wrong-loader"),
        (gzip.compress(b"weights"), "wrong-loader"),
    ],
    ids=["lfs", "html", "json", "text", "zeros", "pickle", "gzip"],
)
def test_another_kind_of_file_is_named(tmp_path, content, cause, weights_only):
    (tmp_path / "last.pt").write_bytes(content)
    assert cause_of(lambda: torch.load("last.pt", weights_only=weights_only)) == cause


@pytest.mark.parametrize("record", ["data/1", "version"])
def test_an_archive_without_a_record_is_incomplete(record):
    torch.save(STATE, "whole.pt")
    with zipfile.ZipFile("whole.pt") as whole, zipfile.ZipFile("a.pt", "w") as part:
        for name in set(whole.namelist()) - {f"whole/{record}"}:
            part.writestr(name, whole.read(name))
    assert cause_of(lambda: torch.load("a.pt")) == "checkpoint-incomplete"


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
def test_a_distributed_checkpoint_without_a_file_is_incomplete(tmp_path, pattern):
    dcp.save(STATE, checkpoint_id="step")
    next((tmp_path / "step").glob(pattern)).unlink()
    assert cause_of(lambda: dcp.load(dict(STATE), checkpoint_id="step")) == "checkpoint-incomplete"


def test_loaders_given_each_others_files_are_wrong():
    torch.save(STATE, "a.pt")
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), "script.pt")
    assert cause_of(lambda: torch.jit.load("a.pt")) == "wrong-loader"
    assert cause_of(lambda: torch.load("script.pt", weights_only=True)) == "wrong-loader"
    assert cause_of(lambda: safetensors.torch.load_file("a.pt")) == "wrong-loader"
    with open("a.pt", "rb") as file:
        assert cause_of(lambda: pickle.load(file)) == "wrong-loader"


def test_other_failures_of_saving_and_loading_get_their_causes():
    torch.save({"args": argparse.Namespace()}, "a.pt")
    torch.save(STATE, "b.pt")
    assert cause_of(lambda: torch.load("a.pt")) == "weights-only-blocked"
    assert cause_of(lambda: torch.load("b.pt", map_location="cuda:99")) == "device-unavailable"
    assert cause_of(lambda: torch.nn.Linear(2, 2).load_state_dict(STATE)) == "state-dict-mismatch"
    assert cause_of(lambda: torch.save(threading.Lock(), "c.pt")) == "unpicklable-object"
    assert cause_of(lambda: torch.save(STATE, "no/c.pt")) == "missing-directory"
    assert cause_of(lambda: safetensors.torch.save_file(STATE, "no/c.safetensors")) == "missing-directory"
    assert cause_of(lambda: torch.empty(2**60, dtype=torch.uint8)) == "host-oom"


def test_ordinary_errors_have_no_findings():
    assert cause_of(lambda: torch.load("never-saved.pt")) == "none"
    assert cause_of(lambda: torch.ones(2, 3) @ torch.ones(2, 3)) == "none"
    assert cause_of(lambda: torch.zeros(1).expand(4).add_(1)) == "none"


def test_torchwards_own_errors_lead_to_their_cause_live_and_pasted(tmp_path):
    torch.save(STATE, "a.pt")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:300_000])
    for action, cause in [
        (lambda: torchward.load("a.pt"), "checkpoint-truncated"),
        (lambda: torchward.save(STATE, "no/a.pt"), "missing-directory"),
    ]:
        with pytest.raises((torchward.SaveError, torchward.DamagedCheckpoint)) as raised:
            action()
        assert torchward.explain(raised.value)[0].cause == cause
        assert torchward.explain(f"torchward.{raised.typename}: {raised.value}")[0].cause == cause


def test_a_path_is_read_as_a_log_or_a_folder_of_logs(tmp_path):
    (tmp_path / "my logs").mkdir()
    (tmp_path / "my logs/rank3.log").write_text(FULL)
    (tmp_path / "my logs/rank4.log").touch()
    (tmp_path / "job.log").write_text(FULL)
    assert torchward.explain("job.log")[0].evidence[0].source == "job.log"
    for path in ("my logs", "my logs/rank3.log", tmp_path / "my logs"):
        assert [(f.cause, f.evidence[0].rank) for f in torchward.explain(path)] == [("disk-full", 3)]
    assert torchward.explain("Killed")[0].cause == "oom-killed"
    assert torchward.explain(f"{FULL} in job.log")[0].cause == "disk-full"
    assert torchward.explain("") == torchward.explain("\0 " + "x" * 9000) == []


def test_a_path_without_a_log_is_an_error_not_an_empty_answer(tmp_path):
    for missing in ("job.log", "slurm-12.out", "./output", tmp_path / "output"):
        with pytest.raises(FileNotFoundError):
            torchward.explain(missing)
    torch.save(STATE, "a.pt")
    with pytest.raises(ValueError, match="is binary"):
        torchward.explain("a.pt")
    with pytest.raises(ValueError, match="holds no log"):
        torchward.explain(tmp_path)


def test_secrets_are_masked_in_text_exceptions_and_our_own_errors():
    token = "hf_" + "a1B2" * 9
    with pytest.raises(torchward.SaveError) as raised:
        torchward.save(STATE, f"{token}/a.pt")
    error = PermissionError(13, "Permission denied", f"/mnt/{token}/a.pt")
    for failure in (raised.value, error, f"PermissionError: {error}"):
        findings = torchward.explain(failure)
        assert findings and token not in repr(findings)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (lambda: torch.nn.Linear(2, 2).load_state_dict(torch.load("old.pt")), "state-dict-mismatch"),
        (lambda: torch.load("old.pt", map_location="cuda:99"), "device-unavailable"),
        (lambda: torch.load("args.pt"), "weights-only-blocked"),
        (lambda: torch.jit.load("cut.pt"), "checkpoint-truncated"),
        (lambda: torch.save(STATE, "no/emergency.pt"), "checkpoint-truncated"),
        (lambda: None.load(), "checkpoint-truncated"),
    ],
    ids=["mismatch", "device", "blocked", "another loader", "emergency save", "no result"],
)
@pytest.mark.parametrize("load", [torch.load, lambda path: torchward.load(path)], ids=["torch", "torchward"])
def test_a_handler_that_gets_past_a_cut_file_is_judged_by_its_own_error(tmp_path, load, error, cause):
    torch.save(STATE, "old.pt")
    torch.save(argparse.Namespace(), "args.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "old.pt").read_bytes()[:300_000])

    def resume():
        try:
            load("cut.pt")
        except RuntimeError:
            error()

    assert cause_of(resume) == cause


def test_anything_but_an_exception_or_text_is_refused():
    with pytest.raises(TypeError, match="exception or a log's text"):
        torchward.explain(None)
