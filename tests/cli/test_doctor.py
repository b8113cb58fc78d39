import json
import os
import sys

import pytest

from tests.support.processes import TORCHWARD, run, torchward


def test_a_healthy_machine_gets_no_error_and_keeps_no_trace(tmp_path):
    flags = ["--checkpoint-dir", "a/b", "--checkpoint-size", "1MB", "--keep", 2, "--workers", 2, "--batch-bytes", "1MB"]
    result = torchward("doctor", *flags, cwd=tmp_path, env={"TMPDIR": "."})
    assert "0 errors" in result.stdout
    assert (result.returncode, result.stderr, os.listdir(tmp_path)) == (0, "", [])


def test_json_holds_the_findings_and_every_check(tmp_path):
    result = torchward("doctor", "--quick", "--json", "--checkpoint-dir", tmp_path, "--checkpoint-size", "900PB")
    report = json.loads(result.stdout)
    assert (result.returncode, report["schema"], report["findings"][0]["cause"]) == (1, 1, "disk-full")
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert (statuses["write"], statuses["space"]) == ("ok", "error")


def test_it_imports_no_torch_and_prints_a_hostile_name_as_text(tmp_path):
    result = run(
        sys.executable, "-X", "importtime", "-m", "torchward", "doctor", "--checkpoint-dir", tmp_path / "\x1b[2J\n"
    )
    assert "\\x1b[2J\\n can be made" in result.stdout
    assert "\x1b" not in result.stdout
    assert " torch\n" not in result.stderr


def test_a_read_only_working_folder_is_no_error_unless_checkpoints_are_to_go_there(mounts, tmp_path):
    mounts.tmpfs(tmp_path / "code", "ro")
    assert mounts.run(*TORCHWARD, "doctor", "--quick", cwd=tmp_path / "code").returncode == 0
    assert mounts.run(*TORCHWARD, "doctor", "--quick", "--checkpoint-dir", ".", cwd=tmp_path / "code").returncode == 1


def test_a_url_is_not_taken_for_a_local_path():
    report = json.loads(torchward("doctor", "--quick", "--json", "--checkpoint-dir", "nowhere://bucket/ckpt").stdout)
    assert report["checks"][0] == {"name": "write", "status": "skipped", "fact": "object storage is not contacted"}


@pytest.mark.parametrize(
    ("flag", "value", "named"),
    [
        ("--python", "/no/such/python", "/no/such/python: No such file"),
        ("--python", "/", "is a folder"),
        ("--python", "true", "not a working Python"),
        ("--checkpoint-dir", "", "is empty"),
        ("--checkpoint-dir", "x" * 300, "File name too long"),
        ("--checkpoint-size", "big", "not a size"),
        ("--checkpoint-size", "0", "more than 0"),
        ("--keep", "0", "--keep"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_usage_gets_one_line(flag, value, named):
    result = torchward("doctor", flag, value)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert named in result.stderr
