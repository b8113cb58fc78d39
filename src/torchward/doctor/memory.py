"""Will the job fit in the memory that it is allowed, on the host and on its GPUs?"""

from collections.abc import Sequence

from torchward.causes import Situation
from torchward.doctor.check import MAY_FAIL, WILL_FAIL, Check, Grade, grade_of, hard_limit_note, skipped, worst
from torchward.doctor.folder import Folder
from torchward.doctor.footprint import Footprint
from torchward.doctor.job import Job
from torchward.findings import Fix
from torchward.findings.units import count, format_size
from torchward.host.cgroups import CgroupMemory
from torchward.host.gpus import Gpu
from torchward.host.limits import Limit
from torchward.host.memory import Memory

# The least that `import torch` takes, a little under what the CPU build of 2.13 was seen to.
TORCH_MEMORY = 150_000_000
TORCH_ADDRESS_SPACE = 500_000_000
# Estimates: a small job's main process, and what each process commits on Windows for a CUDA build's libraries.
_ORDINARY_JOB = 1_000_000_000
_CUDA_COMMIT = 2_000_000_000


def check_memory(
    job: Job, machine: Memory, cgroup: CgroupMemory | None, folder: Folder | None, footprint: Footprint | None
) -> Check:
    """An error only if the job would not fit with all else gone, and with all the swap that it may use."""
    total, swap = machine.total, machine.swap_free
    free = machine.total if machine.available is None else machine.available
    check = Check("memory", f"{format_size(free)} of {format_size(total)} available", "free")
    if cgroup and cgroup.limit is not None and cgroup.limit < total:
        total, free = cgroup.limit, max(0, min(free, cgroup.limit - cgroup.working_set))
        swap = swap if swap is None or cgroup.swap is None else min(swap, cgroup.swap)
        fact = f"{format_size(free)} available under a cgroup's limit of {format_size(total)}"
        check = Check("memory", fact, cgroup.limit_file)
    elif machine.available is None:
        check = Check("memory", f"{format_size(total)} in all", "sysctl hw.memsize")

    in_memory = folder and folder.mount and folder.mount.in_memory
    stored = footprint.bytes_to_keep(job.keep or 0) if footprint and in_memory else 0
    sure = {"torch": TORCH_MEMORY, "batches": job.stated_loader.bytes, "checkpoints kept in memory": stored}
    ordinary = sure | {
        "torch": _ORDINARY_JOB,
        "batches": job.assumed_loader.bytes,
        "a checkpoint as it is loaded": footprint.largest_file if footprint else 0,
    }
    ample = sum(ordinary.values())
    if swap is not None and sum(sure.values()) > total + swap:  # macOS and Windows grow their swap as it is needed.
        grade, parts, need = WILL_FAIL, sure, f"needs at least {format_size(sum(sure.values()))}"
    elif ample > free:
        grade, parts, need = MAY_FAIL, ordinary, f"may need {format_size(ample)}"
    else:
        return check
    return check.finds(
        "oom-killed",
        grade,
        f"The job {need} of memory, and {format_size(free)} is available.",
        Situation(job.platforms, needed=total - free + ample, available=total),
        details=[", ".join(f"{format_size(size)} for {name}" for name, size in parts.items() if size)],
    )


def check_address_space(
    job: Job, address_space: Limit, data: Limit, machine: Memory, footprint: Footprint | None, *, has_gpu: bool
) -> Check:
    """A limit below the machine's memory is always worth a word, and so is any on the address space beside a GPU."""
    # Without a GPU, all that one file saves is first in one process's memory.
    tensors = job.stated_loader.batch_bytes + (footprint.largest_file if footprint and not has_gpu else 0)
    checks = []
    for flag, limit, at_start in (("-v", address_space, TORCH_ADDRESS_SPACE), ("-d", data, TORCH_MEMORY)):
        if limit.soft is None:
            continue
        check = Check("address-space", f"{format_size(limit.soft)} for each process", f"ulimit {flag}")
        least = at_start + tensors
        if limit.soft < least:
            check = _refused(job, check, limit, WILL_FAIL, f"the job needs at least {format_size(least)}", least)
        elif limit.soft < machine.total:
            reason = f"the machine has {format_size(machine.total)}"
            check = _refused(job, check, limit, MAY_FAIL, reason, machine.total)
        elif has_gpu and flag == "-v":
            check = _refused(job, check, limit, MAY_FAIL, "CUDA reserves far more than it uses", limit.soft + 1)
        checks.append(check)
    return worst(checks) if checks else Check("address-space", "no limit")


