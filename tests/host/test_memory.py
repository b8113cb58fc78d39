import psutil

from tests.host.trees import write_tree
from torchward.host.memory import Memory, machine_memory, machine_oom_kills

MEMINFO = """\
MemTotal:        8000 kB
MemAvailable:    6000 kB
SwapFree:        1000 kB
CommitLimit:     5000 kB
Committed_AS:    4500 kB
HugePages_Total:    0"""


def test_the_commit_limit_counts_only_under_strict_overcommit(tmp_path):
    root = write_tree(tmp_path, {"proc/meminfo": MEMINFO, "proc/sys/vm/overcommit_memory": 0})
    assert machine_memory(root) == Memory(8000 << 10, 6000 << 10, 1000 << 10)
    write_tree(tmp_path, {"proc/sys/vm/overcommit_memory": 2})
    assert machine_memory(root) == Memory(8000 << 10, 6000 << 10, 1000 << 10, 5000 << 10, 500 << 10)


def test_this_machines_total_agrees_with_psutil():
    assert machine_memory().total == psutil.virtual_memory().total


def test_an_old_kernels_kill_count_is_unknown_and_not_zero(tmp_path):
    assert machine_oom_kills(write_tree(tmp_path, {"proc/vmstat": "pgfault 1"})) is None
    assert machine_oom_kills(write_tree(tmp_path, {"proc/vmstat": "pgfault 1\noom_kill 3"})) == 3
