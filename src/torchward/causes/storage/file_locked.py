from collections.abc import Iterator
from errno import EBUSY, ETXTBSY

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import certain, errno, likely, winerror


def _fixes(situation: Situation) -> Iterator[Fix]:
    if "unable to lock" in situation.message.lower():
        yield from situation.set_variables(
            "If no other process writes the file, turn off HDF5's locking.", HDF5_USE_FILE_LOCKING="FALSE"
        )
        yield Fix("Let one process write the HDF5 file, and have the others open it with mode 'r' afterwards.")
    elif situation.says("No locks", "support flock"):
        yield Fix("This mount does not support locks. Keep the file, or the cache that it is in, on a local disk.")
    elif situation.on("windows"):
        yield Fix("Save under a new name. Windows cannot replace a file that is open or mapped, even by this job.")
        yield Fix("Close viewers, and keep the folder out of OneDrive and antivirus scans.")
    else:
        yield Fix("Find the process that holds the file, and close it there.", situation.shell("lsof {file}"))
        yield Fix("If the job has several ranks, let only one write or delete each file.")


CAUSE = Cause(
    id="file-locked",
    summary="A file could not be changed because something else holds it open.",
    explanation="""Windows will not replace a file that is open or memory-mapped, as a loaded safetensors file is. HDF5
    and SQLite lock their files against a second writer, and NFS keeps a deleted file busy while it is open.""",
    signs=(
        certain(winerror(32), winerror(33), winerror(1224), errno(26)),
        certain("unable to lock file", "unable to lock the file", "OperationalError: database is locked"),
        certain("The file lock * could not be acquired", "unable to truncate a file which is already open"),
        certain("file is already open for", "open file failed with error code: 32"),
        likely(errno(16), unless=("CUDA", "NCCL", "/dev/", "rm: cannot remove *.nfs")),
        likely(errno(37), or_else=("storage-io-error",)),
        likely(winerror(5), given=("->",), or_else=("permission-denied",)),
        likely("FileSystem does not appear to support flock", "Timeout: The file lock", "Could not acquire lock"),
    ),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.SINGLE_FILE,
    errnos=(EBUSY, ETXTBSY),
)
