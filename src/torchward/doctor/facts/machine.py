"""Gather every fact that the checks need."""

import os
import shutil
import stat
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from torchward.doctor.facts.checkpoint_size import CheckpointSize, measure_checkpoints
from torchward.doctor.facts.folder import FolderFacts, read_folder
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.write_test import try_writing_in
from torchward.host.cgroups import CgroupMemory, cgroup_memory, find_cgroup
from torchward.host.gpus import Gpu, read_gpus, visible_gpus
from torchward.host.interpreter import Interpreter
from torchward.host.limits import Limit, rlimit
from torchward.host.memory import Memory, machine_memory
from torchward.host.mounts import SHM, nearest_existing
from torchward.host.procfs import read_number
from torchward.host.quota import Quota, read_quotas
from torchward.host.tasks import TaskLimit, tightest_task_limit
from torchward.storage.locations import is_url

MOUNT_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class MachineFacts:
    """A fact is None if this system has no such thing. `checkpoints` is None for a URL."""

    python: Interpreter
    memory: Memory
    temp_dir: FolderFacts
    checkpoints: FolderFacts | None = None
    checkpoint: CheckpointSize | None = None
    quotas: list[Quota] = field(default_factory=list)
    shm: FolderFacts | None = None
    file_size: Limit = field(default_factory=Limit)
    open_files: Limit = field(default_factory=Limit)
    address_space: Limit = field(default_factory=Limit)
    data: Limit = field(default_factory=Limit)
    tasks: TaskLimit | None = None
    memory_maps: int | None = None
    cpus: int = 1
    cgroup: CgroupMemory | None = None
    has_gpu: bool = False
    gpus: list[Gpu] = field(default_factory=list)
    visible_gpus: list[Gpu] = field(default_factory=list)


def gather_facts(job: Job, python: Interpreter) -> MachineFacts:
    """Measure the machine. Raises `OSError` for an invalid path or a file system that does not respond."""
    path = job.checkpoint_dir or "."
    checkpoints = None if is_url(path) else try_writing_with_timeout(path)
    temp_dir = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    cgroup = find_cgroup("memory")
    gpus = read_gpus()
    return MachineFacts(
        python=python,
        memory=machine_memory(),
        temp_dir=try_writing_with_timeout(temp_dir),
        checkpoints=checkpoints,
        checkpoint=measure_checkpoints(job),
        quotas=_quotas(checkpoints) if checkpoints else [],
        shm=try_writing_in(SHM) if sys.platform == "linux" else None,
        file_size=rlimit("FSIZE"),
        open_files=rlimit("NOFILE"),
        address_space=rlimit("AS"),
        data=rlimit("DATA"),
        tasks=tightest_task_limit(),
        memory_maps=read_number("/proc/sys/vm/max_map_count"),
        cpus=len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1,
        cgroup=cgroup_memory(cgroup) if cgroup else None,
        has_gpu=bool(gpus or shutil.which("nvidia-smi")) or os.path.exists("/dev/kfd"),  # /dev/kfd is AMD's.
        gpus=gpus,
        visible_gpus=visible_gpus(gpus, os.environ),
    )


def try_writing_with_timeout(path: str) -> FolderFacts:
    """Read the folder in a daemon thread before writing, because a dead NFS server blocks every call forever."""

    def read() -> None:
        with suppress(OSError):
            read_folder(path)

    thread = threading.Thread(target=read, daemon=True)
    with suppress(RuntimeError):  # No thread can be started. The `processes` check reports that.
        thread.start()
        thread.join(MOUNT_TIMEOUT_SECONDS)
    if thread.is_alive():
        raise TimeoutError(f"{path}: its file system has not answered in {MOUNT_TIMEOUT_SECONDS} seconds")
    return try_writing_in(path)


def _quotas(folder: FolderFacts) -> list[Quota]:
    if sys.platform == "win32" or folder.mount is None:
        return []
    info = os.stat(nearest_existing(folder.path))
    return read_quotas(folder.mount, info.st_gid if info.st_mode & stat.S_ISGID else os.getegid())
