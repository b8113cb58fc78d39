from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix(
        "See which architectures this torch was built for.",
        'python -c "import torch; print(torch.cuda.get_arch_list())"',
    )


CAUSE = Cause(
    id="gpu-unsupported",
    summary="This build has no code for this GPU.",
    explanation="""A build of torch or of an extension holds kernels for a fixed list of GPU architectures. This GPU is
    newer or older than all of them, or lacks a feature that the job asked for.""",
    signs=(certain("no kernel image is available for execution on the device"),),
    fixes=_fixes,
)
