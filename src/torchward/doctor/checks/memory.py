"""Does the job fit in the machine's memory and in its cgroup's limit?"""

from torchward.causes import Situation
from torchward.doctor.check import MAY_FAIL, WILL_FAIL, Check
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts
from torchward.doctor.facts.job import ASSUMED_MEMORY, TORCH_MEMORY, Job
from torchward.findings.units import format_size
from torchward.host.cgroups import CgroupMemory
from torchward.host.memory import Memory


def check_memory(
    job: Job,
    machine: Memory,
    cgroup: CgroupMemory | None,
    folder: FolderFacts | None,
    checkpoint: CheckpointSize | None,
) -> Check:
    """Report an error only if the job would not fit even with the whole memory and all permitted swap."""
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
