import json
import socket
import sys

import pytest

from tests.record.runs import DISK_FULL, failed_run, report_of, write_journal
from tests.support.processes import torchward


def test_a_failed_run_shows_its_finding_then_its_peaks_its_timeline_and_its_last_words(tmp_path):
    write_journal(tmp_path, failed_run())
    done = torchward("report", tmp_path)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    expected = [
        "Failed after 2 minutes, with exit code 1: python train.py",
        f"disk-full (certain) {DISK_FULL.summary}",
        "Space on /data 90% 900 MB of 1.0 GB",
        "0:41 Failed with exit code 137 (SIGKILL)",
        "0:43 Started again, attempt 2",
        "1:30 2 saves, the last train.py (300 MB in 2 seconds)",
        "OSError: [Errno 28] No space left on device",
    ]
    assert done.returncode == 0
    assert [line for line in lines if line in expected] == expected


def test_recorded_standard_output_is_shown_as_text_and_is_no_event(tmp_path):
    entries = [entry for entry in failed_run() if entry["kind"] != "stacks"]
    write_journal(tmp_path, [*entries, {"kind": "stdout", "time": entries[-1]["time"], "text": "<b>step 7"}])
    shown = torchward("report", tmp_path).stdout
    assert "End of standard output\n  <b>step 7" in shown and "stack" not in shown
    torchward("report", tmp_path, "-o", tmp_path / "run.html")
    assert "&lt;b&gt;step 7" in (tmp_path / "run.html").read_text()


def test_json_has_the_report_and_each_peak(tmp_path):
    write_journal(tmp_path, failed_run())
    shown = json.loads(torchward("report", tmp_path, "--json").stdout)
    assert (shown["schema"], shown["state"], shown["exit_code"], shown["saves"]) == (1, "finished", 1, 3)
    assert shown["findings"] == [DISK_FULL.to_dict()]
    assert {"name": "disk:/data", "peak": 900_000_000, "limit": 10**9} in shown["resources"]


def test_the_program_is_not_blamed_for_its_installation(tmp_path):
    job = "import ctypes; ctypes.CDLL('libabsent.so.8')"
    torchward("run", "--record", tmp_path, "--", sys.executable, "-c", job)
    shown = torchward("report", tmp_path).stdout
    assert "missing-library" in shown and "ordinary error" not in shown


def test_the_default_is_the_last_run_and_an_ordinary_bug_is_called_one(tmp_path):
    env = {"XDG_STATE_HOME": tmp_path}
    (tmp_path / "train.py").write_text("steps = {}\nprint(steps['first'])\n")
    torchward("run", "--", sys.executable, "-c", "pass", env=env)
    assert torchward("report", env=env).stdout.startswith("Finished after")
    torchward("run", "--", sys.executable, tmp_path / "train.py", "--token", "hunter2", env=env)
    shown = torchward("report", env=env).stdout
    assert "ordinary error" in shown and "train.py:2, in <module>" in shown and "KeyError: 'first'" in shown
    assert "--token '***'" in shown


def test_a_run_that_was_cut_off_with_its_memory_full_says_so(tmp_path):
    entries = failed_run(text=socket.gethostname())[:-2]
    entries.append({"kind": "sample", "time": entries[-1]["time"], "gauges": {"cgroup-memory": [99, 100]}})
    shown = torchward("report", write_journal(tmp_path, entries)).stdout
    assert "The record has no end" in shown and "may have been killed because memory ran out" in shown


def test_a_jobs_control_characters_never_reach_the_terminal(tmp_path):
    write_journal(tmp_path, failed_run(text="\x1b]0;title\x07\x9b\u202e\udcff"))
    shown = torchward("report", tmp_path).stdout
    assert "\\x1b]0;title" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no run has been recorded yet"),
        (["missing"], "missing: No such file"),
        (["empty"], "holds no record"),
        (["model.pt"], "is not a record"),
        (["other.json"], "is not a record"),
        ([".", "-o", "missing/page.html"], "missing/page.html: No such file"),
        ([".", "-o", "empty"], "empty: Is a directory"),
        ([".", "-o", "model.pt"], "only a .html file is replaced"),
    ],
)
def test_bad_input_gets_one_line_and_costs_no_file(tmp_path, arguments, words):
    write_journal(tmp_path, failed_run())
    (tmp_path / "empty").mkdir()
    (tmp_path / "model.pt").write_bytes(b"PK\x03\x04\xff")
    (tmp_path / "other.json").write_text("[]")
    done = torchward("report", *arguments, cwd=tmp_path, env={"XDG_STATE_HOME": tmp_path / "state"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words in done.stderr
    assert (tmp_path / "model.pt").read_bytes() == b"PK\x03\x04\xff"


def test_the_cause_of_a_restart_is_told_apart_from_the_outcome(tmp_path):
    entries, report = failed_run(), report_of(0)
    report["attempts"].insert(0, {**report_of(1, [DISK_FULL])["attempts"][0], "attempt": 1})
    entries[-1]["report"] = report
    shown = torchward("report", write_journal(tmp_path, entries)).stdout
    assert shown.startswith("Finished after")
    assert shown.index("Timeline") < shown.index("Attempt 1\n  disk-full (certain)")


def test_the_last_run_is_looked_for_where_the_environment_had_it_recorded(tmp_path):
    env = {"TORCHWARD_RECORD": tmp_path / "runs"}
    torchward("run", "--", "echo", "recorded there", env=env)
    assert "recorded there" in torchward("report", env=env).stdout
