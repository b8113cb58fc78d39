"""`explain --inspect`: settle what a log leaves open by looking at this machine, and at the file that the log names."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from torchward import causes, formats
from torchward.causes import Situation
from torchward.diagnosis.conclusions import Diagnosis, diagnose
from torchward.diagnosis.events import Log
from torchward.findings import Finding, root_cause
from torchward.findings.units import format_size
from torchward.host.cgroups import cgroup_memory, find_cgroup
from torchward.host.limits import rlimit
from torchward.host.memory import machine_memory, machine_oom_kills
from torchward.host.mounts import Space, nearest_existing, space_at
from torchward.host.platforms import current_platforms

# A failed save's own file is often deleted by the time that anyone looks, so "full" leaves some room.
_FULL_SHARE = 0.02
_SMALL_SHM = 256 << 20


@dataclass(frozen=True)
class _Seen:
    """What is so here and now, and the cause that this shows, if it shows one."""

    fact: str
    cause: str | None = None
    situation: Situation | None = None


def inspect(logs: Sequence[Log]) -> Diagnosis:
    """The diagnosis of `logs`, on the understanding that the job ran here, from this working directory."""
    diagnosis = diagnose(logs, current_platforms())
    if diagnosis.situation is None:
        return diagnosis
    first = diagnosis.findings[0]
    with suppress(OSError, ValueError):  # A path from a log may be anything at all.
        if first.cause in _ABOUT_THE_FILE:
            return _with_file_checked(diagnosis, first, diagnosis.situation)
        if first.cause in _LOOKS:
            return _with_fact(diagnosis, first, _LOOKS[first.cause](diagnosis.situation))
    return diagnosis


def _with_fact(diagnosis: Diagnosis, first: Finding, seen: _Seen) -> Diagnosis:
    """A sure finding is not overruled by how things are now. Only ENOSPC itself has two meanings."""
    open_to = {finding.cause for finding in diagnosis.findings if finding.severity == "error"}
    if first.cause == "disk-full":
        open_to.add("inodes-exhausted")
    if seen.cause is None or seen.cause not in open_to:
        return replace(
            diagnosis, findings=(replace(first, details=(*first.details, seen.fact)), *diagnosis.findings[1:])
        )
    settled = causes.finding(
        seen.cause,
        causes.get(seen.cause).summary,
        situation=seen.situation or diagnosis.situation,
        details=[seen.fact],
        evidence=first.evidence,
    )
    return _settled(diagnosis, settled)


def _settled(diagnosis: Diagnosis, finding: Finding) -> Diagnosis:
    return replace(diagnosis, findings=(finding, *(f for f in diagnosis.findings if f.severity == "warning")))


def _with_file_checked(diagnosis: Diagnosis, first: Finding, situation: Situation) -> Diagnosis:
    path = situation.path
    if path and first.cause == "checkpoint-incomplete" and not os.path.exists(path):
        path = os.path.dirname(path)
    if not path or not (os.path.isfile(path) or os.path.isdir(path)):
        missing = f"{situation.path} is not here" if situation.path else "The log names no file"
        return _with_fact(diagnosis, first, _Seen(f"{missing}, so it was not checked."))
    result = formats.verify(path)
    if result.is_bad and (damage := root_cause(result.findings)):
        return _settled(diagnosis, replace(damage, evidence=first.evidence + damage.evidence))
    fact = f"Now, {path} {result.summary.rstrip('.')}."
    if result.verdict != "ok":
        return _with_fact(diagnosis, first, _Seen(fact))
    fact += f" Its format is {result.format}" + (f", for {result.load_with}." if result.load_with else ".")
    return _with_fact(diagnosis, first, _Seen(fact, "wrong-loader"))


def _judge_disk(space: Space, size_limit: int | None, situation: Situation) -> _Seen:
    fact = f"Now, {space.mount} has {format_size(space.free)} free of {format_size(space.total)}"
    here = replace(situation, mount=space.mount, available=space.free)
    if space.free_inodes == 0:
        return _Seen(f"{fact}, but no free inodes.", "inodes-exhausted", here)
    if space.free <= _FULL_SHARE * space.total:
        return _Seen(f"{fact}.", "disk-full", here)
    if size_limit is not None:
        return _Seen(f"{fact}, and `ulimit -f` caps each file at {format_size(size_limit)}.", "file-too-large", here)
    return _Seen(f"{fact}.")


def _disk(situation: Situation) -> _Seen:
    return _judge_disk(space_at(situation.path or "."), rlimit("FSIZE").soft, situation)


def _folder(situation: Situation) -> _Seen:
    folder = os.path.dirname(situation.path or "") or "."
    if not os.path.isdir(folder):
        return _Seen(f"Now, {folder} does not exist; {nearest_existing(folder)} does.", "missing-directory")
    if hasattr(os, "statvfs") and os.statvfs(folder).f_flag & os.ST_RDONLY:
        return _Seen(f"Now, {space_at(folder).mount} is mounted read-only.", "read-only-filesystem")
    if not os.access(folder, os.W_OK):
        return _Seen(f"Now, {folder} exists, and you may not write to it.", "permission-denied")
    return _Seen(f"Now, {folder} exists, and you may write to it.")


def _shared_memory(situation: Situation) -> _Seen:
    if not os.path.isdir("/dev/shm"):
        return _Seen("This machine has no /dev/shm.")
    space = space_at("/dev/shm")
    fact = f"Now, /dev/shm has {format_size(space.free)} free of {format_size(space.total)}."
    return _Seen(fact, "shm-exhausted" if space.free < _SMALL_SHM else None)


def _descriptors(situation: Situation) -> _Seen:
    limit = rlimit("NOFILE")
    return _Seen(f"Here, `ulimit -n` is {limit.soft or 'unlimited'}, and can go up to {limit.hard or 'any number'}.")


def _threads(situation: Situation) -> _Seen:
    return _Seen(f"Here, `ulimit -u` is {rlimit('NPROC').soft or 'unlimited'}, and there are {os.cpu_count()} cores.")


def _memory(situation: Situation) -> _Seen:
    group = find_cgroup("memory")
    usage = cgroup_memory(group) if group else None
    facts = [f"This machine has {format_size(machine_memory().total)} of memory"]
    if usage and usage.limit:
        facts.append(f"this cgroup may use {format_size(usage.limit)}")
    if limit := rlimit("AS").soft:
        facts.append(f"`ulimit -v` allows {format_size(limit)}")
    if (kills := machine_oom_kills()) is not None:
        facts.append(f"the kernel's count of kills for memory, since it started, is {kills}")
    return _Seen("; ".join(facts) + ".")


_ABOUT_THE_FILE = frozenset(
    {
        "checkpoint-corrupt",
        "checkpoint-incomplete",
        "checkpoint-truncated",
        "git-lfs-pointer",
        "not-a-checkpoint",
        "weights-only-blocked",
        "wrong-loader",
    }
)
_LOOKS: dict[str, Callable[[Situation], _Seen]] = {
    **dict.fromkeys(("disk-full", "disk-quota", "inodes-exhausted", "file-too-large", "storage-io-error"), _disk),
    **dict.fromkeys(("missing-directory", "permission-denied", "read-only-filesystem"), _folder),
    **dict.fromkeys(("shm-exhausted", "worker-crash"), _shared_memory),
    **dict.fromkeys(("host-oom", "oom-killed", "pagefile-too-small"), _memory),
    "fd-exhausted": _descriptors,
    "thread-limit": _threads,
}
