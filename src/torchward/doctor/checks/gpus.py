"""Do other processes already use most of the memory of a visible GPU?"""

from torchward.doctor.check import MAY_FAIL, Check, skipped
from torchward.doctor.facts.machine import MachineFacts
from torchward.findings import Fix
from torchward.findings.units import count, format_size


def check_gpus(machine: MachineFacts) -> Check:
    if not machine.gpus:
        reason = (
            "NVML gave no answer; pip install nvidia-ml-py adds it" if machine.has_gpu else "no NVIDIA driver found"
        )
        return skipped("gpus", reason)
    if not (visible := machine.visible_gpus):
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
    return Check("gpus", fact, "nvidia-smi").with_own_fixes("gpu-oom", MAY_FAIL, summary, fixes)
