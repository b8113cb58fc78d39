from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.loading import WITHOUT_WORKERS
from torchward.causes.signs import IN_WORKER, STOPPING_WORKERS, Priority, certain, errno, in_frames, likely, signal

_RECEIVING = in_frames("while receiving a batch", r"reductions\.py:rebuild_storage")


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield WITHOUT_WORKERS
    if not situation.protects("stacks") and not situation.job.in_notebook:
        yield from situation.set_variables("Make a crash print its Python traceback.", PYTHONFAULTHANDLER="1")
    yield Fix("Open HDF5, LMDB and video files inside each worker, and call cv2.setNumThreads(0) if you use OpenCV.")


CAUSE = Cause(
    id="worker-crash",
    summary="A DataLoader worker died without raising a Python exception.",
    explanation="""Native code in a worker crashed or exited. Typical reasons are an image, audio or video decoder given
    a bad sample, a library built for another CPU, or a file handle shared across a fork. The main process sees only
    that the worker is gone.""",
    signs=(
        certain(
            "Unexpected segmentation fault encountered in worker",
            "Unexpected floating-point exception encountered in worker",
            priority=Priority.SIDE_EFFECT,
        ),
        certain(
            *map(signal, ("SEGV", "ABRT", "ILL", "FPE", "TRAP")), during=(IN_WORKER,), priority=Priority.SIDE_EFFECT
        ),
        likely(
            "DataLoader worker (pid* exited unexpectedly",
            "DataLoader worker (pid* is killed by signal",
            "DataLoader worker exited unexpectedly",
            "Pin memory thread exited unexpectedly",
            unless=(signal("INT"), STOPPING_WORKERS),
            or_else=("oom-killed", "shm-exhausted"),
            priority=Priority.LAST_RESORT,
        ),
        likely(
            "EOFError",
            errno(2),
            errno(104),
            errno(111),
            during=(_RECEIVING,),
            or_else=("oom-killed", "fd-exhausted"),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    confirm=lambda situation: WITHOUT_WORKERS,
    follows=(Trait.FORK_HAZARD, Trait.MEMORY_KILL, "shm-exhausted"),
    restart_helps=True,
    traits=Trait.DEAD_WORKER,
    inspect="shared-memory",
)
