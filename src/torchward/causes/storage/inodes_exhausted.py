from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, likely
from torchward.causes.storage import save_from_memory


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from save_from_memory(situation)
    yield Fix(
        "Find the folders that hold the most files, and delete or archive them.",
        situation.shell("df -i {disk}; du --inodes -x {disk} | sort -n | tail") or situation.shell("df -i"),
    )
    yield Fix("Keep samples in a few large files (tar shards, Parquet, LMDB) rather than one file each.")


CAUSE = Cause(
    id="inodes-exhausted",
    summary="The file system can hold no more files, though it may have free bytes.",
    explanation="""Each file uses one inode, and many file systems have a fixed number of them. When they run out,
    creating a file fails with the same error as on a full disk, although `df -h` shows free space. `df -i` shows the
    inodes.""",
    signs=(
        certain("node was low on resource: inodes", "Directory * index full, reach max htree level"),
        likely("IUse% * 100%", "out of inodes", "no free inodes", "no inodes left"),
    ),
    fixes=_fixes,
    traits=Trait.FAILED_WRITE | Trait.BREAKS_PROCESS,
    looks_like=("disk-full",),
    runs_out_of=("inodes",),
    inspect="disk",
)
