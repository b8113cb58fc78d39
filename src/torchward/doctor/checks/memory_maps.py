"""Does `vm.max_map_count` allow a memory map for each tensor that workers send?"""

from torchward.doctor.check import Check, check_count_limit, skipped
from torchward.doctor.facts.job import ASSUMED_TENSORS_PER_BATCH, Job

MAPS_AT_START = 300  # Measured with torch 2.13 on Linux.
_SPARE_MAPS = 8000  # For CUDA and other libraries.


def check_memory_maps(job: Job, limit: int | None) -> Check:
    if limit is None:
        return skipped("memory-maps", "only Linux limits them")
    recommended = _SPARE_MAPS + job.assumed_loader.batches * ASSUMED_TENSORS_PER_BATCH
    check = Check("memory-maps", f"{limit:,} for each process", "sysctl vm.max_map_count")
    return check_count_limit(
        job, check, "mmap-limit", "memory maps", limit, required=MAPS_AT_START, recommended=recommended
    )
