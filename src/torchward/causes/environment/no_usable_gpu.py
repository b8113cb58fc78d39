from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("See whether the machine shows a GPU.", "nvidia-smi")


CAUSE = Cause(
    id="no-usable-gpu",
    summary="The job asked for a GPU, and torch can use none here.",
    explanation="""This torch was built without GPU support, the machine has no driver, or the job was not given a GPU:
    by the scheduler, by the container runtime or by `CUDA_VISIBLE_DEVICES`.""",
    signs=(certain("Torch not compiled with CUDA enabled"),),
    fixes=_fixes,
    follows=("device-unavailable",),
)
