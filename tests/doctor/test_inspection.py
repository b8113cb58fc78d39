import json

import pytest
import torch

from tests.support.processes import TORCHWARD, torchward

WRITE_FAILED = """Traceback (most recent call last):
  File "fit.py", line 3, in <module>
    torch.save(state, "disk/a.pt")
RuntimeError: basic_ios::clear: iostream error
"""
LOAD_FAILED = "Resuming from a.pt\nRuntimeError: PytorchStreamReader failed locating file data.pkl: file not found\n"


def verdicts(result):
    return [(finding["cause"], finding["confidence"]) for finding in json.loads(result.stdout)["findings"]]


@pytest.mark.parametrize(
    ("options", "fill", "cause"),
    [
        ("size=1m", "head -c 2M /dev/zero > disk/old", "disk-full"),
        ("size=1m,nr_inodes=2", "touch disk/old", "inodes-exhausted"),
        ("size=1m", "ulimit -f 100", "file-too-large"),
    ],
)
def test_the_disk_settles_why_a_write_failed(mounts, tmp_path, options, fill, cause):
    mounts.tmpfs(tmp_path / "disk", options)
    command = ["sh", "-c", f'{fill}; exec "$@"', "sh", *TORCHWARD, "explain", "--inspect", "--json"]
    assert verdicts(mounts.run(*command, cwd=tmp_path, input=WRITE_FAILED)) == [(cause, "certain")]


def test_a_disk_that_has_room_now_leaves_the_doubt(mounts, tmp_path):
    mounts.tmpfs(tmp_path / "disk", "size=1m")
    result = mounts.run(*TORCHWARD, "explain", "--inspect", cwd=tmp_path, input=WRITE_FAILED)
    assert result.stdout.startswith("disk-full (likely)") and "has 1.0 MB free" in result.stdout


@pytest.mark.filterwarnings("ignore")
def test_the_file_settles_whether_it_is_damaged_or_for_another_loader(tmp_path):
    def inspected():
        return verdicts(torchward("explain", "--inspect", "--json", cwd=tmp_path, input=LOAD_FAILED))

    assert inspected()[0] == ("checkpoint-corrupt", "likely")
    torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), tmp_path / "a.pt")
    assert inspected() == [("wrong-loader", "certain")]
    torch.save(torch.ones(9999), tmp_path / "a.pt")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:20_000])
    assert inspected() == [("checkpoint-truncated", "certain")]


def test_without_the_flag_no_file_that_the_log_names_is_looked_at(tmp_path):
    (tmp_path / "a.pt").write_text("<html>")
    assert verdicts(torchward("explain", "--json", cwd=tmp_path, input=LOAD_FAILED))[0][0] == "checkpoint-corrupt"


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        ("seq -f 'step %g, going well' 99999 > disk/log", [("disk-full", "likely")]),
        ("head -c 1M /dev/zero > disk/old; echo step 1 > disk/log", [("disk-full", "likely")]),
        ("echo step 1 > disk/log; head -c 1M /dev/zero > disk/old", [("disk-full", "possible")]),
        ("printf 'step 1, going w' > disk/log", []),
    ],
)
def test_a_log_that_just_stops_may_lie_on_a_full_disk(mounts, tmp_path, write, expected):
    mounts.tmpfs(tmp_path / "disk", "size=64k")
    command = ["sh", "-c", f'{write}; exec "$@"', "sh", *TORCHWARD, "explain", "--inspect", "--json", "disk/log"]
    assert verdicts(mounts.run(*command, cwd=tmp_path)) == expected
