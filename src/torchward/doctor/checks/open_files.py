"""Does `ulimit -n` allow enough file descriptors for the DataLoader?"""

from torchward.doctor.check import Check, check_count_limit
from torchward.doctor.facts.job import ASSUMED_LOADERS, ASSUMED_TENSORS_PER_BATCH, Job
from torchward.host.limits import Limit

FILES_AT_START, FILES_PER_WORKER = 10, 4  # Measured with torch 2.13 on Linux.
_SPARE_FILES = 64  # For CUDA, logs and datasets.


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
    return check_count_limit(
        job,
        check,
        "fd-exhausted",
        "open files",
        rlimit.soft,
        required=required,
        recommended=recommended,
        hard=rlimit.hard,
    )
