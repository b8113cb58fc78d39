"""Do `ulimit -v` and `ulimit -d` allow the job enough memory?"""

from torchward.causes import Situation
from torchward.doctor.check import MAY_FAIL, WILL_FAIL, Check, Grade, hard_limit_note, worst
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.job import TORCH_MEMORY, Job
from torchward.findings import Fix
from torchward.findings.units import format_size
from torchward.host.limits import Limit
from torchward.host.memory import Memory

TORCH_ADDRESS_SPACE = 500_000_000  # A little less than `import torch` takes with the CPU build of 2.13.


def check_address_space(
    job: Job, address_space: Limit, data: Limit, machine: Memory, checkpoint: CheckpointSize | None, *, has_gpu: bool
) -> Check:
    """Warn of any limit below the machine's memory, and of any `ulimit -v` on a machine with a GPU."""
    # Without a GPU, everything in a checkpoint file is first held in one process's memory.
    tensors = job.stated_loader.batch_bytes + (checkpoint.largest_file if checkpoint and not has_gpu else 0)
    checks = []
    for flag, limit, at_start in (("-v", address_space, TORCH_ADDRESS_SPACE), ("-d", data, TORCH_MEMORY)):
        if limit.soft is None:
            continue
        check = Check("address-space", f"{format_size(limit.soft)} for each process", f"ulimit {flag}")
        required = at_start + tensors
        if limit.soft < required:
            check = _with_finding(
                job, check, limit, WILL_FAIL, f"the job needs at least {format_size(required)}", required
            )
        elif limit.soft < machine.total:
            reason = f"the machine has {format_size(machine.total)}"
            check = _with_finding(job, check, limit, MAY_FAIL, reason, machine.total)
        elif has_gpu and flag == "-v":
            check = _with_finding(job, check, limit, MAY_FAIL, "CUDA reserves far more than it uses", limit.soft + 1)
        checks.append(check)
    return worst(checks) if checks else Check("address-space", "no limit")


def _with_finding(job: Job, check: Check, limit: Limit, grade: Grade, reason: str, needed: int) -> Check:
    lifted = "unlimited" if limit.hard is None or limit.hard < needed else limit.hard // 1024
    return check.with_finding(
        "host-oom",
        grade,
        f"{check.source} refuses memory beyond {check.fact}, though {reason}.",
        Situation(job.platforms),
        details=hard_limit_note(limit, needed),
        fixes=[Fix("Lift the limit, in the shell or job script that starts the job.", f"{check.source} {lifted}")],
        catalogue_fixes=False,
    )
