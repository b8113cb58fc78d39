from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("See where the loader looks.", "ldconfig -p; echo $LD_LIBRARY_PATH")


CAUSE = Cause(
    id="missing-library",
    summary="A shared library that the job needs is not installed, or the loader cannot find it.",
    explanation="""Python found the package, but the system's loader did not find a native library that the package is
    linked to, such as one of CUDA's, or a system library that a slim image leaves out.""",
    signs=(certain("ImportError: lib*cannot open shared object file: No such file", unless=("dlerror",)),),
    fixes=_fixes,
)
