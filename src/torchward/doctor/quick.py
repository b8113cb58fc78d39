"""The checks that `run` makes before each job. They write nothing, start nothing, and assume nothing of the job.

They are seen on every start, so they tell only of a real danger that the guard will not remove by itself.
"""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import TypeGuard

from torchward.doctor.check import AT_RISK, Check
from torchward.doctor.job import Job
from torchward.findings import Finding, Fix
from torchward.host.limits import Limit, rlimit
from torchward.host.platforms import current_platforms

DOCKER_DEFAULT_SHM = 64 << 20
FEW_OPEN_FILES = 128

# Each step imports its own checks, so that a start pays only for those that apply to it.


def quick_checks(
    checkpoint_dir: str | None, spill_dir: str | None, command: Sequence[str], without: Collection[str] = ()
) -> list[Finding]:
    """Warnings only. `without` names the protections that are off. Never raises: a check that fails is left out."""
    job = Job(current_platforms(), checkpoint_dir)
    spill_dir = None if "saves" in without else spill_dir
    findings = []
    for step in (
        _checkpoint_dir(job, can_spill=spill_dir is not None),
        _spill_dir(job, spill_dir),
        _loading(job, guarded="shm" not in without),
        _versions(job, command),
    ):
        with suppress(Exception):
            findings += [finding for check in step if (finding := check.as_warning().finding)]
    return findings


def _checkpoint_dir(job: Job, *, can_spill: bool) -> Iterator[Check]:
    if not _is_local(job.checkpoint_dir):
        return
    from torchward.doctor.folder import look_at
    from torchward.doctor.footprint import footprint_of
    from torchward.doctor.storage import check_folder

    for check in check_folder(job, look_at(job.checkpoint_dir), footprint_of(job), rlimit("FSIZE")):
        if check.status == "error" and not (can_spill and check.name == "space"):
            yield check


def _spill_dir(job: Job, spill_dir: str | None) -> Iterator[Check]:
    if not _is_local(spill_dir):
        return
    from torchward.doctor.folder import look_at
    from torchward.doctor.storage import check_write, situation_at

    spill = look_at(spill_dir)
    yield check_write(job, spill)
    if _is_local(job.checkpoint_dir) and _share_their_space(spill_dir, job.checkpoint_dir):
        yield Check("spill", f"{spill_dir} and {job.checkpoint_dir} are both on {spill.space.mount}", "df").finds(
            "disk-full",
            AT_RISK,
            "The spill folder is on the same disk as the checkpoints, so it will be full when they are.",
            situation_at(job, spill),
            fixes=[Fix("Give --spill-dir a folder on another disk.")],
            catalogue_fixes=False,
        )


def _loading(job: Job, *, guarded: bool) -> Iterator[Check]:
    if sys.platform != "linux":
        return
    open_files = rlimit("NOFILE")
    if ((open_files.hard if guarded else open_files.soft) or FEW_OPEN_FILES) < FEW_OPEN_FILES:
        from torchward.doctor.loading import check_open_files

        yield check_open_files(job, Limit(open_files.hard, open_files.hard) if guarded else open_files)
    if not guarded:
        from torchward.doctor.folder import look_at
        from torchward.doctor.loading import check_shared_memory
        from torchward.host.mounts import SHM

        shm = look_at(SHM)
        if shm.refusal or not shm.exists or shm.space.free <= DOCKER_DEFAULT_SHM:
            yield check_shared_memory(job, shm, rlimit("FSIZE"))


def _versions(job: Job, command: Sequence[str]) -> Iterator[Check]:
    limited = bool(rlimit("AS").soft or rlimit("DATA").soft)
    if not limited and "macos" not in job.platforms:  # Anywhere else, the known bugs are a mere possibility.
        return
    from torchward.doctor.versions import check_versions
    from torchward.host.packages import environment_of

    if environment := environment_of(command[0]):
        for check in check_versions(job, environment, allocations_count=limited):
            if check.finding and check.finding.confidence != "possible":
                yield check


def _is_local(path: str | None) -> TypeGuard[str]:
    return path is not None and "://" not in path


def _share_their_space(one: str, other: str) -> bool:
    """On one device, folders with quotas of their own still report different sizes."""
    from torchward.host.mounts import nearest_existing, space_at

    places = {(os.stat(nearest_existing(path)).st_dev, space_at(path).total) for path in (one, other)}
    return len(places) == 1
