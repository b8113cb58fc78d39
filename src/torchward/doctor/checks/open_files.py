"""Does `ulimit -n` allow enough file descriptors for the DataLoader?"""

from dataclasses import replace

from torchward.doctor.check import Check, check_count_limit, hard_limit_note
from torchward.doctor.facts.job import ASSUMED_LOADERS, ASSUMED_TENSORS_PER_BATCH, Job
from torchward.findings import Fix
from torchward.host.limits import Limit

FILES_AT_START, FILES_PER_WORKER = 10, 4  # Measured with torch 2.13 on Linux.
_USUAL_FILES = 65536
_SPARE_FILES = 64  # For CUDA, logs and datasets.


def check_open_files(job: Job, rlimit: Limit) -> Check:
    if rlimit.soft is None:
        return Check("open-files", "no limit")
    stated, assumed = job.stated_loader, job.assumed_loader
    required = FILES_AT_START + FILES_PER_WORKER * stated.workers
    # On macOS batches travel by name, and hold no descriptor.
    tensors = 0 if "macos" in job.platforms else assumed.batches * ASSUMED_TENSORS_PER_BATCH
    recommended = _SPARE_FILES + ASSUMED_LOADERS * FILES_PER_WORKER * assumed.workers + tensors
    hard = "" if rlimit.hard in (None, rlimit.soft) else f", which can be raised to {rlimit.hard:,}"
    check = Check("open-files", f"{rlimit.soft:,} for each process{hard}", "ulimit -n")
    note = hard_limit_note(rlimit, recommended)
    check = check_count_limit(
        job, check, "fd-exhausted", "open files", rlimit.soft, required=required, recommended=recommended, details=note
    )
    if check.finding is None or not note:
        return check
    as_root = Fix(
        "Raise both limits for this shell.", f"sudo prlimit --pid $$ --nofile={max(recommended, _USUAL_FILES)}"
    )
    fixes = [as_root if "ulimit -Hn" in (fix.command or "") else fix for fix in check.finding.fixes]
    return replace(check, finding=replace(check.finding, fixes=tuple(fixes)))
