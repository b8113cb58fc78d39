"""The checks that `run` makes before each job. They write nothing and start no process.

Users see them on every start, so they report only real dangers that the guard does not remove. To keep the start
fast, each step imports its checks only when they apply.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeGuard

from torchward.findings import Finding
from torchward.host.disks.mounts import SHM, nearest_existing, space_at
from torchward.host.limits import Limit, rlimit

if TYPE_CHECKING:
    from torchward.doctor.check import Check
    from torchward.doctor.facts.job import Job

DOCKER_DEFAULT_SHM = 64 << 20
FEW_OPEN_FILES = 128


def quick_checks(
    checkpoint_dir: str | None, spill_dir: str | None, command: Sequence[str], without: Collection[str] = ()
) -> list[Finding]:
    """Return warnings for a job. `without` names the disabled protections. A step that raises is skipped."""
    spill_dir = None if "saves" in without else spill_dir
    findings = []
    for step in (
        _checkpoint_dir(checkpoint_dir, can_spill=spill_dir is not None),
        _spill_dir(spill_dir, checkpoint_dir),
        _loading(guarded="shm" not in without),
        _versions(command),
    ):
        with suppress(Exception):
            findings += [finding for check in step if (finding := check.as_warning().finding)]
    return findings


def _checkpoint_dir(path: str | None, *, can_spill: bool) -> Iterator[Check]:
    if not _is_local(path):
        return
    from torchward.doctor.checks.checkpoint_folder import check_folder
    from torchward.doctor.facts.checkpoint_size import measure_checkpoints
    from torchward.doctor.facts.folder import read_folder

    job = _job(path)
    for check in check_folder(job, read_folder(path), measure_checkpoints(job), rlimit("FSIZE")):
        if check.status == "error" and not (can_spill and check.name == "space"):
            yield check


def _spill_dir(path: str | None, checkpoint_dir: str | None) -> Iterator[Check]:
    if not _is_local(path):
        return
    from torchward.doctor.checks.checkpoint_folder import check_write, warn_of_same_disk
    from torchward.doctor.facts.folder import read_folder

    job, spill = _job(checkpoint_dir), read_folder(path)
    yield check_write(job, spill)
    if _is_local(checkpoint_dir) and _disk(path) == _disk(checkpoint_dir):
        yield warn_of_same_disk(job, spill)


def _loading(*, guarded: bool) -> Iterator[Check]:
    if sys.platform != "linux":
        return
    open_files = rlimit("NOFILE")
    if guarded:
        open_files = Limit(open_files.hard, open_files.hard)
    if open_files.soft is not None and open_files.soft < FEW_OPEN_FILES:
        from torchward.doctor.checks.count_limits import check_open_files

        yield check_open_files(_job(), open_files)
    if not guarded:
        from torchward.doctor.checks.shared_memory import check_shared_memory
        from torchward.doctor.facts.folder import read_folder

        shm = read_folder(SHM)
        if shm.write_errno or not shm.exists or shm.space.free <= DOCKER_DEFAULT_SHM:
            yield check_shared_memory(_job(), shm, rlimit("FSIZE"))


def _versions(command: Sequence[str]) -> Iterator[Check]:
    limited = bool(rlimit("AS").soft or rlimit("DATA").soft)
    if not limited and sys.platform != "darwin":  # Otherwise the known bugs are only possibilities.
        return
    from torchward.doctor.checks.versions import check_versions
    from torchward.host.packages import environment_of

    if environment := environment_of(command[0]):
        for check in check_versions(_job(), environment, allocations_count=limited):
            if check.finding and check.finding.confidence != "possible":
                yield check


def _job(checkpoint_dir: str | None = None) -> Job:
    from torchward.doctor.facts.job import Job
    from torchward.host.platforms import current_platforms

    return Job(current_platforms(), checkpoint_dir)


def _is_local(path: str | None) -> TypeGuard[str]:
    if not path:
        return False
    from torchward.storage.locations import is_url

    return not is_url(path)


def _disk(path: str) -> tuple[int, int]:
    """Identify the disk of `path`. Folders with separate quotas share a device but report different sizes."""
    return os.stat(nearest_existing(path)).st_dev, space_at(path).total
