from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix(
        "Keep the caches on a local disk.",
        "export TRITON_CACHE_DIR=/tmp/$USER/triton TORCHINDUCTOR_CACHE_DIR=/tmp/$USER/inductor",
    )


CAUSE = Cause(
    id="compile-cache",
    summary="A cache of compiled kernels is damaged, or processes raced to write it.",
    explanation="""Triton, Inductor and C++ extensions keep what they compile in a folder that all of a user's jobs
    share. On a network file system, or after a job was killed, one process finds another's unfinished files.""",
    signs=(certain("Stale file handle: */.triton/"),),
    fixes=_fixes,
)
