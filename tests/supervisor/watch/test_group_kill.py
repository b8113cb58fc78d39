"""A run that is killed along with its job, under kernel files that the test writes. tests/platforms has real kills."""

import shutil
import time

import pytest

from torchward.diagnosis.rank.cut_off import cut_off_findings
from torchward.record.reading.reader import find_journal, read_run
from torchward.record.writer import RecordWriter
from torchward.supervisor.watch.group_kill import GroupKillWatch

MB = 10**6


class Container:
    """A cgroup of 1000 MB, on a machine that has killed 5 processes so far."""

    def __init__(self, root, whole=1):
        self.root = root
        self.write("proc/meminfo", "MemTotal: 62500000 kB\nSwapFree: 0 kB\n")
        self.write("proc/self/cgroup", "0::/job\n")
        self.write("proc/self/mountinfo", "30 20 0:26 / /cgroup rw - cgroup2 cgroup2 rw\n")
        self.write("proc/sys/kernel/random/boot_id", "first\n")
        self.write("cgroup/job/memory.max", 1000 * MB)
        self.write("cgroup/job/memory.oom.group", whole)
        self.kill(ours=0, others=0)
        self.record = RecordWriter(str(root / "record"), ["python", "train.py"])
        self.watch = GroupKillWatch(self.record, str(root))

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(str(text))

    def use(self, *amounts):
        warnings = []
        for amount in amounts:
            self.write("cgroup/job/memory.current", amount * MB)
            warnings += self.watch.check()
        return warnings

    def kill(self, ours, others=0):
        self.write("cgroup/job/memory.events", f"oom_kill {ours}\n")
        self.write("proc/vmstat", f"oom_kill {5 + ours + others}\n")

    def restart(self):
        (self.root / "cgroup/job").rename(self.root / "cgroup/old")
        shutil.copytree(self.root / "cgroup/old", self.root / "cgroup/job")
        self.write("cgroup/job/memory.events", "oom_kill 0\n")

    def verdict(self):
        run = read_run(find_journal(str(self.root / "record")))
        return [finding.confidence for finding in cut_off_findings(run, str(self.root))]


@pytest.mark.parametrize(
    ("whole", "amounts", "warned_at"),
    [
        (1, [100, 700, 720, 880, 890, 950], ["880 MB"]),
        (1, [850, 860, 870], []),
        (1, [890, 895, 900, 910], ["895 MB"]),
        (0, [100, 950], []),
    ],
)
def test_one_warning_comes_before_a_limit_that_would_take_run_too(tmp_path, whole, amounts, warned_at):
    warnings = Container(tmp_path, whole).use(*amounts)
    assert [warning.summary.partition(": ")[2].partition(" of")[0] for warning in warnings] == warned_at


@pytest.mark.parametrize(
    ("amounts", "ours", "others", "since", "verdict"),
    [
        ([500, 950], 2, 0, "nothing", ["certain"]),
        ([100], 2, 0, "nothing", ["likely"]),
        ([500, 950], 0, 3, "nothing", []),
        ([100], 2, 0, "restart", ["likely"]),
        ([100], 2, 0, "a day", ["possible"]),
        ([500, 950], 2, 0, "a day", ["likely"]),
        ([500, 950], 0, 0, "restart", []),
        ([500, 950], 0, 0, "another node", ["likely"]),
        ([950, 950], 0, 0, "another node", ["possible"]),
        ([100], 0, 0, "another node", []),
    ],
)
def test_the_verdict_on_a_cut_off_run_is_as_sure_as_the_evidence_that_is_left(
    tmp_path, monkeypatch, amounts, ours, others, since, verdict
):
    container = Container(tmp_path)
    container.use(*amounts)
    container.kill(ours, others)
    if since != "nothing":
        container.restart()
    if since == "a day":
        monkeypatch.setattr(time, "time", lambda now=time.time(): now + 86400)  # noqa: B008
    if since == "another node":
        container.write("proc/sys/kernel/random/boot_id", "second\n")
    assert container.verdict() == verdict


def test_a_run_that_had_been_told_to_stop_is_not_said_to_have_run_out_of_memory(tmp_path):
    container = Container(tmp_path)
    container.use(500, 950)
    container.record.note("signal", name="SIGTERM")
    container.write("proc/sys/kernel/random/boot_id", "second\n")
    assert container.verdict() == []
