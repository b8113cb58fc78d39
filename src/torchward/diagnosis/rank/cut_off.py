"""Work out whether a run that was cut off had been killed for memory, from its record and the kernel's counters now."""

import os
import time
from contextlib import suppress

from torchward import causes
from torchward.diagnosis.rank.observations import NEARLY_FULL
from torchward.findings import Confidence, Evidence, Finding
from torchward.findings.units import format_size
from torchward.host.cgroups import group_oom_kills
from torchward.host.memory import boot_id, machine_oom_kills
from torchward.host.platforms import current_platforms
from torchward.record import gauges
from torchward.record.gauges import Reading
from torchward.record.limits import Entry
from torchward.record.reading.reader import RecordedRun

_LAST_SECONDS = 60.0  # The end of a record that tells how memory stood.
_SOON_SECONDS = 300.0  # For this long after the end, kills that were counted since are unlikely to be another job's.
_FEWEST_VICTIMS = 2  # The kernel counts each process: `run`, and the job.


def cut_off_findings(run: RecordedRun, root: str = "/", subject: str = "The job") -> list[Finding]:
    """Return what explains the end of a run that has no report. `root` is the folder that holds /proc."""
    if run.report or any(entry["time"] >= run.ended - _LAST_SECONDS for entry in run.of_kind("signal")):
        return []
    last, is_rising = _last_memory(run)
    is_full = last is not None and last.share >= NEARLY_FULL
    group = next(reversed(run.of_kind("memory")), None)
    kills, in_cgroup = _kills_since(group, root) if group else (None, False)
    is_soon = time.time() - run.ended < _SOON_SECONDS
    confidence: Confidence
    if kills is None:
        if not is_full and not (group and is_rising):
            return []
        confidence = "likely" if group and is_full and is_rising else "possible"
    elif kills < _FEWEST_VICTIMS:
        return []
    elif in_cgroup and is_full:
        confidence = "certain"
    else:
        confidence = "likely" if is_full or is_soon else "possible"
    details, evidence = [], []
    if last and (is_full or is_rising):
        used, limit = map(format_size, last)
        details.append(f"when the record ends, {used} of {limit} was in use{', and rising' * is_rising}")
    elif last:
        details.append(f"the limit was {format_size(last.limit)}; use can reach it between two samples")
    if group:
        details.append("memory.oom.group was set, so the kernel kills every process at once, torchward too")
    if kills:
        counter = "cgroup" if in_cgroup else "/proc/vmstat"
        evidence.append(Evidence(counter, f"the kernel's oom_kill count has risen by {kills} since the record ends"))
    verb = {"certain": "was", "likely": "was probably", "possible": "may have been"}[confidence]
    summary = f"{subject} {verb} killed because memory ran out, and torchward with it."
    situation = causes.Situation(current_platforms(), available=last.limit if last else None)
    return [
        causes.finding(
            "oom-killed", summary, confidence=confidence, situation=situation, details=details, evidence=evidence
        )
    ]


def _last_memory(run: RecordedRun) -> tuple[Reading | None, bool]:
    """Return the last reading of the tightest limit, and whether another rise like the last minute's reaches it."""
    samples = [entry["gauges"] for entry in run.of_kind("sample") if entry["time"] >= run.ended - _LAST_SECONDS]
    for name in (gauges.CGROUP_MEMORY, gauges.MACHINE_MEMORY):
        if readings := [Reading(*sample[name]) for sample in samples if name in sample]:
            last = readings[-1]
            return last, last.used - min(reading.used for reading in readings) >= max(last.limit - last.used, 1)
    return None, False


def _kills_since(group: Entry, root: str) -> tuple[int | None, bool]:
    """Return how many processes this kernel has killed since the entry, and whether the job's own cgroup counted them.

    A restarted container has a new cgroup under the old name, and only the machine's count is left.
    """
    if not group["boot"] or group["boot"] != boot_id(root):
        return None, False
    with suppress(OSError, ValueError):
        now = group_oom_kills(group["cgroup"])
        if os.stat(group["cgroup"]).st_ino == group["cgroup_id"] and None not in (now, group["cgroup_kills"]):
            return now - group["cgroup_kills"], True
    now = machine_oom_kills(root)
    return None if None in (now, group["machine_kills"]) else now - group["machine_kills"], False
