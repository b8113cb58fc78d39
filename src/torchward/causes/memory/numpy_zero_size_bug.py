import math
import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import certain


def _details(situation: Situation) -> Iterator[str]:
    if found := re.search(r"shape \(([\d, ]{1,100})\) and data type [a-z]+(\d{0,3})", situation.message):
        items = math.prod(int(length) or 1 for length in re.findall(r"\d+", found[1]))
        size = items * int(found[2] or 8) // 8
        yield f"For the empty shape ({found[1]}), numpy really asked for {size / 2**30:.3g} GiB ({size:,} bytes)."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.offer_upgrade:
        yield Fix(
            "Upgrade to numpy 1.23 or later, which needs Python 3.8.",
            situation.shell('pip install --upgrade "numpy>=1.23"'),
        )
    yield Fix("If you cannot, make the array's other dimensions smaller, or free that much memory.")


CAUSE = Cause(
    id="numpy-zero-size-bug",
    summary="An old numpy tried to allocate a huge block for an empty array.",
    explanation="""Before version 1.23, numpy allocated the product of an array's non-zero dimensions even if another
    dimension was zero (https://github.com/numpy/numpy/issues/16410). When that allocation fails, the error gives the
    array's true size of 0 bytes.""",
    signs=(
        certain(
            "Unable to allocate 0 bytes for an array",
            "Unable to allocate 0. bytes for an array",
            "Unable to allocate array with shape (*, 0)",
        ),
    ),
    fixes=_fixes,
    details=_details,
)
