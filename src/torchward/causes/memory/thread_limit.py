from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import NO_FRAMES, SPAWNING, Priority, certain, errno, likely

_NOT_A_THREAD = ("to lock", "flock", "socket", "recv", "without blocking", "swscale")


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from situation.set_variables(
        "Stop each process from starting a thread for every core.",
        OMP_NUM_THREADS="1",
        OPENBLAS_NUM_THREADS="1",
        MKL_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
    )
    if situation.on("kubernetes"):
        yield Fix("Ask for a higher podPidsLimit on the node.")
    elif situation.on("docker", "compose"):
        yield Fix(
            "Lift the limit on processes in `docker run`, or with `pids_limit: -1` in Compose.", "--pids-limit=-1"
        )
    yield from situation.raise_limit("Raise your limit on processes and threads.", "u", "NPROC")
    yield Fix("Start fewer processes: lower num_workers.")


CAUSE = Cause(
    id="thread-limit",
    summary="The job could not start another thread or process.",
    explanation="""Threads count toward `ulimit -u` and toward a container's limit on processes. Math libraries start
    one thread for each core of the host, in every worker of every rank. A low `ulimit -v` can also leave no room for
    the threads' stacks.""",
    signs=(
        certain(
            "can't start new thread",
            "pthread_create failed",
            "pthread_create() failed",
            "pthread_create has failed",
            "return code from pthread_create() is 11",
            "Thread creation failed",
            "System unable to allocate necessary resources for OMP thread",
            "fork: retry:",
            "Cannot fork",
            "ThreadPoolBuildError",
            "failed to create new OS thread",
            "thread constructor failed",
            "Thread * creation via pthread_create",
            "fork: Resource temporarily unavailable",
            "failed to spawn thread",
            "can't spawn worker thread",
            "fork rejected by pids controller",
            "blas_thread_init: RLIMIT_NPROC",
        ),
        likely(errno(11), given=(SPAWNING, "thread", "system_error", "what():"), unless=_NOT_A_THREAD),
        likely(
            errno(11),
            given=("BlockingIOError", "RuntimeError"),
            during=(NO_FRAMES,),
            unless=_NOT_A_THREAD,
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    traits=Trait.BREAKS_PROCESS,
    inspect="threads",
)