def _refused(job: Job, check: Check, limit: Limit, grade: Grade, reason: str, needed: int) -> Check:
    lifted = "unlimited" if limit.hard is None or limit.hard < needed else limit.hard // 1024
    return check.finds(
        "host-oom",
        grade,
        f"{check.source} refuses memory beyond {check.fact}, though {reason}.",
        Situation(job.platforms),
        details=hard_limit_note(limit, needed),
        fixes=[Fix("Lift the limit, in the shell or job script that starts the job.", f"{check.source} {lifted}")],
        catalogue_fixes=False,
    )


def check_commit(job: Job, machine: Memory, *, has_gpu: bool) -> Check:
    """Where memory is promised rather than used, each worker counts in full."""
    if machine.commit_limit is None or machine.commit_free is None:
        return Check("commit", "memory counts only when it is used")
    on_windows = "windows" in job.platforms
    stated, assumed, free = job.stated_loader, job.assumed_loader, machine.commit_free
    least = (stated.workers + 1) * TORCH_MEMORY + stated.bytes
    per_process = _CUDA_COMMIT if on_windows and has_gpu else TORCH_MEMORY
    ample = _ORDINARY_JOB + (assumed.workers + 1) * per_process + assumed.bytes
    if on_windows and machine.commit_limit > machine.total:
        least = 0  # There is a page file, and Windows may yet grow it.
    backing = "the page file" if on_windows else "swap"
    fact = f"{format_size(free)} of {format_size(machine.commit_limit)} left, in memory and {backing}"
    check = Check("commit", fact, "commit limit" if on_windows else "vm.overcommit_memory=2")
    if (grade := grade_of(free, least=least, ample=ample)) is None:
        return check
    loader, verb, needed = (stated, "need", least) if grade == WILL_FAIL else (assumed, "may need", ample)
    summary = f"The job and {count(loader.workers, 'worker')} {verb} {format_size(needed)} of committed memory."
    situation = Situation(job.platforms, needed=machine.commit_limit - free + ample, available=machine.commit_limit)
    if on_windows:
        return check.finds("pagefile-too-small", grade, summary, situation)
    overcommit = Fix("Let the kernel promise more than it has, as is usual.", "sudo sysctl vm.overcommit_memory=0")
    return check.finds("host-oom", grade, summary, situation, fixes=[overcommit])


def check_gpus(job: Job, gpus: Sequence[Gpu], visible: Sequence[Gpu], *, has_gpu: bool) -> Check:
    if not gpus:
        reason = "NVML gave no answer; pip install nvidia-ml-py adds it" if has_gpu else "no NVIDIA driver found"
        return skipped("gpus", reason)
    if not visible:
        return skipped("gpus", "CUDA_VISIBLE_DEVICES names no whole GPU")
    busy = [gpu for gpu in visible if gpu.used > gpu.total / 2]
    if not busy:
        names = ", ".join(dict.fromkeys(gpu.name for gpu in visible))
        least_free = format_size(min(gpu.total - gpu.used for gpu in visible))
        return Check("gpus", f"{count(len(visible), 'GPU')} ({names}), each with {least_free} free or more")
    fixes = [Fix("See which processes hold it. One may be a dead job's leftover rank.", "nvidia-smi")]
    if idle := [gpu.uuid for gpu in visible if gpu not in busy]:  # CUDA may number the GPUs in another order than NVML.
        fixes.insert(0, Fix("Use the GPUs that are free.", f"export CUDA_VISIBLE_DEVICES={','.join(idle)}"))
    fact = "; ".join(
        f"GPU {gpu.index} has {format_size(gpu.total - gpu.used)} of {format_size(gpu.total)} free" for gpu in busy
    )
    summary = f"Other processes hold most of the memory of GPU {', '.join(str(gpu.index) for gpu in busy)}."
    check = Check("gpus", fact, "nvidia-smi")
    return check.finds("gpu-oom", MAY_FAIL, summary, Situation(job.platforms), fixes=fixes, catalogue_fixes=False)
