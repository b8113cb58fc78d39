from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain, likely, winerror


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Lower num_workers: each worker loads all of torch's libraries again.")
    yield Fix(
        "Enlarge the paging file, on a drive with room, under Advanced > Virtual memory. Then restart Windows.",
        "SystemPropertiesPerformance.exe",
    )


CAUSE = Cause(
    id="pagefile-too-small",
    summary="Windows reached its commit limit, which is RAM plus the paging file.",
    explanation="""Windows reserves space for all the memory that a process might use. Each worker loads gigabytes of
    CUDA libraries again, and a memory-mapped checkpoint counts in full, so this happens even with RAM to spare.""",
    signs=(
        certain(winerror(1455)),
        likely(
            winerror(1450), "Couldn't open shared file mapping", "Couldn't map view of shared file", unless=("<2>",)
        ),
    ),
    fixes=_fixes,
    inspect="memory",
)
