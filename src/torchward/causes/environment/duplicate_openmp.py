from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Install torch, numpy and scipy from one source, pip or conda, in a new environment.")


CAUSE = Cause(
    id="duplicate-openmp",
    summary="Two OpenMP runtimes were loaded into one process.",
    explanation="""torch's wheels bring an OpenMP runtime, and so do conda's MKL, faiss, LightGBM and others. Intel's
    and LLVM's runtimes stop the process when they find a second one.""",
    signs=(certain("OMP: Error *15: Initializing"),),
    fixes=_fixes,
)
