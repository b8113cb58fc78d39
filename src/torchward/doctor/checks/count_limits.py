"""Do the limits on open files, threads and memory maps leave enough for the DataLoader's workers?"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchward.causes import Situation
from torchward.doctor.check import (
    MAY_FAIL,
    Check,
    grade_of,
    hard_limit_note,
    skipped,
)
from torchward.doctor.facts.job import ASSUMED_LOADERS, ASSUMED_TENSORS_PER_BATCH, Job
from torchward.findings.units import count
from torchward.host.limits import Limit

if TYPE_CHECKING:
    from torchward.host.tasks import TaskLimit

# Measured with torch 2.13 on Linux.
FILES_AT_START, FILES_PER_WORKER = 10, 4
THREADS_PER_WORKER = 4
MAPS_AT_START = 300

# Left over for CUDA, other libraries, logs and datasets.
_SPARE_FILES, _SPARE_THREADS, _SPARE_MAPS = 64, 32, 8000


def check_open_files(job: Job, rlimit: Limit) -> Check:
    if rlimit.soft is None:
        return Check("open-files", "no limit")
    stated, assumed = job.stated_loader, job.assumed_loader
    required = FILES_AT_START + FILES_PER_WORKER * stated.workers
    # On macOS batches travel by name, and hold no descriptor.
    tensors = 0 if "macos" in job.platforms else assumed.batches * ASSUMED_TENSORS_PER_BATCH
    recommended = _SPARE_FILES + ASSUMED_LOADERS * FILES_PER_WORKER * assumed.workers + tensors
    raisable = "" if rlimit.hard in (None, rlimit.soft) else f", which can be raised to {rlimit.hard:,}"
    check = Check("open-files", f"{rlimit.soft:,} for each process{raisable}", "ulimit -n")
    return _grade(job, check, "fd-exhausted", "open files", required, recommended, rlimit.soft, hard=rlimit.hard)


def check_processes(job: Job, tasks: TaskLimit | None, cpus: int) -> Check:
    if tasks is None:
        return Check("processes", "no limit")
    limit, used = tasks.limit, tasks.used
    required = 1 + THREADS_PER_WORKER * job.stated_loader.workers
    # OpenMP and the BLAS library each start a thread for every core.
    recommended = _SPARE_THREADS + 2 * cpus + ASSUMED_LOADERS * THREADS_PER_WORKER * job.assumed_loader.workers
    check = Check("processes", f"{used:,} of {limit:,} processes and threads in use", tasks.source)
    if "macos" in job.platforms:  # macOS limits processes only, not threads.
        required, recommended = 1 + job.stated_loader.workers, 1 + ASSUMED_LOADERS * job.assumed_loader.workers
    return _grade(job, check, "thread-limit", "processes and threads", required, recommended, limit, used=used)


def check_memory_maps(job: Job, limit: int | None) -> Check:
    """Each tensor that a worker sends takes one memory map."""
    if limit is None:
        return skipped("memory-maps", "only Linux limits them")
    recommended = _SPARE_MAPS + job.assumed_loader.batches * ASSUMED_TENSORS_PER_BATCH
    check = Check("memory-maps", f"{limit:,} for each process", "sysctl vm.max_map_count")
    return _grade(job, check, "mmap-limit", "memory maps", MAPS_AT_START, recommended, limit)


def _grade(
    job: Job,
    check: Check,
    cause: str,
    things: str,
    required: int,
    recommended: int,
    limit: int,
    *,
    used: int = 0,
    hard: int | None = None,
) -> Check:
    """Add a finding to `check` if a limit on `things`, such as open files, leaves too few for the workers."""
    free = max(0, limit - used)
    if (grade := grade_of(free, required=required, recommended=recommended)) is None:
        return check
    if grade == MAY_FAIL:
        need = f"With {count(job.assumed_loader.workers, 'worker')}, a job may need {recommended:,}"
    else:
        need = f"With {count(job.stated_loader.workers, 'worker')}, the job needs at least {required:,}"
    details = hard_limit_note(Limit(limit, hard), recommended)
    situation = Situation(job.platforms, needed=used + recommended, available=limit, hard_limit_too_low=bool(details))
    return check.with_finding(cause, grade, f"{need} {things}, and it can have {free:,}.", situation, details=details)
