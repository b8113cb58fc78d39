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


def test_anything_but_an_exception_or_text_is_refused():
    with pytest.raises(TypeError, match="exception or a log's text"):
        torchward.explain(None)
