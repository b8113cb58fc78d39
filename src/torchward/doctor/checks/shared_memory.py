"""Do the DataLoader's batches fit in /dev/shm?"""

import errno
import os

from torchward.causes import Situation
from torchward.doctor.check import AT_RISK, FAILED, WILL_FAIL, Check, grade_of, hard_limit_note, skipped
from torchward.doctor.facts.folder import FolderFacts
from torchward.doctor.facts.job import Job
from torchward.findings import Fix
from torchward.findings.units import count, format_size
from torchward.host.disks.mounts import SHM
from torchward.host.limits import Limit


def check_shared_memory(job: Job, shm: FolderFacts | None, file_size: Limit) -> Check:
    if shm is None:
        return skipped("shared-memory", "only Linux gives it a fixed size")
    if job.workers == 0:
        return Check("shared-memory", "not used without workers")
    stated, assumed, free = job.stated_loader, job.assumed_loader, shm.space.free
    recommended = assumed.bytes + assumed.batch_bytes  # The loop holds the last batch until the next has arrived.
    situation = Situation(
        job.platforms, mount=SHM, needed=recommended + shm.space.total - free, available=shm.space.total
    )
    if write_errno := shm.write_errno if shm.exists else errno.ENOENT:
        check = Check("shared-memory", f"{os.strerror(write_errno)} in {SHM}", "write")
        summary = f"DataLoader workers cannot start, because nothing can be written in {SHM}."
        mount = Fix("Mount a writable one.", f"sudo mkdir -p {SHM} && sudo mount -t tmpfs tmpfs {SHM}")
        fixes = [] if write_errno == errno.ENOSPC or job.platforms else [mount]  # In a container, users cannot mount.
        return check.with_finding(
            "shm-exhausted", FAILED if stated.workers else AT_RISK, summary, situation, fixes=fixes
        )
    if file_size.soft is not None and file_size.soft < stated.batch_bytes:
        check = Check("shared-memory", f"this shell allows files of {format_size(file_size.soft)}", "ulimit -f")
        summary = f"A batch travels as a file, and one of {format_size(stated.batch_bytes)} cannot be made."
        note = hard_limit_note(file_size, stated.batch_bytes)
        return check.with_finding("file-too-large", WILL_FAIL, summary, Situation(job.platforms), details=note)
    if not shm.space.total:
        return Check("shared-memory", f"{SHM} has no size limit")
    fact = f"{format_size(free)} free in {SHM}, for {assumed.batches:,} batches of {format_size(assumed.batch_bytes)}"
    check = Check("shared-memory", fact, "df")
    if (grade := grade_of(free, required=stated.bytes, recommended=recommended)) is None:
        return check
    loader, verb, needed = (stated, "need", stated.bytes) if grade == WILL_FAIL else (assumed, "may need", recommended)
    return check.with_finding(
        "shm-exhausted",
        grade,
        f"The DataLoader's batches {verb} {format_size(needed)} in {SHM}, which has {format_size(free)} free.",
        situation,
        details=[
            f"{loader.prefetch} ready in each of {count(loader.workers, 'worker')}, and those in use",
            *([] if grade == WILL_FAIL else _assumptions(job)),
        ],
    )


def _assumptions(job: Job) -> list[str]:
    missing = [
        flag for flag, value in (("--workers", job.workers), ("--batch-bytes", job.batch_bytes)) if value is None
    ]
    return [f"This assumes an ordinary image job; give {' and '.join(missing)} for your own."] if missing else []
