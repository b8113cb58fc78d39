"""Does the job fit in the commit limit of Windows, or of Linux with `vm.overcommit_memory=2`?"""

from torchward.causes import Situation
from torchward.doctor.check import WILL_FAIL, Check, grade_of
from torchward.doctor.facts.job import ASSUMED_MEMORY, TORCH_MEMORY, Job
from torchward.findings import Fix
from torchward.findings.units import count, format_size
from torchward.host.memory import Memory

_CUDA_COMMIT = 2_000_000_000  # An estimate of what each process commits on Windows for CUDA's libraries.


def check_commit(job: Job, machine: Memory, *, has_gpu: bool) -> Check:
    """A commit limit counts allocated memory even if it is shared or untouched, so each worker counts in full."""
    if machine.commit_limit is None or machine.commit_free is None:
        return Check("commit", "memory counts only when it is used")
    on_windows = "windows" in job.platforms
    stated, assumed, free = job.stated_loader, job.assumed_loader, machine.commit_free
    required = (stated.workers + 1) * TORCH_MEMORY + stated.bytes
    per_process = _CUDA_COMMIT if on_windows and has_gpu else TORCH_MEMORY
    recommended = ASSUMED_MEMORY + (assumed.workers + 1) * per_process + assumed.bytes
    if on_windows and machine.commit_limit > machine.total:
        required = 0  # There is a page file, and Windows may yet grow it.
    backing = "the page file" if on_windows else "swap"
    fact = f"{format_size(free)} of {format_size(machine.commit_limit)} left, in memory and {backing}"
    check = Check("commit", fact, "commit limit" if on_windows else "vm.overcommit_memory=2")
    if (grade := grade_of(free, required=required, recommended=recommended)) is None:
        return check
    loader, verb, needed = (stated, "need", required) if grade == WILL_FAIL else (assumed, "may need", recommended)
    summary = f"The job and {count(loader.workers, 'worker')} {verb} {format_size(needed)} of committed memory."
    situation = Situation(
        job.platforms, needed=machine.commit_limit - free + recommended, available=machine.commit_limit
    )
    if on_windows:
        return check.with_finding("pagefile-too-small", grade, summary, situation)
    overcommit = Fix("Let the kernel promise more than it has, as is usual.", "sudo sysctl vm.overcommit_memory=0")
    return check.with_finding("host-oom", grade, summary, situation, fixes=[overcommit])
