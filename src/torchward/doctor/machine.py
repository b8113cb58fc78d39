"""Gathering all that the checks decide from."""

import os
import shutil
import stat
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from torchward.doctor.folder import Folder, look_at
from torchward.doctor.footprint import Footprint, footprint_of
from torchward.doctor.job import Job
from torchward.doctor.trial import write_in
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
class Machine:
    """None is a thing that this system does not have; for `checkpoints`, a URL."""

    python: Interpreter
    memory: Memory
    temp_dir: Folder
    checkpoints: Folder | None = None
    footprint: Footprint | None = None
    quotas: list[Quota] = field(default_factory=list)
    shm: Folder | None = None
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


def survey(job: Job, python: Interpreter) -> Machine:
    """Raises `OSError` for a path that is no valid name, or on a mount that does not answer."""
    path = job.checkpoint_dir or "."
    checkpoints = None if is_url(path) else _write_in_live(path)
    cgroup = find_cgroup("memory")
    gpus = read_gpus()
    return Machine(
        python=python,
        memory=machine_memory(),
        temp_dir=_write_in_live(_named_temp_dir()),
        checkpoints=checkpoints,
        footprint=footprint_of(job),
        quotas=_quotas(checkpoints) if checkpoints else [],
        shm=write_in(SHM) if sys.platform == "linux" else None,
        file_size=rlimit("FSIZE"),
        open_files=rlimit("NOFILE"),
        address_space=rlimit("AS"),
        data=rlimit("DATA"),
        tasks=tightest_task_limit(),
        memory_maps=read_number("/proc/sys/vm/max_map_count"),
        cpus=_cpus(),
        cgroup=cgroup_memory(cgroup) if cgroup else None,
        has_gpu=bool(gpus or shutil.which("nvidia-smi")) or os.path.exists("/dev/kfd"),  # The last is AMD's.
        gpus=gpus,
        visible_gpus=visible_gpus(gpus, os.environ),
    )


def _write_in_live(path: str) -> Folder:
    """A dead NFS server blocks every call for ever, so a thread that can be left behind goes first. It only reads."""

    def knock() -> None:
        with suppress(OSError):
            look_at(path)

    scout = threading.Thread(target=knock, daemon=True)
    with suppress(RuntimeError):  # Out of threads, as another check will say.
        scout.start()
        scout.join(MOUNT_TIMEOUT_SECONDS)
    if scout.is_alive():
        raise TimeoutError(f"{path}: its file system has not answered in {MOUNT_TIMEOUT_SECONDS} seconds")
    return write_in(path)


def _named_temp_dir() -> str:
    return next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")


def _cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas(folder: Folder) -> list[Quota]:
    if sys.platform == "win32" or folder.mount is None:
        return []
    info = os.stat(nearest_existing(folder.path))
    return read_quotas(folder.mount, info.st_gid if info.st_mode & stat.S_ISGID else os.getegid())
