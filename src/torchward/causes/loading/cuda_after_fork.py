from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import FORKED, IN_WORKER, NO_FRAMES, certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Keep the dataset and collate_fn on the CPU, and move each batch to the GPU in the training loop.")
    yield Fix("If the children do need the GPU, spawn them.", 'torch.multiprocessing.set_start_method("spawn")')
    if situation.on("notebook", "colab", "kaggle"):
        yield Fix("Restart the kernel, and do not use the GPU before the cell that launches the processes.")


CAUSE = Cause(
    id="cuda-after-fork",
    summary="A forked process tried to use the GPU after its parent had.",
    explanation="""CUDA's state does not survive a fork. Once the parent process has used the GPU, even just to check
    that there is one, its forked children cannot use it. On Linux, DataLoader workers are forked by default.""",
    signs=(
        certain(
            "Cannot re-initialize * in forked subprocess",
            "To use CUDA with multiprocessing, you must use",
            "Lightning can't create new processes if CUDA is already initialized",
            "CUDA has been initialized before the notebook_launcher",
        ),
        likely(
            "CUDA error: initialization error",
            "error (3) : initialization error",
            "cudaErrorInitializationError",
            "CUDA_ERROR_NOT_INITIALIZED",
            "CUDA driver initialization failed",
            during=(FORKED, IN_WORKER),
        ),
        likely(
            "CUDA error: initialization error",
            "error (3) : initialization error",
            "error=3 : initialization error",
            during=(NO_FRAMES,),
        ),
    ),
    fixes=_fixes,
    traits=Trait.FORK_HAZARD,
)
