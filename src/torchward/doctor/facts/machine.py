"""Gather every fact that the checks need."""

import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from torchward.doctor.facts.checkpoint_size import CheckpointSize, measure_checkpoints
from torchward.doctor.facts.folder import FolderFacts, read_folder
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.write_test import try_saving_in, try_writing_in
from torchward.host.cgroups import CgroupMemory, cgroup_memory, find_cgroup
from torchward.host.disks.mounts import SHM, Space, nearest_existing
from torchward.host.disks.quota import Quota, read_quotas
from torchward.host.gpus import Gpu, read_gpus, visible_gpus
from torchward.host.interpreter import Interpreter
from torchward.host.limits import Limit, rlimit
from torchward.host.memory import Memory, machine_memory
from torchward.host.procfs import read_number
from torchward.host.tasks import TaskLimit, tightest_task_limit
from torchward.storage.locations import is_url

MOUNT_TIMEOUT_SECONDS = 10

T = TypeVar("T")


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
    unmeasured: dict[str, str] = field(default_factory=dict)
    """The checks whose facts could not be measured, with the reason. Those facts have their defaults."""


def gather_facts(job: Job, python: Interpreter) -> MachineFacts:
    """Measure the machine. Raises `OSError` for an invalid checkpoint folder, or one that does not respond."""
    unmeasured: dict[str, str] = {}

    def probe(measure: Callable[[], T], default: T, *checks: str) -> T:
        try:
            return measure()
        except Exception as error:
            unmeasured.update(dict.fromkeys(checks, f"could not be measured: {type(error).__name__}: {error}"))
            return default

    path = job.checkpoint_dir or "."
    folder = None if is_url(path) else try_writing_with_timeout(path)
    if folder is not None and folder.write_errno is None and folder.blocking_file is None:
        folder = replace(folder, abilities=probe(lambda: try_saving_in(path), None, "saves"))
    temp_dir = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
    unknown_temp_dir = FolderFacts(temp_dir, temp_dir, Space(temp_dir, 0, 0, None, None))
    gpus: list[Gpu] = probe(read_gpus, [], "gpus")
    return MachineFacts(
        python=python,
        memory=probe(machine_memory, Memory(0), "memory", "commit"),
        temp_dir=probe(lambda: try_writing_with_timeout(temp_dir), unknown_temp_dir, "temp-dir"),
        checkpoints=folder,
        checkpoint=probe(lambda: measure_checkpoints(job), None, "space"),
        quotas=probe(lambda: _quotas(folder) if folder else [], [], "quota"),
        shm=probe(lambda: try_writing_in(SHM) if sys.platform == "linux" else None, None, "shared-memory"),
        file_size=probe(lambda: rlimit("FSIZE"), Limit(), "file-size"),
        open_files=probe(lambda: rlimit("NOFILE"), Limit(), "open-files"),
        address_space=probe(lambda: rlimit("AS"), Limit(), "address-space"),
        data=probe(lambda: rlimit("DATA"), Limit(), "address-space"),
        tasks=probe(tightest_task_limit, None, "processes"),
        memory_maps=probe(lambda: read_number("/proc/sys/vm/max_map_count"), None, "memory-maps"),
        cpus=probe(_usable_cpus, 1, "processes"),
        cgroup=probe(_own_cgroup, None, "memory"),
        has_gpu=bool(gpus or shutil.which("nvidia-smi")) or os.path.exists("/dev/kfd"),  # /dev/kfd is AMD's.
        gpus=gpus,
        visible_gpus=probe(lambda: visible_gpus(gpus, os.environ), [], "gpus"),
        unmeasured=unmeasured,
    )


def _usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _own_cgroup() -> CgroupMemory | None:
    return cgroup_memory(cgroup) if (cgroup := find_cgroup("memory")) else None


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
