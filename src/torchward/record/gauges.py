"""The names of the gauges in a sample. For disks and GPUs the name also says which one, as in `disk:/data`."""

from typing import NamedTuple

from torchward.findings.units import format_size

JOB_MEMORY = "job-memory"
CGROUP_MEMORY = "cgroup-memory"
MACHINE_MEMORY = "machine-memory"
ADDRESS_SPACE = "address-space"
GPU = "gpu"
DISK = "disk"
INODES = "inodes"
SHM = "shm"
DESCRIPTORS = "descriptors"

COUNTED = frozenset({INODES, DESCRIPTORS})
"""These gauges are counts. All others are in bytes."""


class Reading(NamedTuple):
    used: int
    limit: int

    @property
    def share(self) -> float:
        return self.used / self.limit if self.limit else 0.0


def split_name(gauge: str) -> tuple[str, str]:
    resource, _, which = gauge.partition(":")
    return resource, which


def format_amount(resource: str, amount: float) -> str:
    return f"{round(amount):,}" if resource in COUNTED else format_size(amount)
