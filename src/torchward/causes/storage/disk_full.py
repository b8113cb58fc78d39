from collections.abc import Iterator
from errno import ENOSPC

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import SAVING, Priority, certain, errno, likely, winerror
from torchward.causes.storage import (
    SHARED_MEMORY,
    keep_fewer,
    largest_files,
    move_cache,
    save_from_memory,
    show_limits,
    spill,
)
from torchward.findings.units import format_size

_OTHER_WRITE_FAILURES = ("disk-quota", "file-too-large", "storage-io-error")


def _make_room(situation: Situation) -> Fix:
    """A failed save asks for its whole size, not the few bytes that it lacked, so that there is room to go on."""
    amount = situation.needed or 0
    if situation.capacity and amount > situation.capacity:
        such_as = f", such as that of {situation.elsewhere}" if situation.elsewhere else ""
        size = format_size(situation.capacity)
        return Fix(f"{situation.mount} holds only {size} in all. Enlarge it, or save to a larger disk{such_as}.")
    if (situation.path or "").endswith("/"):  # `needed` is for all the checkpoints that a folder is to hold.
        amount = max(amount - (situation.available or 0), amount // 10)
    free = f"Free at least {format_size(amount)}" if amount else "Free some space"
    if not (situation.mount or situation.path):
        every_disk = "Get-PSDrive -PSProvider FileSystem" if situation.on("windows") else "df -h"
        return Fix(f"{free}. The error names no file, so first see which disk is full.", situation.shell(every_disk))
    free += f" on {situation.mount}" if situation.mount else f" on the disk that holds {situation.path}"
    if situation.kept is not None and situation.kept > 1:
        oldest_first = "ls {checkpoints} | sort LastWriteTime" if situation.on("windows") else "ls -lhtr {checkpoints}"
        return Fix(f"{free}, for example by moving the oldest checkpoints away.", situation.shell(oldest_first))
    return Fix(f"{free}. See what is using it.", largest_files(situation))


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from save_from_memory(situation)
    yield from move_cache(situation, "on a disk with room")
    yield _make_room(situation)
    if situation.says("open file failed") and not situation.on("windows"):
        inodes = situation.shell("df -i {disk}") or situation.shell("df -i")
        yield Fix("The file could not be created. If there is free space, check the inodes.", inodes)
    in_container_layer = situation.mount in (None, "/")
    if situation.on("sagemaker"):
        yield Fix("Raise the estimator's volume_size, and write under /opt/ml or /tmp, which are on that volume.")
    elif situation.on("vertex"):
        yield Fix("Raise the job's boot_disk_size_gb, or write to a bucket under /gcs.")
    elif situation.on("kubernetes") and in_container_layer:
        yield Fix("Write to a PersistentVolume, or raise the container's ephemeral-storage limit.")
    elif situation.on("docker", "compose") and in_container_layer:
        yield Fix("Write to a mounted volume. Old images may be filling Docker's own disk:", "docker system df")
    elif situation.on("colab") and "/drive/" in (situation.path or "/drive/"):
        yield Fix("Empty Google Drive's trash: deleted and overwritten checkpoints count until you do.")
    elif situation.on("kaggle"):
        yield Fix("/kaggle/working has a size limit. Write temporary files to /kaggle/temp.")
    yield from keep_fewer(situation)
    yield from spill(situation)


CAUSE = Cause(
    id="disk-full",
    summary="The disk filled up while a file was being written.",
    explanation="""A write found no free space. When given a path, `torch.save` loses the errno and reports only a
    failed write and then `unexpected pos`. By then it has emptied the old file, so the checkpoint is truncated and the
    next start fails on it. Under `torchward run` the old file is kept. `--spill-dir` and `--wait-for-space` let the
    save succeed, and they apply to `torchward.save` and `Checkpoints` too.""",
    signs=(
        certain(
            errno(28),
            winerror(112),
            winerror(39),
            "kind: StorageFull",
            "There is not enough space on the disk",
            "database or disk is full",
            "Not enough disk space. Needed",
            "ray.exceptions.OutOfDiskError",
            "node was low on resource: ephemeral-storage",
            "ephemeral local storage usage exceeds",
            "Usage of EmptyDir volume * exceeds",
            "tried to use more disk space than is available",
            unless=(*SHARED_MEMORY, "inotify", "watch limit", "semget"),
        ),
        likely(
            "PytorchStreamWriter failed writing file",
            "PytorchStreamWriter failed * file write failed",
            "basic_ios::clear: iostream error",
            "ios_base::badbit set",
            "OSError: # requested and # written",
            "Not enough free space to write # bytes",
            "Not enough free disk space to download",
            "write(): fd # failed with Success",
            "IO failure on output stream",
            or_else=_OTHER_WRITE_FAILURES,
        ),
        likely(
            "iostream error",
            "RuntimeError: Unknown error -1",
            "std::system_error",
            "write(): fd # failed",
            "file write failed",
            during=(SAVING,),
            or_else=_OTHER_WRITE_FAILURES,
        ),
        likely("write(): fd # failed with Input/output error", or_else=("storage-io-error", "disk-quota")),
        likely("No usable temporary directory found", or_else=("read-only-filesystem", "inodes-exhausted")),
        likely("unexpected pos # vs #", or_else=_OTHER_WRITE_FAILURES, priority=Priority.SIDE_EFFECT),
        likely(
            "Unable to * file (file write failed",
            "Wrote fewer bytes than requested",
            "PytorchStreamWriter failed",
            "Failed to write all bytes",
            or_else=_OTHER_WRITE_FAILURES,
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    confirm=show_limits,
    follows=("inodes-exhausted",),
    traits=Trait.FAILED_WRITE | Trait.BREAKS_PROCESS,
    errnos=(ENOSPC,),
    runs_out_of=("disk",),
    inspect="disk",
)
