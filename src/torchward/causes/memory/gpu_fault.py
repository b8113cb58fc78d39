from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, likely
from torchward.causes.situation import resume_by_hand


def _xid(*numbers: int) -> tuple[str, ...]:
    """The driver's lines for these errors, and those of the monitors that pass them on."""
    return tuple(form.format(number) for number in numbers for form in ("NVRM: Xid (*): {},", "CriticalError: Xid={}"))


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("GPU Hang", "amdgpu"):
        yield Fix("Try another release of ROCm and its driver. On AMD's GPUs, a bug in those also hangs the card.")
    if situation.on("slurm"):
        node = situation.job.environment.get("SLURMD_NODENAME") if situation.is_here else None
        command = node and f"#SBATCH --exclude={node}"
        yield Fix("Run the job on other hardware: keep it off the node with sbatch's --exclude.", command)
    else:
        yield Fix("Run the job on another GPU or machine. If there is none, reset the GPU or reboot.")
    if situation.says("NVLink", "nvlink", "NVLINK", "SXid", "): 74,"):
        see = "nvidia-smi nvlink --status; nvidia-smi nvlink --errorcounters"
    else:
        see = "nvidia-smi -q -d ECC,ROW_REMAPPER" if situation.says("ECC") else "sudo dmesg -T | grep -i xid"
    yield Fix("On the failed machine, see which GPU it is, and tell its administrator.", situation.shell(see))
    if situation.says("fallen off the bus", "device handle", "GPU is lost", "): 79,"):
        yield Fix("If the machine is your own, check the card's power supply, cooling and seating.")
    yield from resume_by_hand(situation)


CAUSE = Cause(
    id="gpu-fault",
    summary="A GPU, or its memory, failed.",
    explanation="""The driver found a hardware error: an uncorrectable memory error, a broken link between GPUs, or a
    card that no longer responds. Changing the script does not help, and the error tends to recur on the same GPU.""",
    signs=(
        certain(
            "uncorrectable ECC error encountered",
            "uncorrectable NVLink error detected",
            "cudaErrorECCUncorrectable",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "has fallen off the bus",
            "GPU is lost. Reboot the system",
            "NVLink: fatal error detected",
            "SXid (PCI:*, Fatal,",
            "hipErrorECCNotCorrectable",
            # As nverror.h in NVIDIA's driver numbers them: memory, the PCIe bus, and the GPU's own controllers.
            # Those that a bug in a kernel causes, such as 13, 31 and 43, and corrected errors, are left out.
            *_xid(48, 64, 79, 95, 140, 171, 172, 173),
        ),
        likely(
            "Unable to determine the device handle for GPU",
            "GPU requires reset",
            "RmInitAdapter failed",
            "HW Exception by GPU node*GPU Hang",
            "amdgpu: GPU reset begin",
            "peer GPU memory over nvlink or a hardware error",
            *_xid(62, 94, 119, 120, 143, 158, 167),
            *_xid(74, 136, *range(144, 151), 155),  # NVLink.
            unless=("nonfatal", "non-fatal"),
        ),
    ),
    fixes=_fixes,
    traits=Trait.BREAKS_PROCESS,
)
