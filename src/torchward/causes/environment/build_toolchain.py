from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Install a compiler and Python's headers.", "sudo apt-get install build-essential python3-dev")


CAUSE = Cause(
    id="build-toolchain",
    summary="The job compiles code as it runs, and the compiler or its headers are missing or unsuitable.",
    explanation="""`torch.compile`, Triton and C++ or CUDA extensions need a compiler, Python's headers and often the
    CUDA toolkit on the machine that runs the job. Runtime images leave those out.""",
    signs=(certain("No working C++ compiler found"),),
    fixes=_fixes,
)
