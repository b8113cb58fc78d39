"""`check`, `latest` and `repair`, as whole commands."""

import json
import os
import re
import shlex
import time

import pytest
import torch

from tests.formats import samples
from tests.support.processes import TORCHWARD, torchward
from torchward.findings.units import format_size

WHOLE = samples.zip_bytes(samples.training_state(100))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model_1.pt").write_bytes(WHOLE)
    (tmp_path / "model_2.pt").write_bytes(WHOLE[:60_000])
    (tmp_path / "train.log").write_text("loss 1")
    return tmp_path


def test_check_prints_a_table_and_what_is_wrong(folder):
    os.utime(folder / "model_1.pt", (time.time() - 3 * 3600,) * 2)
    done = torchward("check", ".", cwd=folder)
    assert done.returncode == 1
    assert [line.split()[:4] for line in done.stdout.splitlines()[1:3]] == [
        ["ok", "torch-zip", "contents", "./model_1.pt"],
        ["damaged", "torch-zip", "structure", "./model_2.pt"],
    ]
    heading, row, *_ = (re.split(r"\s{2,}", line) for line in done.stdout.splitlines())
    assert heading == ["VERDICT", "FORMAT", "VERIFIED", "PATH", "STEP", "SIZE", "AGE", "NOTE"]
    assert row[4:] == ["1", format_size(len(WHOLE)), "3 hours", "torch.load"]
    assert "optim.state.0.exp_avg" in done.stdout
    assert done.stdout.endswith("2 checkpoints: 1 ok, 1 damaged.\n")


def test_check_prints_the_keys_of_its_contract(folder):
    done = torchward("check", "--json", "model_1.pt", cwd=folder)
    [result] = json.loads(done.stdout)["results"]
    expected = {"path": "model_1.pt", "format": "torch-zip", "verdict": "ok", "verified": "contents"}
    assert done.returncode == 0
    assert result.items() >= {**expected, "damaged_tensors": [], "load_with": "torch.load", "findings": []}.items()


def test_check_fails_if_nothing_is_ok(folder):
    (folder / "empty").mkdir()
    assert [torchward("check", name, cwd=folder).returncode for name in ("train.log", "empty")] == [1, 1]


@pytest.mark.parametrize("arguments", [["check", "no.pt"], ["latest", "train.log"], ["repair", "no.pt", "-o", "x"]])
def test_an_unreadable_path_is_one_line(folder, arguments):
    done = torchward(*arguments, cwd=folder)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_names_from_a_file_cannot_act_on_the_terminal(tmp_path):
    (tmp_path / "\x1b[2J.pt").write_bytes(samples.zip_bytes({"\x1b]0;x\x07": torch.ones(999)})[:2000])
    for arguments in (["check", "."], ["latest", "."], ["repair", "\x1b[2J.pt", "-o", "out", "--partial"]):
        done = torchward(*arguments, cwd=tmp_path)
        assert "\\x1b[2J" in done.stdout + done.stderr
        assert "\x1b" not in done.stdout + done.stderr


def test_latest_prints_only_the_path_and_tells_what_it_passed_over(folder):
    done = torchward("latest", folder)
    assert (done.returncode, done.stdout) == (0, f"{folder / 'model_1.pt'}\n")
    assert "model_2.pt (damaged): it is cut short" in done.stderr
    results = json.loads(torchward("latest", folder, "--json").stdout)["results"]
    assert [result["verdict"] for result in results] == ["ok", "damaged"]


def test_latest_tells_none_from_all_damaged(folder):
    outcomes = [torchward("latest", folder / "not-yet"), torchward("latest", folder, "--glob", "*_2.pt")]
    assert [(done.returncode, done.stdout) for done in outcomes] == [(1, ""), (3, "")]


@pytest.mark.parametrize("names", [["G_1.pt", "D_1.pt"], ["run 1/model_1.pt"]])
def test_latest_exits_4_with_a_command_that_settles_the_doubt(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(WHOLE)
    done = torchward("latest", ".", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (4, "")
    assert all(name in done.stderr for name in names)
    again = torchward(*shlex.split(done.stderr.rpartition(": torchward ")[2]), cwd=tmp_path)
    assert again.stdout.strip().removeprefix("./") in names


def test_latest_reports_a_cut_best_checkpoint(folder):
    (folder / "best.pt").write_bytes(WHOLE[:999])
    done = torchward("latest", folder)
    assert done.returncode == 0
    assert "best.pt (damaged): it is cut short" in done.stderr


def test_latest_gives_a_script_the_name_s_own_bytes(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9 1.pt")
    path.write_bytes(WHOLE)
    assert torchward("latest", tmp_path, text=False).stdout == os.fsencode(path) + b"\n"


def test_repair_loses_tensors_only_when_told_that_it_may(folder):
    refused = torchward("repair", "model_2.pt", "-o", "out.pt", cwd=folder)
    assert (refused.returncode, (folder / "out.pt").exists()) == (1, False)
    assert refused.stdout.index("download") < refused.stdout.index("--partial")
    done = torchward("repair", "model_2.pt", "-o", "out.pt", "--partial", "--json", cwd=folder)
    assert done.returncode == 3
    assert "optim.state.0.exp_avg" in json.loads(done.stdout)["results"][0]["lost_tensors"]
    assert torch.load(folder / "out.pt")["step"] == 7


@pytest.mark.parametrize("length", [-200, None])
def test_repair_exits_0_if_nothing_is_lost(folder, length):
    (folder / "in.pt").write_bytes(WHOLE[:length])
    assert torchward("repair", "in.pt", "-o", "out.pt", cwd=folder).returncode == 0
    assert samples.leaves(torch.load(folder / "out.pt")) == samples.leaves(torch.load(folder / "model_1.pt"))


def test_repair_never_writes_onto_its_input(folder):
    (folder / "soft.pt").symlink_to("model_2.pt")
    os.link(folder / "model_2.pt", folder / "hard.pt")
    for output in ("./model_2.pt", "soft.pt", "hard.pt", "no/../model_2.pt"):
        assert torchward("repair", "model_2.pt", "-o", output, "--partial", cwd=folder).returncode in (1, 2)
        assert (folder / "model_2.pt").read_bytes() == WHOLE[:60_000]


def test_repair_onto_a_full_disk_says_so_and_leaves_nothing(folder, mounts):
    small = mounts.tmpfs(folder / "small", "size=16k")
    done = mounts.run(*TORCHWARD, "repair", "model_2.pt", "-o", "small/out.pt", "--partial", cwd=folder)
    assert (done.returncode, os.listdir(small)) == (1, [])
    assert "No space left on device" in done.stdout


def test_repair_knows_its_input_under_a_url(folder):
    done = torchward("repair", f"file://{folder}/model_2.pt", "-o", "model_2.pt", "--partial", cwd=folder)
    assert (done.returncode, (folder / "model_2.pt").read_bytes()) == (2, WHOLE[:60_000])


def test_latest_takes_no_empty_name_for_a_folder_that_is_not_there_yet(folder):
    done = torchward("latest", "", cwd=folder)
    assert (done.returncode, done.stdout) == (2, "")
    assert "name is empty" in done.stderr
