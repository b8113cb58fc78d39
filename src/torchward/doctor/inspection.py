"""`explain --inspect`: confirm a diagnosis by examining this machine and the file that the log names."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from torchward import causes, formats
from torchward.causes import Situation
from torchward.diagnosis.reader import Diagnosis, Log, diagnose, with_confirmed, with_inspection
from torchward.findings import Finding, root_cause
from torchward.findings.units import format_size
from torchward.host.cgroups import cgroup_memory, find_cgroup
from torchward.host.disks.mounts import SHM, mount_at, nearest_existing, space_at
from torchward.host.disks.quota import read_quotas
from torchward.host.limits import rlimit
from torchward.host.memory import machine_memory, machine_oom_kills
from torchward.host.platforms import current_platforms

# A failed save's own file has often been deleted by now, so a disk with this fraction free counts as full.
_FULL_SHARE = 0.02
_FULL_BYTES = 100_000_000  # A log's own disk counts as full only below this as well.
_BLOCK_BYTES = 4096
_SMALL_SHM = 256 << 20


class _Observation(NamedTuple):
    """A sentence about the current state, and the cause that this state proves, if any."""

    fact: str
    cause: str | None = None
    situation: Situation | None = None


def inspect(logs: Sequence[Log], ends: Mapping[str, bytes]) -> Diagnosis:
    """Diagnose `logs`, assuming that the job ran on this machine and in this working directory.

    `ends` has the last bytes of each log, by its path.
    """
    diagnosis = diagnose(logs, current_platforms())
    has_ending = root_cause(diagnosis.findings) or diagnosis.exception or diagnosis.interrupted or diagnosis.crash
    if not has_ending and (finding := _full_disk_under(ends, has_succeeded=any(log.last_success for log in logs))):
        others = (other for other in diagnosis.findings if other.cause != finding.cause)
        return replace(diagnosis, findings=(finding, *others))
    if diagnosis.situation is None:
        return diagnosis
    first = diagnosis.findings[0]
    subject = causes.get(first.cause).inspect
    with suppress(OSError, ValueError):  # A path from a log can be invalid.
        if subject in ("file", "checkpoint"):
            return _with_file_checked(diagnosis, first, diagnosis.situation)
        if subject in _INSPECTORS:
            return with_inspection(diagnosis, *_INSPECTORS[subject](diagnosis.situation))
    return diagnosis


def _full_disk_under(ends: Mapping[str, bytes], *, has_succeeded: bool) -> Finding | None:
    """A job cannot report a full disk in a log that lies on it. The log then stops where its last block does."""
    found: dict[bool, Finding] = {}
    for path, end in ends.items():
        with suppress(OSError):
            if not os.path.isfile(path := os.path.realpath(path) if path == "/dev/stdin" else path):
                continue
            space, size = space_at(path), os.path.getsize(path)
            is_cut = size % _BLOCK_BYTES == 0 or not end.endswith((b"\n", b"\r"))
            if space.total and space.free <= min(_FULL_SHARE * space.total, _FULL_BYTES):
                cause, state = "disk-full", f"{format_size(space.free)} free of {format_size(space.total)}"
            elif is_cut and _is_over_quota(path):
                cause, state = "disk-quota", "no room left in your quota"
            else:
                continue
            if is_cut or not has_succeeded:
                stops = "is empty" if not size else "stops in the middle of a line" if is_cut else "just stops"
                stops = "stops at the end of a disk block" if size and is_cut and end.endswith(b"\n") else stops
                found[is_cut] = causes.finding(
                    cause,
                    f"{path} {stops}, and lies on {space.mount}, which is full: no error could be written to it.",
                    confidence="likely" if is_cut else "possible",
                    situation=Situation(current_platforms(), path=path, mount=space.mount),
                    details=[f"Now, {space.mount} has {state}."],
                )
                if is_cut:
                    break
    return found.get(True) or found.get(False)


def _is_over_quota(path: str) -> bool:
    quotas = read_quotas(mount, os.stat(path).st_gid) if (mount := mount_at(path)) else []
    return any(quota.bytes.hard and quota.bytes.used >= (1 - _FULL_SHARE) * quota.bytes.hard for quota in quotas)


def _with_file_checked(diagnosis: Diagnosis, first: Finding, situation: Situation) -> Diagnosis:
    path = situation.path
    if path and causes.get(first.cause).inspect == "checkpoint" and not os.path.exists(path):
        path = os.path.dirname(path)
    if not path or not (os.path.isfile(path) or os.path.isdir(path)):
        missing = f"{situation.path} is not here" if situation.path else "The log names no file"
        return with_inspection(diagnosis, f"{missing}, so it was not checked.")
    result = formats.verify(path)
    if result.is_bad and (damage := root_cause(result.findings)):
        return with_confirmed(diagnosis, replace(damage, evidence=first.evidence + damage.evidence))
    fact = f"Now, {path} {result.summary.rstrip('.')}."
    if result.verdict != "ok":
        return with_inspection(diagnosis, fact)
    fact += f" Its format is {result.format}" + (f", for {result.load_with}." if result.load_with else ".")
    return with_inspection(diagnosis, fact, "wrong-loader")


def _disk(situation: Situation) -> _Observation:
    space = space_at(situation.path or ".")
    fact = f"Now, {space.mount} has {format_size(space.free)} free of {format_size(space.total)}"
    here = replace(situation, mount=space.mount, available=space.free)
    if space.free_inodes == 0:
        return _Observation(f"{fact}, but no free inodes.", "inodes-exhausted", here)
    if space.free <= _FULL_SHARE * space.total:
        return _Observation(f"{fact}.", "disk-full", here)
    if (size_limit := rlimit("FSIZE").soft) is not None:
        return _Observation(
            f"{fact}, and `ulimit -f` caps each file at {format_size(size_limit)}.", "file-too-large", here
        )
    return _Observation(f"{fact}.")


def _folder(situation: Situation) -> _Observation:
    folder = os.path.dirname(situation.path or "") or "."
    if not os.path.isdir(folder):
        return _Observation(f"Now, {folder} does not exist; {nearest_existing(folder)} does.", "missing-directory")
    if sys.platform != "win32" and os.statvfs(folder).f_flag & os.ST_RDONLY:
        return _Observation(f"Now, {space_at(folder).mount} is mounted read-only.", "read-only-filesystem")
    if not os.access(folder, os.W_OK):
        return _Observation(f"Now, {folder} exists, and you may not write to it.", "permission-denied")
    return _Observation(f"Now, {folder} exists, and you may write to it.")


def _shared_memory(situation: Situation) -> _Observation:
    if not os.path.isdir(SHM):
        return _Observation("This machine has no /dev/shm.")
    space = space_at(SHM)
    fact = f"Now, /dev/shm has {format_size(space.free)} free of {format_size(space.total)}."
    return _Observation(fact, "shm-exhausted" if space.free < _SMALL_SHM else None)


def _descriptors(situation: Situation) -> _Observation:
    limit = rlimit("NOFILE")
    return _Observation(
        f"Here, `ulimit -n` is {limit.soft or 'unlimited'}, and can go up to {limit.hard or 'any number'}."
    )


def _threads(situation: Situation) -> _Observation:
    return _Observation(
        f"Here, `ulimit -u` is {rlimit('NPROC').soft or 'unlimited'}, and there are {os.cpu_count()} cores."
    )


def _memory(situation: Situation) -> _Observation:
    group = find_cgroup("memory")
    usage = cgroup_memory(group) if group else None
    facts = [f"This machine has {format_size(machine_memory().total)} of memory"]
    if usage and usage.limit:
        facts.append(f"this cgroup may use {format_size(usage.limit)}")
    if limit := rlimit("AS").soft:
        facts.append(f"`ulimit -v` allows {format_size(limit)}")
    if (kills := machine_oom_kills()) is not None:
        facts.append(f"the kernel's count of kills for memory, since it started, is {kills}")
    return _Observation("; ".join(facts) + ".")


_INSPECTORS: dict[str | None, Callable[[Situation], _Observation]] = {
    "disk": _disk,
    "folder": _folder,
    "shared-memory": _shared_memory,
    "memory": _memory,
    "descriptors": _descriptors,
    "threads": _threads,
}
