import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.record.runs import DISK_FULL, report_of
from tests.support.processes import run
from torchward.record import folders
from torchward.record.reading.lookup import find_job
from torchward.record.reading.reader import find_journal, read_run
from torchward.record.writer import RecordWriter


def read(folder):
    return read_run(find_journal(str(folder)))


def everything_in(folder):
    return "".join(path.read_text() for path in Path(folder).iterdir())


def test_what_is_noted_is_read_back(tmp_path):
    record = RecordWriter(str(tmp_path / "a" / "b"), ["python", "train.py"])
    record.note("attempt-started", attempt=1, pid=7)
    record.note("checkpoint", path=tmp_path / "a.pt", bytes=10, seconds=0.5, rank=None)
    record.log(b"one\ntwo")
    assert read(record.folder).state == "running"
    path = record.finish(report_of(1, [DISK_FULL]))

    assert path == str(tmp_path / "a" / "b" / "report.json")
    assert json.loads(Path(path).read_text()) == report_of(1, [DISK_FULL])
    recorded = read(record.folder)
    assert (recorded.state, recorded.exit_code, recorded.findings) == ("finished", 1, [DISK_FULL])
    assert (recorded.command, recorded.log) == (("python", "train.py"), ["one", "two"])
    assert recorded.of_kind("checkpoint")[0]["path"] == str(tmp_path / "a.pt")
    assert len(os.listdir(record.folder)) == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
def test_a_record_is_private_even_after_it_was_written_afresh():
    record = RecordWriter(None, ["job"])
    for _ in range(20):
        record.note("stacks", text="frame\n" * 5000)
    record.finish(report_of())
    folder = Path(record.folder)
    assert len(read(folder).of_kind("stacks")) < 20
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700


def test_no_secret_and_no_environment_value_reaches_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    monkeypatch.setenv("PLAIN", "an-ordinary-value")
    record = RecordWriter(str(tmp_path), ["job", "--token", "from-the-command"])
    record.log(b"api_key=split-")
    record.note("signal", name="SIGTERM")
    record.log(b"across-reads\n\x1b[1mpassword\x1b[0m=\x1b[35mbehind-colours\nfrom-the-environment")
    record.note("stacks", text="x" * 15_990 + " from-the-command " + "x" * 50_000)
    record.finish(report_of(1, exception={"message": "401 for from-the-environment"}))
    written = everything_in(tmp_path)
    assert [word for word in ("from-the", "ordinary", "split-", "across", "behind") if word in written] == []


def test_a_password_that_is_one_of_our_own_words_does_not_spoil_the_report(tmp_path):
    record = RecordWriter(str(tmp_path), ["job", "--password", "disk-full"])
    record.finish(report_of(1, [DISK_FULL]))
    assert read(tmp_path).findings[0].cause == "disk-full"


def test_a_record_is_readable_after_kill_9(tmp_path):
    script = """
import os, sys
from torchward.record.writer import RecordWriter
record = RecordWriter(sys.argv[1], ["job"])
record.log(b"last words\\n")
record.note("attempt-started", attempt=1, pid=7)
os.kill(os.getpid(), 9)
"""
    run(sys.executable, "-c", script, tmp_path)
    recorded = read(tmp_path)
    assert (recorded.state, recorded.exit_code, recorded.log) == ("abandoned", None, ["last words"])
    RecordWriter(str(tmp_path), ["job"]).finish(report_of())
    assert not list(tmp_path.glob(".*"))


