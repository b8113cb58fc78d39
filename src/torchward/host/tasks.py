"""Limits on the number of processes and threads."""

import os
import sys
from dataclasses import dataclass

import psutil

from torchward.host.cgroups import find_cgroup
from torchward.host.limits import rlimit
from torchward.host.procfs import read_number, read_text


@dataclass(frozen=True)
class TaskLimit:
    """`source` is the command or file that shows the limit."""

    source: str
    limit: int
    used: int


def tightest_task_limit(root: str = "/") -> TaskLimit | None:
    """Return whichever of the user's, the cgroup's and the kernel's limits has the least room left."""
    limits = [*_user_limit(), *_kernel_limits(root), *_cgroup_limits(root)]
    return min(limits, key=lambda tasks: max(0, tasks.limit - tasks.used), default=None)


def _user_limit() -> list[TaskLimit]:
    if sys.platform == "win32":
        return []
    if (limit := rlimit("NPROC").soft) is None or os.getuid() == 0:  # The kernel exempts root.
        return []
    processes = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
    threads = [info["num_threads"] or 1 for info in processes if info["uids"] and info["uids"].real == os.getuid()]
    return [TaskLimit("ulimit -u", limit, sum(threads) if sys.platform == "linux" else len(threads))]


def _kernel_limits(root: str) -> list[TaskLimit]:
    # The fourth field is "runnable/existing".
    existing = read_text(root, "proc/loadavg").partition("/")[2].partition(" ")[0]
    limits = ((name, read_number(root, "proc/sys/kernel", name)) for name in ("pid_max", "threads-max"))
    return [TaskLimit(f"sysctl kernel.{name}", limit, int(existing or 0)) for name, limit in limits if limit]


def _cgroup_limits(root: str) -> list[TaskLimit]:
    cgroup = find_cgroup("pids", root=root)
    limits = [
        TaskLimit(os.path.join(folder, "pids.max"), limit, read_number(folder, "pids.current") or 0)
        for folder, limit in (cgroup.numbers("pids.max") if cgroup else {}).items()
    ]
    return sorted(limits, key=lambda tasks: tasks.limit - tasks.used)
