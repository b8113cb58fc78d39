from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import LOADING, certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix(
        "Load onto the CPU, and move the model afterwards.",
        f'torch.load({situation.path_in_python}, map_location="cpu")',
    )
    if situation.on("colab", "kaggle"):
        yield Fix("If you meant to use a GPU, choose one in the notebook's runtime settings.")
    elif situation.on("slurm"):
        yield Fix("If you meant to use a GPU, ask for one.", "#SBATCH --gpus=1")
    elif situation.on("docker"):
        yield Fix("If you meant to use a GPU, give `docker run` this option.", "--gpus all")
    elif not situation.on("macos"):
        yield Fix("If you meant to use a GPU, see why torch finds none.", situation.shell("torchward doctor"))


CAUSE = Cause(
    id="device-unavailable",
    summary="The checkpoint's tensors were saved on a device that this machine does not have.",
    explanation="""Each tensor records the device that it was saved from, and `torch.load` restores it to that device
    unless you pass `map_location`. The file itself is intact.""",
    signs=(
        certain(
            "Attempting to deserialize object on",
            "don't know how to restore data location",
            "Storage device not recognized",
            "torch.load with map_location * to map your storages",
        ),
        likely(
            "invalid device ordinal",
            "Torch not compiled with CUDA enabled",
            "Found no NVIDIA driver",
            "No CUDA GPUs are available",
            "CUDA driver version is insufficient",
            "no CUDA-capable device is detected",
            "with arguments from the * backend",
            "PyTorch is not linked with support for",
            "has no attribute '_cuda_",
            during=(LOADING,),
        ),
    ),
    fixes=_fixes,
    load_caveat="may need map_location",
)
