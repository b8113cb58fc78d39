from collections.abc import Iterator
from errno import EDQUOT

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, errno, winerror
from torchward.causes.storage import keep_fewer, move_cache, save_from_memory, spill


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from save_from_memory(situation)
    yield from move_cache(situation, "in scratch or project space")
    if situation.on("colab"):
        yield Fix("Empty Google Drive's trash, or save under /content and copy only the last checkpoint to Drive.")
    elif situation.on("windows"):
        yield Fix("Delete files of yours on the drive, or ask its administrator for a larger quota.")
    else:
        yield Fix(
            "Check your quota of bytes and of files, and delete what you can.",
            situation.shell('quota -s || lfs quota -h -u "$USER" {disk}') or situation.shell("quota -s"),
        )
        if not situation.is_here:
            yield Fix("Keep checkpoints and caches (HF_HOME, TORCH_HOME) in scratch space, not in your home folder.")
    yield from keep_fewer(situation)
    yield from spill(situation)


CAUSE = Cause(
    id="disk-quota",
    summary="Your quota on this file system is used up.",
    explanation="""The disk may have room, but your user, group or project has reached its quota of bytes or files. `df`
    does not show this. On clusters, the usual reason is a model cache in a small home folder.""",
    signs=(
        certain(
            errno(122),
            winerror(1295),
            "FilesystemQuotaExceeded",
            "kind: QuotaExceeded",
            "Drive storage quota has been exceeded",
            "Google Drive quota has been exceeded",
        ),
    ),
    fixes=_fixes,
    traits=Trait.FAILED_WRITE | Trait.BREAKS_PROCESS,
    errnos=(EDQUOT,),
    inspect="disk",
)
