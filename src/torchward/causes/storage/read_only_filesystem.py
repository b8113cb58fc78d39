from collections.abc import Iterator
from errno import EROFS

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import RAISED, Priority, certain, errno, likely, winerror
from torchward.causes.storage import move_cache, save_from_memory


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield from move_cache(situation, "in a folder that can be written", "/tmp")
    yield from save_from_memory(situation)
    if situation.on("kaggle"):
        yield Fix("/kaggle/input cannot be written. Write to /kaggle/working.")
    elif situation.on("macos"):
        yield Fix("The root of a Mac's disk cannot be written. Use a folder under your home folder.")
    elif situation.on("windows"):
        yield Fix("Write to another drive, or remove this one's write protection.")
    else:
        such_as = f", such as {situation.elsewhere}" if situation.elsewhere else ""
        yield Fix(f"Write to a folder on another mount{such_as}.")
        if situation.on("kubernetes"):
            yield Fix("Or mount a writable volume there, or remove `readOnly: true` from its volumeMount.")
        elif situation.on("docker", "compose"):
            yield Fix("Or mount the folder without `:ro`, and start the container without `--read-only`.")
        yield Fix(
            "If it was writable before, the kernel may have remounted it after a disk error.",
            situation.shell("findmnt -T {disk}; sudo dmesg | tail -30") or situation.shell("sudo dmesg | tail -30"),
        )


CAUSE = Cause(
    id="read-only-filesystem",
    summary="The job tried to write to a file system that is mounted read-only.",
    explanation="""Changing permissions cannot make a read-only mount writable. Container images, dataset mounts and
    serverless home folders are often read-only. Linux also remounts a disk as read-only after it has seen errors on
    it.""",
    signs=(
        certain(errno(30), winerror(19), given=(RAISED, "Errno", "os error", "NCCL")),
        certain("kind: ReadOnlyFilesystem", "Remounting filesystem read-only"),
        likely(errno(30), priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
    traits=Trait.REFUSED_WRITE | Trait.SINGLE_FILE,
    errnos=(EROFS,),
    inspect="folder",
)
