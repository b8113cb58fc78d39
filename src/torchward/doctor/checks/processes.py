"""Can the job start enough processes and threads for the DataLoader's workers?"""

from torchward.doctor.check import Check, check_count_limit
from torchward.doctor.facts.job import ASSUMED_LOADERS, Job
from torchward.host.tasks import TaskLimit

THREADS_PER_WORKER = 4  # Measured with torch 2.13 on Linux.
_SPARE_THREADS = 32  # For CUDA and other libraries.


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
    return check_count_limit(
        job,
        check,
        "thread-limit",
        "processes and threads",
        limit,
        required=required,
        recommended=recommended,
        used=used,
    )
