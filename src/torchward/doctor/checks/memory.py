"""Does the job fit in the machine's memory, and in the limits that a cgroup, `ulimit` and the kernel set on it?"""

from torchward.causes import Situation
from torchward.doctor.check import MAY_FAIL, WILL_FAIL, Check, Grade, grade_of, hard_limit_note, worst
from torchward.doctor.facts.job import ASSUMED_MEMORY, TORCH_MEMORY, Job
from torchward.doctor.facts.machine import MachineFacts
from torchward.findings import Fix
from torchward.findings.units import count, format_size
from torchward.host.limits import Limit

TORCH_ADDRESS_SPACE = 500_000_000  # A little less than `import torch` takes with the CPU build of 2.13.

_CUDA_COMMIT = 2_000_000_000  # An estimate of what each process commits on Windows for CUDA's libraries.


def check_memory(job: Job, machine: MachineFacts) -> Check:
    """Report an error only if the job would not fit even with the whole memory and all permitted swap."""
    memory, cgroup, folder, checkpoint = machine.memory, machine.cgroup, machine.checkpoints, machine.checkpoint
    total, swap = memory.total, memory.swap_free
    free = memory.total if memory.available is None else memory.available
    check = Check("memory", f"{format_size(free)} of {format_size(total)} available", "free")
    if cgroup and cgroup.limit is not None and cgroup.limit < total:
        total, free = cgroup.limit, max(0, min(free, cgroup.limit - cgroup.working_set))
        swap = swap if swap is None or cgroup.swap is None else min(swap, cgroup.swap)
        fact = f"{format_size(free)} available under a cgroup's limit of {format_size(total)}"
        check = Check("memory", fact, cgroup.limit_file)
    elif memory.available is None:
        check = Check("memory", f"{format_size(total)} in all", "sysctl hw.memsize")

    in_memory = folder and folder.mount and folder.mount.in_memory
    stored = checkpoint.bytes_to_keep(job.keep or 0) if checkpoint and in_memory else 0
    sure = {"torch": TORCH_MEMORY, "batches": job.stated_loader.bytes, "checkpoints kept in memory": stored}
    ordinary = sure | {
        "torch": ASSUMED_MEMORY,
        "batches": job.assumed_loader.bytes,
        "a checkpoint as it is loaded": checkpoint.largest_file if checkpoint else 0,
    }
    recommended = sum(ordinary.values())
    if swap is not None and sum(sure.values()) > total + swap:  # macOS and Windows grow their swap as it is needed.
        grade, parts, need = WILL_FAIL, sure, f"needs at least {format_size(sum(sure.values()))}"
    elif recommended > free:
        grade, parts, need = MAY_FAIL, ordinary, f"may need {format_size(recommended)}"
    else:
        return check
    return check.with_finding(
        "oom-killed",
        grade,
        f"The job {need} of memory, and {format_size(free)} is available.",
        Situation(job.platforms, needed=total - free + recommended, available=total),
        details=[", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)],
    )


def check_address_space(job: Job, machine: MachineFacts) -> Check:
    """Warn of any `ulimit -v` or `-d` below the machine's memory, and of any `ulimit -v` on a machine with a GPU."""
    tensors, total = job.stated_loader.batch_bytes, machine.memory.total
    if machine.checkpoint and not machine.has_gpu:  # All of a checkpoint file is then held in one process's memory.
        tensors += machine.checkpoint.largest_file
    checks = []
    for flag, limit, at_start in (
        ("-v", machine.address_space, TORCH_ADDRESS_SPACE),
        ("-d", machine.data, TORCH_MEMORY),
    ):
        if limit.soft is None:
            continue
        check = Check("address-space", f"{format_size(limit.soft)} for each process", f"ulimit {flag}")
        if limit.soft < (required := at_start + tensors):
            check = _too_low(check, limit, WILL_FAIL, f"the job needs at least {format_size(required)}", required)
        elif limit.soft < total:
            check = _too_low(check, limit, MAY_FAIL, f"the machine has {format_size(total)}", total)
        elif machine.has_gpu and flag == "-v":
            check = _too_low(check, limit, MAY_FAIL, "CUDA reserves far more than it uses", limit.soft + 1)
        checks.append(check)
    return worst(checks) if checks else Check("address-space", "no limit")


def _too_low(check: Check, limit: Limit, grade: Grade, reason: str, needed: int) -> Check:
    lifted = "unlimited" if limit.hard is None or limit.hard < needed else limit.hard // 1024
    fix = Fix("Lift the limit, in the shell or job script that starts the job.", f"{check.source} {lifted}")
    summary = f"{check.source} refuses memory beyond {check.fact}, though {reason}."
    return check.with_own_fixes("host-oom", grade, summary, [fix], details=hard_limit_note(limit, needed))


def check_commit(job: Job, machine: MachineFacts) -> Check:
    """Check the commit limit of Windows, or of Linux with `vm.overcommit_memory=2`.

    It counts allocated memory even if that is shared or untouched, so each worker counts in full.
    """
    limit, free = machine.memory.commit_limit, machine.memory.commit_free
    if limit is None or free is None:
        return Check("commit", "memory counts only when it is used")
    on_windows = "windows" in job.platforms
    stated, assumed = job.stated_loader, job.assumed_loader
    required = (stated.workers + 1) * TORCH_MEMORY + stated.bytes
    per_process = _CUDA_COMMIT if on_windows and machine.has_gpu else TORCH_MEMORY
    recommended = ASSUMED_MEMORY + (assumed.workers + 1) * per_process + assumed.bytes
    if on_windows and limit > machine.memory.total:
        required = 0  # There is a page file, and Windows may yet grow it.
    backing = "the page file" if on_windows else "swap"
    fact = f"{format_size(free)} of {format_size(limit)} left, in memory and {backing}"
    check = Check("commit", fact, "commit limit" if on_windows else "vm.overcommit_memory=2")
    if (grade := grade_of(free, required=required, recommended=recommended)) is None:
        return check
    loader, verb, needed = (stated, "need", required) if grade == WILL_FAIL else (assumed, "may need", recommended)
    summary = f"The job and {count(loader.workers, 'worker')} {verb} {format_size(needed)} of committed memory."
    situation = Situation(job.platforms, needed=limit - free + recommended, available=limit)
    if on_windows:
        return check.with_finding("pagefile-too-small", grade, summary, situation)
    overcommit = Fix("Let the kernel promise more than it has, as is usual.", "sudo sysctl vm.overcommit_memory=0")
    return check.with_finding("host-oom", grade, summary, situation, fixes=[overcommit])
