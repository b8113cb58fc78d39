from collections.abc import Iterator
from errno import ENOSPC

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import SAVING, Priority, certain, errno, likely, winerror
from torchward.causes.storage import SHARED_MEMORY, show_limits
from torchward.findings.units import format_size

_OTHER_WRITE_FAILURES = ("disk-quota", "file-too-large", "storage-io-error")


def _fixes(situation: Situation) -> Iterator[Fix]:
    missing = (situation.needed or 0) - (situation.available or 0)
    amount = format_size(missing) if missing > 0 and situation.available is not None else "some space"
    free = f"Free {amount} on {situation.mount or 'that disk'}. See what is using it:"
    if situation.on("windows"):
        yield Fix(free, f"Get-ChildItem {situation.folder} -Recurse | Sort-Object Length | Select-Object -Last 10")
    else:
        yield Fix(free, f"df -h {situation.disk}; du -ahx {situation.folder} | sort -h | tail")
    if "open file failed" in situation.message and not situation.on("windows"):
        yield Fix("The file could not be created. If there is free space, check the inodes.", f"df -i {situation.disk}")
    if any(part in (situation.path or "") for part in (".cache", "huggingface")):
        yield Fix("Move the download caches to a larger disk.", "export HF_HOME=/big/hf TORCH_HOME=/big/torch")
    elif (situation.path or "").startswith("/tmp/"):
        yield Fix("Put temporary files on a larger disk.", "export TMPDIR=/big/tmp")
    if situation.on("kubernetes"):
        yield Fix("Write to a PersistentVolume, or raise the container's ephemeral-storage limit.")
    elif situation.on("docker", "compose"):
        yield Fix("Write to a mounted volume. Old images may be filling Docker's own disk:", "docker system df")
    elif situation.on("colab"):
        yield Fix("Empty Google Drive's trash: deleted and overwritten checkpoints count until you do.")
    elif situation.on("kaggle"):
        yield Fix("/kaggle/working has a size limit. Write temporary files to /kaggle/temp.")
    yield Fix(
        "Keep fewer checkpoints, or name a second disk for saves that do not fit.",
        "torchward run --spill-dir /other/disk -- python train.py",
    )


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
