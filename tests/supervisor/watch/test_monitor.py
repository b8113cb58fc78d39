"""The monitor on real processes, real limits and real small disks."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from tests.support.processes import TORCHWARD, torchward
from torchward.record.reading.reader import find_journal, read_run
from torchward.record.writer import RecordWriter
from torchward.supervisor.watch import disks, pace
from torchward.supervisor.watch.forecasts import Forecaster
from torchward.supervisor.watch.monitor import Monitor
from torchward.supervisor.watch.pace import Pace
from torchward.supervisor.watch.processes import ProcessSampler
from torchward.supervisor.watch.sampler import Sampler

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

SAVER = """
import glob, json, os, sys, time, torch
folder, keep = sys.argv[1], int(sys.argv[2])

def sampled(least):
    lines = [line for path in glob.glob("record/*.jsonl") for line in open(path) if line.endswith("\\n")]
    return any(json.loads(line).get("gauges", {}).get(f"disk:{folder}", [0])[0] >= least for line in lines)

for number in range(1, 12):
    print("saving", number, file=sys.stderr, flush=True)
    torch.save(torch.zeros(250_000), f"{folder}/model_{number}.pt")
    if number > keep:
        os.remove(f"{folder}/model_{number - keep}.pt")
    while number <= min(keep, 4) and not sampled(number * 1_000_000):  # Real steps are long beside a look at the disk.
        time.sleep(0.1)
    while number == 5 < keep and not os.path.exists("notified"):
        time.sleep(0.1)
"""

LEAKER = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))
files = []
for _ in sys.stdin:
    files += [open(os.devnull) for _ in range(10)]
    print(flush=True)
"""

FORKER = """
import os, sys
data = bytearray(b"x") * 200_000_000
for _ in range(64):
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
print(flush=True)
sys.stdin.read()
"""


def run_saver(mounts, tmp_path, keep):
    mounts.tmpfs(tmp_path / "data", "size=7500k")
    options = ["--record", tmp_path / "record", "--notify", f"cat >> {tmp_path}/notified"]
    job = [sys.executable, "-c", SAVER, tmp_path / "data", keep]
    return mounts.run(*TORCHWARD, "run", *options, "--", *job, cwd=tmp_path)


def test_a_job_that_fills_a_tmpfs_is_warned_once_at_least_two_saves_ahead(mounts, tmp_path):
    done = run_saver(mounts, tmp_path, keep=100)
    before, after = done.stderr.split(f"At this rate {tmp_path}/data is full after")
    assert done.returncode == 1
    assert "saving 6" in after and "saving 8" in after and "saving 9" not in after
    assert "saving 4" in before
    first_notice = json.JSONDecoder().raw_decode((tmp_path / "notified").read_text())[0]
    assert [(f["cause"], f["severity"]) for f in first_notice["findings"]] == [("disk-full", "warning")]


def test_a_job_that_rotates_its_checkpoints_on_the_same_tmpfs_is_not_warned(mounts, tmp_path):
    done = run_saver(mounts, tmp_path, keep=3)
    assert done.returncode == 0
    assert "At this rate" not in done.stderr
    samples = read_run(find_journal(str(tmp_path / "record"))).of_kind("sample")
    assert max(sample["gauges"].get(f"disk:{tmp_path}/data", [0])[0] for sample in samples) > 3_000_000


def test_a_job_that_leaks_descriptors_is_warned_once_before_it_runs_out():
    forecaster, warnings = Forecaster(), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", LEAKER], **pipes) as job:
        for second in range(38):
            job.stdin.write(b"\n")
            assert job.stdout.readline()
            warnings += forecaster.from_sample(replace(Sampler(job.pid, "/").sample({}), time=second))
    [warning] = [warning for warning in warnings if warning.cause == "fd-exhausted"]
    assert f"(pid {job.pid}) can open no more files in about" in warning.summary


def test_a_kill_9_with_memory_ample_is_not_called_oom_killed(tmp_path):
    done = torchward("run", "--record", tmp_path, "--", "sh", "-c", "sleep 2; kill -9 $$")
    assert done.returncode == 137
    assert "oom-killed" not in [f["cause"] for f in json.loads((tmp_path / "report.json").read_text())["findings"]]


def test_64_forked_workers_are_all_found_and_their_shared_memory_counts_once(monkeypatch):
    monkeypatch.setattr(Pace, "allows", lambda self: True)
    with subprocess.Popen([sys.executable, "-c", FORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        tree = ProcessSampler(job.pid)
        at_first = tree.read()
        tree.measure_sharing()
        measured = tree.read()
    assert len(at_first) == len(measured) == 65
    for processes in (at_first, measured):
        assert 200e6 < sum(process.own for process in processes) < 400e6


def test_work_keeps_to_its_share_of_a_core_whatever_it_costs(monkeypatch):
    clock = {"wall": 0.0, "processor": 0.0}
    fake = type("time", (), {"monotonic": lambda: clock["wall"], "thread_time": lambda: clock["processor"]})
    monkeypatch.setattr(pace, "time", fake)
    budget = Pace(0.004)
    while clock["wall"] < 3600:
        clock["wall"] += 0.2
        if budget.allows():
            with budget.charging():
                clock["processor"] += 0.05
    assert clock["processor"] / clock["wall"] == pytest.approx(0.004, rel=0.02)


def test_a_file_server_that_never_answers_does_not_hold_the_caller(monkeypatch):
    asked, answer = threading.Event(), threading.Event()
    monkeypatch.setattr(disks, "space_at", lambda path: (asked.set(), answer.wait()))
    monitor = Monitor(RecordWriter.nowhere([]), None)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as job:
        monitor.watch(job.pid)
        assert monitor.sample() == []
        assert asked.wait(60)
        assert monitor.sample() == []
    assert monitor.memory_facts().kill is None
    answer.set()


def test_a_job_that_is_already_gone_and_saves_to_nowhere_raises_nothing(tmp_path):
    job = subprocess.Popen(["true"])
    job.wait()
    record = RecordWriter(str(tmp_path), ["true"])
    monitor = Monitor(record, "s3://bucket/run")
    monitor.watch(job.pid)
    for path in ("s3://bucket/run/1.pt", "/no/such\0folder/1.pt", None):
        monitor.saved(path, 10, 0.1)
    while not (samples := read_run(find_journal(str(tmp_path))).of_kind("sample")):
        assert monitor.sample() == []
        time.sleep(0.05)
    assert "machine-memory" in samples[0]["gauges"]
    assert "job-memory" not in samples[0]["gauges"]
