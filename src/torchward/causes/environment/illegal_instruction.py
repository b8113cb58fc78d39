from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Find the library that has them.", "python -X faulthandler train.py")


CAUSE = Cause(
    id="illegal-instruction",
    summary="A library uses instructions that this CPU does not have.",
    explanation="""A compiled package was built for a newer CPU than this one, for example with AVX2 or AVX-512. Virtual
    machines and emulators often hide such instructions, and a cluster's nodes can differ.""",
    signs=(certain("Fatal Python error: Illegal instruction"),),
    fixes=_fixes,
)
