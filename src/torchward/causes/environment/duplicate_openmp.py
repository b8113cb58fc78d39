from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, likely

_NUMPY_VERSION = "python -c 'import numpy; print(numpy.__version__)'"


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("MKL_THREADING_LAYER", "MKL_SERVICE"):
        yield from situation.set_variables("Have MKL use the same runtime as torch.", MKL_THREADING_LAYER="GNU")
        yield Fix("Or import numpy before torch, in the script and in whatever starts it.")
        return
    if situation.says("libiomp5"):
        yield Fix(
            "Install torch, numpy and the other native packages from one source, pip or conda. Usually the second "
            "runtime comes with conda's numpy, so replace that:",
            situation.shell(f'pip install --force-reinstall --no-deps "numpy==$({_NUMPY_VERSION})"'),
        )
    else:
        yield Fix(
            "The wheels of torch, faiss, LightGBM and others each bring a runtime. Install all of those from "
            "conda-forge, where they share one, or use the other package in a separate process."
        )
    yield from situation.set_variables(
        "As a stopgap, let both run. Intel warns that this can crash or give wrong results.",
        KMP_DUPLICATE_LIB_OK="TRUE",
    )


CAUSE = Cause(
    id="duplicate-openmp",
    summary="Two OpenMP runtimes were loaded into one process.",
    explanation="""torch's wheels bring an OpenMP runtime, and so do conda's MKL, faiss, LightGBM and others. Intel's
    and LLVM's runtimes stop the process when they find a second one, and so does MKL when it finds GNU's.""",
    signs=(
        certain(
            "OMP: Error *15: Initializing",
            "MKL_THREADING_LAYER=INTEL is incompatible with",
            "multiple copies of the OpenMP runtime have been linked",
            "but found *omp* already initialized",
            "Set MKL_SERVICE_FORCE_INTEL to force it",
        ),
        likely("OMP: Error *179: Function pthread_mutex_init failed", "OMP: Error *13: Assertion failure at kmp"),
    ),
    fixes=_fixes,
    traits=Trait.BREAKS_PROCESS,
)
