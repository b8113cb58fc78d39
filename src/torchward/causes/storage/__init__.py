"""Causes in the file system."""

from torchward.causes import Fix, Situation
from torchward.causes.signs import SHARING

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


def show_limits(situation: Situation) -> Fix:
    if situation.on("windows"):
        return Fix("See whether the drive is full.", "Get-PSDrive -PSProvider FileSystem")
    return Fix(
        "Confirm the cause: check the free space, free inodes, your quota and the file size limit.",
        f"df -h {situation.disk}; df -i {situation.disk}; quota -s; ulimit -f",
    )
