from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import LOADING, WARNED, Priority, certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    own_gpu = Fix(
        "Give each rank the GPU with its local rank, before it makes any other CUDA call.",
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
    )
    is_shared = situation.says("Duplicate", "same GPU", "nvalidUsage", "invalid usage", "constrained", "Inconsistent")
    if is_shared:
        yield own_gpu
    if situation.says("num_gpus"):
        yield Fix("Set CUDA_VISIBLE_DEVICES before torch is imported. torch had already counted the GPUs.")
    yield Fix(
        "Start no more ranks on a node than it has GPUs (--nproc-per-node, devices or the parallel size), and use only "
        "indexes below that number. The visible GPUs count from 0, whatever CUDA_VISIBLE_DEVICES lists:",
        situation.shell('python -c "import torch; print(torch.cuda.device_count())"'),
    )
    if situation.on("slurm"):
        yield Fix("Ask for the GPUs with --gpus-per-node. With --gpus-per-task, each task sees only its own, as GPU 0.")
    if not is_shared:
        yield own_gpu


CAUSE = Cause(
    id="rank-gpu-mapping",
    summary="A process asked for a GPU that it cannot see, or two ranks took the same GPU.",
    explanation="""The launcher started more ranks than the node has visible GPUs, the script uses its global rank or a
    fixed number as a GPU's index, or it never chooses a GPU, so that every rank uses GPU 0.""",
    signs=(
        certain("Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
        likely(
            "invalid device ordinal",
            "Invalid device id",
            "is out of range. It must be in [0,",
            "Error: Not enough GPUs",
            "device >= 0 && device < num_gpus",
            "But your machine only has: [0",
            "devices but this machine only has",
            "hipErrorInvalidDevice)",
            "GPU device may be out of range",
            "is larger than the number of available GPUs",
            "exceeds the total number of available GPUs",
            "local rank # is out of bounds",
            "insufficient CUDA devices for DDP",
            "is less than total desired GPUs",
            "less than or equal to the number of visible devices",
            "No slot # specified on host",
            "but backend constrained to cuda",
            "Inconsistent compute device and device_id",
            "Device # is not recognized, available devices are",
            "device_id cuda:# is out of range",
            unless=(WARNED, LOADING, "GetDeviceCount", "available GPUs 0 is"),
        ),
        likely("Invalid CUDA *device*requested", given=("torch.cuda.is_available(): True",)),
        likely("ncclInvalidUsage", "NCCL error * invalid usage", priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
)
