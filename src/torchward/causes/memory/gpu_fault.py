from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("On that node, see which GPU it is, and tell the machine's administrator.", "nvidia-smi -q -d ECC")
    if situation.on("slurm"):
        yield Fix("Keep the job off that node.", "#SBATCH --exclude=NODE")
    yield Fix("Resume on another GPU, or after a reboot.", f"torchward latest {situation.checkpoints}")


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
        ),
    ),
    fixes=_fixes,
    traits=Trait.BREAKS_PROCESS,
)
