from collections.abc import Iterator
from errno import EIO, ENOTCONN, ESTALE

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import COMMUNICATING, LOADING, SAMPLING, SAVING, SHARING, certain, errno, likely, winerror
from torchward.causes.storage import save_from_memory

_NOT_STORAGE = (COMMUNICATING, "socket", "NCCL", "gloo", "ibv_", "termios", SHARING, "flock", "to lock")


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from save_from_memory(situation)
    if situation.on("colab"):
        yield Fix("Mount Google Drive again.", 'google.colab.drive.mount("/content/drive", force_remount=True)')
    elif situation.on("windows"):
        yield Fix("Check the drive's cable or network share, then the drive itself.", "chkdsk")
    elif situation.says("Stale"):
        yield Fix("Another machine replaced or deleted the file. Let only one process write it, or give each its own.")
    else:
        yield Fix(
            "Check the mount and the kernel log, and mount it again if it has dropped.",
            situation.shell("df -h {disk}; sudo dmesg | tail -30") or situation.shell("sudo dmesg | tail -30"),
        )
    yield Fix("If it is a network mount, work on a local disk, and copy finished checkpoints to the mount.")
    if not situation.under_run:
        yield Fix(
            "Before you resume from a checkpoint that was being written, verify it with `torchward check`.",
            situation.shell("torchward check {folder}"),
        )


CAUSE = Cause(
    id="storage-io-error",
    summary="The disk or network mount failed while the job was using it.",
    explanation="""The storage itself returned an error: a failing disk, an NFS file that another machine replaced, or a
    Lustre, FUSE or Google Drive mount that disconnected. It is often temporary, but a file that was being written may
    be damaged.""",
    signs=(
        certain(errno(116), errno(117), errno(121), "kind: StaleNetworkFileHandle"),
        certain(errno(107), errno(108), "Communication error on send", unless=_NOT_STORAGE),
        certain(errno(5), unless=(*_NOT_STORAGE, "write(): fd # failed", "av.error", "Error opening")),
        certain("Buffer I/O error on dev", "I/O error, dev * sector", "nfs: server * not responding"),
        certain(winerror(1117), winerror(23), winerror(1392), winerror(433), winerror(483)),
        likely("A Google Drive timeout has occurred", "OperationalError: disk I/O error"),
        likely(
            errno(103),
            errno(112),
            errno(70),
            errno(95),
            errno(38),
            errno(19),
            winerror(59),
            winerror(64),
            winerror(21),
            given=(SAVING, LOADING, SAMPLING, "Error while serializing", "Errno #] *: /"),
            unless=_NOT_STORAGE,
        ),
    ),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.FAILED_WRITE | Trait.BREAKS_PROCESS,
    errnos=(EIO, ENOTCONN, ESTALE),
    inspect="disk",
)
