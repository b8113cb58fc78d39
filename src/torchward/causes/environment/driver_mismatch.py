from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("See which CUDA version the driver supports.", "nvidia-smi")


CAUSE = Cause(
    id="driver-mismatch",
    summary="The GPU driver does not fit this build of torch, or its own libraries.",
    explanation="""Each CUDA build of torch needs a driver of some minimum version. And after an update of the driver,
    its libraries do not work with the old kernel module until the machine is restarted.""",
    signs=(certain("The NVIDIA driver on your system is too old"),),
    fixes=_fixes,
)