def test_a_months_run_stays_small_and_keeps_its_peaks_and_counts(tmp_path, monkeypatch):
    clock = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    record = RecordWriter(str(tmp_path), ["job"])
    (journal,) = tmp_path.glob("*.jsonl")
    largest, steps = 0, 8_000
    for step in range(steps):
        clock[0] += 30 * 86400 / steps
        gauges = {f"gpu:{index}": [(77 if step == 1234 else 15) * 10**9, 80 * 10**9] for index in range(16)}
        record.note("sample", gauges=gauges)
        record.note("checkpoint", path=f"/data/step-{step}.pt", bytes=10**9, seconds=1.0, rank=0)
        record.note("signal", name="SIGUSR1")
        record.log(b"step %d\n" % step)
        largest = max(largest, journal.stat().st_size)
    record.finish(report_of())

    recorded = read(tmp_path)
    assert largest < 1_000_000
    assert max(sample["gauges"]["gpu:3"][0] for sample in recorded.of_kind("sample")) == 77 * 10**9
    assert {int((s["time"] - recorded.started) / 86400) for s in recorded.of_kind("sample")} >= set(range(30))
    assert sum(save["count"] for save in recorded.of_kind("checkpoint")) == steps
    assert recorded.log[-1] == f"step {steps - 1}"


def test_a_folder_that_is_used_again_loses_nothing_and_shows_no_stale_report(tmp_path):
    RecordWriter(str(tmp_path), ["first"]).finish(report_of(1))
    second = RecordWriter(str(tmp_path), ["second"])
    assert not (tmp_path / "report.json").exists()
    third = RecordWriter(str(tmp_path), ["third"])
    third.finish(report_of(3))
    second.finish(report_of(2))

    assert json.loads((tmp_path / "report.json").read_text())["exit_code"] == 2
    assert sorted(json.loads(path.read_text())["exit_code"] for path in tmp_path.glob("report*.json")) == [1, 2, 3]
    assert [read_run(path).exit_code for path in folders.journals_in(tmp_path)] == [1, 2, 3]
    assert read(tmp_path / "report.json").command == ("second",)


def test_a_users_own_report_json_is_left_alone(tmp_path):
    record = RecordWriter(str(tmp_path), ["job"])
    (tmp_path / "report.json").write_text('{"accuracy": 0.9}')
    path = record.finish(report_of(5))
    assert (tmp_path / "report.json").read_text() == '{"accuracy": 0.9}'
    assert json.loads(Path(path).read_text())["exit_code"] == 5


def test_a_record_that_the_job_deleted_is_written_again(tmp_path):
    record = RecordWriter(str(tmp_path / "out"), ["job"])
    record.note("signal", name="SIGUSR1")
    shutil.rmtree(tmp_path / "out")
    record.note("signal", name="SIGTERM")
    assert record.finish(report_of()) == str(tmp_path / "out" / "report.json")
    assert [entry["name"] for entry in read(tmp_path / "out").of_kind("signal")] == ["SIGUSR1", "SIGTERM"]


def test_a_folder_that_cannot_be_made_raises_and_a_record_to_nowhere_keeps_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        RecordWriter(str(tmp_path / "file" / "record"), ["job"])
    record = RecordWriter.nowhere(["job"])
    record.note("signal", name="SIGTERM")
    record.log(b"text\n")
    assert (record.finish(report_of()), record.folder) == (None, None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs XDG_STATE_HOME")
def test_pruning_keeps_the_newest_the_living_and_all_that_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(folders, "MOST_RUNS", 2)
    live = RecordWriter(None, ["live"])
    for path in Path(live.folder).iterdir():
        os.utime(path, (0, 0))
    annotated = RecordWriter(None, ["annotated"])
    annotated.finish(report_of())
    Path(annotated.folder, "notes.txt").write_text("mine")
    root = Path(live.folder).parent
    (root / "0-mine").mkdir()
    for number in range(6):
        RecordWriter(None, [str(number)]).finish(report_of())

    assert [read_run(path).command[0] for path in sorted(map(str, root.glob("*/*.jsonl")))] == ["live", "3", "4", "5"]
    assert os.listdir(annotated.folder) == ["notes.txt"]
    assert (root / "0-mine").is_dir()
    assert find_job(None).runs[0].command == ("5",)


def test_a_save_is_written_at_once(tmp_path):
    record = RecordWriter(str(tmp_path), ["python"])
    record.note("attempt-started", attempt=1, pid=7)
    record.note("checkpoint", path="/a.pt", bytes=10, seconds=0.5, rank=None)
    assert read(tmp_path).of_kind("checkpoint")
    record.finish(report_of())
