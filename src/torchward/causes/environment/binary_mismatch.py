from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("See which installed packages disagree.", "pip check")


CAUSE = Cause(
    id="binary-mismatch",
    summary="Two installed packages were built for different versions of each other.",
    explanation="""A compiled package works only with the versions of torch, CUDA, numpy and the C++ runtime that it was
    built against. Installing or upgrading one of them alone breaks the others.""",
    signs=(certain("operator torchvision::nms does not exist"),),
    fixes=_fixes,
)
