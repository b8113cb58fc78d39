from collections.abc import Iterator
from errno import EMFILE, ENFILE

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import Priority, certain, errno, likely

_USUAL_LIMIT = 65536


def _fixes(situation: Situation) -> Iterator[Fix]:
    limit = max(_USUAL_LIMIT, situation.needed or 0)
    is_raised = situation.protects("shm")  # The guard has raised the soft limit to the hard one.
    hard = situation.job.limits.get("NOFILE", (0, None))[1]
    if situation.on("macos"):
        if not is_raised:
            yield Fix("Raise the limit on descriptors before you start the job.", f"ulimit -n {limit}")
    elif situation.hard_limit_too_low or (is_raised and hard is not None and hard < limit):
        if not situation.on("windows", "notebook"):
            yield Fix("Raise both limits for this shell.", f"sudo prlimit --pid $$ --nofile={limit}")
    elif not is_raised:
        yield from situation.raise_limit("Raise the limit on descriptors before you start the job.", "n", "NOFILE")
    shares_tensors = not situation.trace or situation.raised_in("multiprocessing/", "dataloader.py")
    if shares_tensors and not situation.on("windows", "macos"):
        yield Fix(
            "Have workers share tensors through files instead of descriptors.",
            'torch.multiprocessing.set_sharing_strategy("file_system")',
        )
    yield Fix("Close the files that the job opens, and clone any tensor that you keep from a batch.")
    if situation.on("docker", "compose") and (hard or 0) < limit:
        option = f"ulimits: {{nofile: {limit}}}" if situation.on("compose") else f"--ulimit nofile={limit}"
        yield Fix(
            f"If that is too few, raise the limit in {'Compose' if situation.on('compose') else '`docker run`'}.",
            option,
        )


CAUSE = Cause(
    id="fd-exhausted",
    summary="A process ran out of file descriptors.",
    explanation="""Each tensor that a DataLoader worker sends holds one file descriptor for as long as the tensor
    exists, and the usual limit is 1,024. Batches of many small tensors, or a list that keeps them, soon reach that
    limit.""",
    signs=(
        certain(errno(24), errno(23), "received 0 items of ancdata", "Too many open files"),
        likely("filedescriptor out of range in select", "ValueError: too many fds"),
        likely(
            "unable to open shared memory object * in read-write mode",
            unless=(errno(2), errno(13), errno(28), errno(30), errno(17)),
            or_else=("shm-exhausted",),
            priority=Priority.SIDE_EFFECT,
        ),
    ),
    fixes=_fixes,
    confirm=lambda situation: Fix(
        "Check the descriptor limit and /dev/shm where the job runs.", situation.shell("ulimit -n; df -h /dev/shm")
    ),
    traits=Trait.BREAKS_PROCESS,
    errnos=(EMFILE, ENFILE),
    runs_out_of=("descriptors",),
    inspect="descriptors",
)
