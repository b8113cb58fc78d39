import json
import random
import sys

import pytest

from tests.diagnosis.reading import training
from tests.support.processes import SHARED, needs_shared, run, torchward

FULL = "OSError: [Errno 28] No space left on device: 'ckpt/a.pt'\n"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:9921\n"


def test_json_gives_the_cause_its_line_and_its_fixes(tmp_path):
    (tmp_path / "job.log").write_text(f"starting\n[rank2]: {FULL}")
    result = torchward("explain", "job.log", "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    (finding,) = report["findings"]
    assert (result.returncode, report["schema"], finding["cause"]) == (0, 1, "disk-full")
    assert finding["evidence"] == [{"source": "job.log", "text": FULL.strip(), "line": 2, "rank": 2}]
    assert finding["fixes"][0]["command"].startswith("df -h ckpt;")


def test_standard_input_is_read_without_torch():
    script = "import sys; sys.modules['torch'] = None; from torchward.cli import main; main()"
    result = run(sys.executable, "-c", script, "explain", input=FULL)
    assert result.returncode == 0
    assert result.stdout.startswith("disk-full (certain)") and "stdin:1" in result.stdout


def test_a_folder_of_per_rank_logs_is_one_job(tmp_path):
    for rank in range(12):
        (tmp_path / f"attempt_0/{rank}").mkdir(parents=True)
        (tmp_path / f"attempt_0/{rank}/stderr.log").write_text(FULL if rank == 10 else PEER)
        (tmp_path / f"attempt_0/{rank}/stdout.log").touch()
    (tmp_path / "train.py").write_text("CUDA out of memory")
    result = torchward("explain", tmp_path, "--json")
    (finding,) = json.loads(result.stdout)["findings"]
    assert (finding["cause"], finding["evidence"][0]["rank"], result.stderr) == ("disk-full", 10, "")


def test_of_several_logs_the_earliest_failure_comes_first(tmp_path):
    (tmp_path / "rank0.log").write_text(f"2025-03-04 10:11:40 {FULL}")
    (tmp_path / "rank1.log").write_text(f"2025-03-04 10:11:12 {FULL}")
    assert (
        "Rank 1 reported it first, then rank 0." in torchward("explain", "rank0.log", "rank1.log", cwd=tmp_path).stdout
    )


def test_an_ordinary_bug_is_said_to_be_one():
    log = 'Traceback (most recent call last):\n  File "fit.py", line 3, in <module>\n    go(x)\nNameError: x\n'
    result = torchward("explain", input=log)
    assert result.returncode == 1
    assert "not a failure of the machine" in result.stdout and "fit.py:3, in <module>: go(x)" in result.stdout
    assert json.loads(torchward("explain", "--json", input=log).stdout)["exception"]["type"] == "NameError"


@pytest.mark.parametrize(
    ("content", "code", "words"),
    [
        (None, 2, "No such file"),
        (b"", 1, "is empty"),
        (bytes(5000), 1, "is binary"),
        (random.Random(0).randbytes(5000) + FULL.encode(), 1, "is binary"),
    ],
    ids=["missing", "empty", "zeros", "binary"],
)
def test_what_is_no_log_gets_one_line(tmp_path, content, code, words):
    if content is not None:
        (tmp_path / "job.log").write_bytes(content)
    result = torchward("explain", tmp_path / "job.log")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (code, "", 1)
    assert words in result.stderr


def test_a_folder_without_logs_gets_one_line_and_valid_json(tmp_path):
    result = torchward("explain", tmp_path, "--json")
    assert (result.returncode, json.loads(result.stdout)["findings"]) == (1, [])
    assert "holds no log" in result.stderr


@pytest.mark.parametrize("error", ["OSError: [Errno 13] Permission denied: '{}/a'", "ValueError: {}"])
def test_control_characters_never_reach_the_terminal(error):
    nasty = "\x1b]0;title\x07\x1bc\x9b2J\x08\u202e"
    log = f'Traceback (most recent call last):\n  File "{nasty}.py", line 3, in <module>\n{error.format(nasty)}\n'
    output = torchward("explain", input=log).stdout
    assert "Error" in output and output.replace("\n", "").isprintable()


@needs_shared
@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("1", ["disk-full (likely)"]),
        ("2", ["checkpoint-corrupt (likely)", "wrong-loader", "torchward check"]),
        ("2b", ["wrong-loader (likely)", "checkpoint-corrupt", "torch.jit.load"]),
        ("3", ["shm-exhausted", "--shm-size", "--ipc=host", "where torch was compiled"]),
        ("4", ["fork-unsafe", "matplotlib 3.3", "spawn", "num_workers=0"]),
        ("5", ["numpy-zero-size-bug", "4 GiB", "numpy>=1.23"]),
    ],
)
def test_the_founding_reports_get_their_causes_and_cures(log, words):
    output = torchward("explain", SHARED / f"logs/founding-{log}.log").stdout
    assert output.startswith(words[0]) and all(word in output for word in words)


@pytest.mark.parametrize("options", [(), ("--json",), ("--inspect",)])
def test_secrets_are_masked_in_findings_and_in_ordinary_errors(options):
    log = (
        "PermissionError: [Errno 13] Permission denied: 's3://bob:sw0rdf1sh99@bucket/a.pt'\n"
        + training(20)
        + 'Traceback (most recent call last):\n  File "fit.py", line 3, in <module>\n'
        + '    login(password="sw0rdf1sh99")\nValueError: bad option --api-key sw0rdf1sh99\n'
    )
    output = torchward("explain", *options, input=log).stdout
    assert "permission-denied" in output and "login(password=" in output and "sw0rdf1sh" not in output
