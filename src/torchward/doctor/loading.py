"""Will the DataLoader's workers get the shared memory, descriptors, threads and memory maps that they need?

The counts are those of torch 2.13 on Linux. The tests hold them to a real DataLoader.
"""

import errno
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.causes import Situation
from torchward.doctor.check import AT_RISK, FAILED, MAY_FAIL, WILL_FAIL, Check, grade_of, hard_limit_note, skipped
from torchward.doctor.folder import Folder
from torchward.doctor.job import Job, Loader
from torchward.findings import Fix
from torchward.findings.units import count, format_size
from torchward.host.limits import Limit
from torchward.host.mounts import SHM

if TYPE_CHECKING:
    from torchward.host.tasks import TaskLimit

FILES_AT_START, FILES_PER_WORKER = 10, 4
THREADS_PER_WORKER = 4
MAPS_AT_START = 300

# An ordinary job has a second loader for validation, several tensors in a batch, and CUDA's files, threads and maps.
_LOADERS = 2
_TENSORS_PER_BATCH = 4
_SPARE_FILES, _SPARE_THREADS, _SPARE_MAPS = 64, 32, 8000
_USUAL_FILES = 65536


def check_shared_memory(job: Job, shm: Folder | None, file_size: Limit) -> Check:
    if shm is None:
        return skipped("shared-memory", "only Linux gives it a fixed size")
    if job.workers == 0:
        return Check("shared-memory", "not used without workers")
    stated, assumed, free = job.stated_loader, job.assumed_loader, shm.space.free
    ample = assumed.bytes + assumed.batch_bytes  # The loop holds the last batch until the next has arrived.
    situation = Situation(job.platforms, mount=SHM, needed=ample + shm.space.total - free, available=shm.space.total)
    if refusal := shm.refusal if shm.exists else errno.ENOENT:
        check = Check("shared-memory", f"{os.strerror(refusal)} in {SHM}", "write")
        summary = f"DataLoader workers cannot start, because nothing can be written in {SHM}."
        mount = Fix("Mount a writable one.", f"sudo mkdir -p {SHM} && sudo mount -t tmpfs tmpfs {SHM}")
        fixes = [] if refusal == errno.ENOSPC or job.platforms else [mount]  # Elsewhere it is not the user's to mount.
        return check.finds("shm-exhausted", FAILED if stated.workers else AT_RISK, summary, situation, fixes=fixes)
    if file_size.soft is not None and file_size.soft < stated.batch_bytes:
        check = Check("shared-memory", f"this shell allows files of {format_size(file_size.soft)}", "ulimit -f")
        summary = f"A batch travels as a file, and one of {format_size(stated.batch_bytes)} cannot be made."
        note = hard_limit_note(file_size, stated.batch_bytes)
        return check.finds("file-too-large", WILL_FAIL, summary, Situation(job.platforms), details=note)
    if not shm.space.total:
        return Check("shared-memory", f"{SHM} has no size limit")
    fact = f"{format_size(free)} free in {SHM}, for {_batches(assumed)}"
    check = Check("shared-memory", fact, "df")
    if (grade := grade_of(free, least=stated.bytes, ample=ample)) is None:
        return check
    loader, verb, needed = (stated, "need", stated.bytes) if grade == WILL_FAIL else (assumed, "may need", ample)
    return check.finds(
        "shm-exhausted",
        grade,
        f"The DataLoader's batches {verb} {format_size(needed)} in {SHM}, which has {format_size(free)} free.",
        situation,
        details=[
            f"{loader.prefetch} ready in each of {count(loader.workers, 'worker')}, and those in use",
            *([] if grade == WILL_FAIL else _assumptions(job)),
        ],
    )


def check_open_files(job: Job, rlimit: Limit) -> Check:
    if rlimit.soft is None:
        return Check("open-files", "no limit")
    stated, assumed = job.stated_loader, job.assumed_loader
    least = FILES_AT_START + FILES_PER_WORKER * stated.workers
    # On macOS batches travel by name, and hold no descriptor.
    tensors = 0 if "macos" in job.platforms else assumed.batches * _TENSORS_PER_BATCH
    ample = _SPARE_FILES + _LOADERS * FILES_PER_WORKER * assumed.workers + tensors
    hard = "" if rlimit.hard in (None, rlimit.soft) else f", which can be raised to {rlimit.hard:,}"
    check = Check("open-files", f"{rlimit.soft:,} for each process{hard}", "ulimit -n")
    note = hard_limit_note(rlimit, ample)
    check = _check_count(job, check, "fd-exhausted", "open files", rlimit.soft, least=least, ample=ample, details=note)
    if check.finding is None or not note:
        return check
    as_root = Fix("Raise both limits for this shell.", f"sudo prlimit --pid $$ --nofile={max(ample, _USUAL_FILES)}")
    fixes = [as_root if "ulimit -Hn" in (fix.command or "") else fix for fix in check.finding.fixes]
    return replace(check, finding=replace(check.finding, fixes=tuple(fixes)))


def check_processes(job: Job, tasks: "TaskLimit | None", cpus: int) -> Check:
    if tasks is None:
        return Check("processes", "no limit")
    limit, used = tasks.limit, tasks.used
    least = 1 + THREADS_PER_WORKER * job.stated_loader.workers
    # OpenMP and the BLAS library each start a thread for every core.
    ample = _SPARE_THREADS + 2 * cpus + _LOADERS * THREADS_PER_WORKER * job.assumed_loader.workers
    check = Check("processes", f"{used:,} of {limit:,} processes and threads in use", tasks.source)
    if "macos" in job.platforms:  # It counts no threads.
        least, ample = 1 + job.stated_loader.workers, 1 + _LOADERS * job.assumed_loader.workers
    return _check_count(job, check, "thread-limit", "processes and threads", limit, least=least, ample=ample, used=used)


def check_memory_maps(job: Job, limit: int | None) -> Check:
    if limit is None:
        return skipped("memory-maps", "only Linux limits them")
    ample = _SPARE_MAPS + job.assumed_loader.batches * _TENSORS_PER_BATCH
    check = Check("memory-maps", f"{limit:,} for each process", "sysctl vm.max_map_count")
    return _check_count(job, check, "mmap-limit", "memory maps", limit, least=MAPS_AT_START, ample=ample)


def _check_count(
    job: Job,
    check: Check,
    cause: str,
    things: str,
    limit: int,
    *,
    least: int,
    ample: int,
    used: int = 0,
    details: Iterable[str] = (),
) -> Check:
    free = max(0, limit - used)
    if (grade := grade_of(free, least=least, ample=ample)) is None:
        return check
    if grade == MAY_FAIL:
        need = f"With {count(job.assumed_loader.workers, 'worker')}, a job may need {ample:,}"
    else:
        need = f"With {count(job.stated_loader.workers, 'worker')}, the job needs at least {least:,}"
    situation = Situation(job.platforms, needed=used + ample, available=limit)
    return check.finds(cause, grade, f"{need} {things}, and it can have {free:,}.", situation, details=details)


def _batches(loader: Loader) -> str:
    return f"{loader.batches:,} batches of {format_size(loader.batch_bytes)}"


def _assumptions(job: Job) -> list[str]:
    missing = [
        flag for flag, value in (("--workers", job.workers), ("--batch-bytes", job.batch_bytes)) if value is None
    ]
    return [f"This assumes an ordinary image job; give {' and '.join(missing)} for your own."] if missing else []
