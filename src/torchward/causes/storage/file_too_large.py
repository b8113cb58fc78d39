from collections.abc import Iterator
from errno import EFBIG

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, errno, signal, winerror
from torchward.causes.storage import save_from_memory


def _fixes(situation: Situation) -> Iterator[Fix]:
    limit = situation.job.limits.get("FSIZE")
    is_limited = limit is not None or situation.available is not None
    if is_limited or not situation.is_here:
        yield from situation.raise_limit("Lift the file size limit, which `ulimit -f` sets.", "f", "FSIZE")
        if situation.hard_limit_too_low or (limit and limit[1] is not None):
            yield Fix("Start from a shell that has no hard `ulimit -f`, or remove `fsize` from limits.conf.")
        if situation.on("slurm"):
            yield Fix("Keep the login node's limits out of the job.", "#SBATCH --propagate=NONE")
    if not is_limited or situation.on("windows"):
        yield from save_from_memory(situation)
        yield Fix("If the disk is FAT32, which limits files to 4 GiB, save to another disk or in several shards.")


CAUSE = Cause(
    id="file-too-large",
    summary="A file grew past the largest size that this process or file system allows.",
    explanation="""Either `ulimit -f` limits each file that the process writes, or the file system has its own limit: 4
    GiB on FAT32, and a configured size on some network and FUSE mounts. The disk need not be full.""",
    signs=(certain(errno(27), winerror(223), signal("XFSZ"), "kind: FileTooLarge"),),
    fixes=_fixes,
    traits=Trait.FAILED_WRITE | Trait.BREAKS_PROCESS,
    errnos=(EFBIG,),
    inspect="disk",
)
