"""The record on the very disk that the job fills."""

import json
import sys

import pytest

from tests.record.runs import DISK_FULL
from tests.support.processes import ROOT
from torchward.record.reading.reader import find_journal, read_run

PRELUDE = """
import contextlib, itertools, os, sys
from dataclasses import replace
from tests.record.runs import DISK_FULL, report_of
from torchward.record.writer import RecordWriter

disk = sys.argv[1]

def fill():
    with contextlib.suppress(OSError), open(f"{disk}/filler", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    with contextlib.suppress(OSError):
        for number in itertools.count():
            open(f"{disk}/{number}", "x").close()

def work(record, events=100):
    for number in range(events):
        record.note("save-failed", path=f"model_{number}.pt", rank=0)
"""


@pytest.fixture
def disk(mounts, tmp_path):
    """Runs a script with a tmpfs of its own, and returns what it printed, and the tmpfs as the test sees it."""

    def run(script):
        seen = mounts.tmpfs(tmp_path / "disk", "size=1m,nr_inodes=16")
        env = {"XDG_STATE_HOME": tmp_path / "state"}
        done = mounts.run(sys.executable, "-c", PRELUDE + script, tmp_path / "disk", env=env, cwd=ROOT)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), seen

    return run


def test_the_report_and_the_last_events_are_written_with_no_byte_and_no_inode_free(disk, tmp_path):
    path, seen = disk("""
record = RecordWriter(f"{disk}/record", ["job"])
fill()
work(record)
record.log(b"last words")
print(record.finish(report_of(1, [DISK_FULL])))
""")
    assert path == f"{tmp_path}/disk/record/report.json"
    assert json.loads((seen / "record/report.json").read_text())["findings"] == [DISK_FULL.to_dict()]
    recorded = read_run(find_journal(str(seen / "record")))
    assert (recorded.findings, recorded.log, len(recorded.of_kind("save-failed"))) == ([DISK_FULL], ["last words"], 100)


def test_a_report_too_large_for_the_reserve_keeps_its_root_cause(disk):
    _, seen = disk("""
record = RecordWriter(f"{disk}/record", ["job"])
fill()
record.finish(report_of(1, [replace(DISK_FULL, evidence=DISK_FULL.evidence * 50)] * 20))
""")
    assert json.loads((seen / "record/report.json").read_text())["findings"][0]["cause"] == "disk-full"
    assert read_run(find_journal(str(seen / "record"))).findings[0].cause == "disk-full"


def test_what_could_not_be_written_follows_once_there_is_room(disk):
    _, seen = disk("""
record = RecordWriter(f"{disk}/record", ["job"])
fill()
work(record)
os.remove(f"{disk}/filler")
work(record, 1)
""")
    assert len(read_run(find_journal(str(seen / "record"))).of_kind("save-failed")) == 101


def test_a_record_whose_disk_was_always_full_moves_to_the_state_folder(disk, tmp_path):
    path, seen = disk("""
os.mkdir(f"{disk}/record")
fill()
record = RecordWriter(f"{disk}/record", ["job"])
work(record)
print(record.finish(report_of(1, [DISK_FULL])))
""")
    assert path.startswith(f"{tmp_path}/state/")
    recorded = read_run(find_journal(path))
    assert (recorded.findings, len(recorded.of_kind("save-failed"))) == ([DISK_FULL], 100)
    assert not list((seen / "record").iterdir())
