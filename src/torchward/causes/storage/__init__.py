"""Causes in the file system."""

import os
import re
from collections.abc import Iterator

from torchward.causes import Fix, Situation
from torchward.causes.signs import SHARING
from torchward.findings.job import unused_path

SHARED_MEMORY = (
    SHARING,
    "/dev/shm",
    "</torch_",
    "shared memory",
    "shm_open",
    "nccl-shm",
    "include/shm.h",
    "shmutils",
    "/psm_",
)
"""Terms that show that an error is about /dev/shm rather than a disk."""

# The variable that moves each cache or temporary folder, by a pattern for its path. The first that matches counts.
_MOVED_BY = {
    "HF_HOME": r"huggingface/",
    "TORCH_HOME": r"\.cache/torch/",
    "MPLCONFIGDIR": r"\.(?:config|cache)/matplotlib",
    "XDG_CACHE_HOME": r"/\.cache\b",
    "TMPDIR": r"^(?:/var)?/tmp/(?:tmp\w{8}\b|pymp-|pip-|ray/|torchinductor_|torchelastic_)",
}


def show_limits(situation: Situation) -> Fix:
    if situation.on("windows"):
        return Fix("See whether the drive is full.", "Get-PSDrive -PSProvider FileSystem")
    return Fix(
        "Confirm the cause: check the free space, free inodes, your quota and the file size limit.",
        situation.shell("df -h {disk}; df -i {disk}; quota -s; ulimit -f")
        or situation.shell("df -h; df -i; quota -s; ulimit -f"),
    )


def largest_files(situation: Situation) -> str | None:
    """Return the command that shows what fills the disk."""
    if situation.on("windows"):
        return situation.shell("Get-ChildItem {disk} -Recurse | Sort-Object Length | Select-Object -Last 10")
    return situation.shell("df -h {disk}; du -ahx {disk} 2>/dev/null | sort -h | tail")


def cache_variable(situation: Situation) -> str | None:
    """Return the environment variable that moves the failed path, if that is in a cache or a temporary folder."""
    if situation.says("No usable temporary directory"):
        return "TMPDIR"
    if situation.says("when trying to write in your cache folder"):
        return "HF_HOME"
    path = (situation.path or "").replace("\\", "/")
    return next((name for name, pattern in _MOVED_BY.items() if re.search(pattern, f"{path}/")), None)


def move_cache(situation: Situation, where: str, folder: str | None = None) -> Iterator[Fix]:
    """If the path is in a cache, yield how to move that. `where` describes the place, and `folder` is such a place."""
    if name := cache_variable(situation):
        what = "temporary files" if name == "TMPDIR" else "this cache"
        text = f"Keep {what} {where}, by setting {name} before the job starts."
        if folder := situation.elsewhere or folder:
            inside = folder if name == "TMPDIR" else os.path.join(folder, name.lower())
            yield from situation.set_variables(text, **{name: inside})
        else:
            yield Fix(text)


def save_from_memory(situation: Situation) -> Iterator[Fix]:
    """In a notebook, yield the step that matters most: what failed to be saved can still be saved."""
    job, folder = situation.job, situation.elsewhere
    if not job.in_notebook or cache_variable(situation):
        return
    what, them = ("Your model is", "it") if job.model else ("Your variables are", "them")
    where = f"to {folder}, which has room" if folder else "once this is fixed"
    name = os.path.splitext(os.path.basename(situation.path or ""))[0] or "model"
    target = folder and unused_path(os.path.join(folder, name), ".pt")
    command = f"torch.save({job.model}.state_dict(), {target!r})" if job.model and target else None
    yield Fix(f"{what} still in memory, so do not restart the kernel. Save {them} {where}.", command)


def keep_fewer(situation: Situation) -> Iterator[Fix]:
    """Yield the advice to keep fewer checkpoints, unless the job is known to have no more than one."""
    if situation.kept is not None and situation.kept > 1:
        yield Fix(f"Have the job keep fewer checkpoints: it has {situation.kept:,} now.")
    elif situation.kept is None and not situation.is_here and not cache_variable(situation):
        yield Fix("If the job keeps all its checkpoints, have it keep only the last few.")


def spill(situation: Situation) -> Iterator[Fix]:
    """Yield the options of `run` that let a save outlast a full disk. They help only the saves that it guards."""
    is_save = situation.needed or situation.raised_in("save") or not (situation.is_here or situation.trace)
    if not is_save or situation.on("notebook") or cache_variable(situation) or situation.uses("--without saves"):
        return
    why = "To put saves that do not fit on another disk"
    if situation.elsewhere:
        yield from situation.add_option(why, "--spill-dir", os.path.join(situation.elsewhere, "spill"))
    elif not situation.is_here and not situation.uses("--spill-dir"):
        yield Fix(f"{why}, give `torchward run` a folder there as --spill-dir.")
    elif situation.under_run and (situation.needed or 0) <= (situation.capacity or situation.needed or 0):
        yield from situation.add_option("To have a save wait while you make room", "--wait-for-space", "2h")
