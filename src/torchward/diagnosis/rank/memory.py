"""Decide whether a SIGKILL came from the OOM killer. A log can only suggest that, but the kernel counts its kills."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torchward import causes
from torchward.causes import Platform, Situation, Trait
from torchward.diagnosis.events import FailureEvent
from torchward.diagnosis.evidence import evidence_for
from torchward.diagnosis.rank.observations import NEARLY_FULL, CountedKill, MemoryFacts, ProcessMemory
from torchward.findings import Confidence, Evidence, Finding
from torchward.findings.units import format_size
from torchward.record.gauges import Reading

_CLEANUP_SECONDS = 60  # A script or a launcher may keep running this long after its child was killed.


class KillVerdict(NamedTuple):
    """What the measurements say about a kill. `finding` is None if they rule out memory, and `reason` then says why."""

    finding: Finding | None
    reason: str | None = None


def suggests_memory_kill(event: FailureEvent) -> bool:
    """Return whether an OOM kill is the event's cause or one of its alternatives."""
    candidates = (event.match.cause, *event.match.alternatives) if event.match else ()
    return any(causes.has(cause, Trait.MEMORY_KILL) for cause in candidates)


def judge_kill(
    facts: MemoryFacts,
    logged: FailureEvent | None,
    other_cause: str | None,
    got_sigkill: bool,
    platforms: frozenset[Platform],
) -> KillVerdict | None:
    """Weigh the measurements against the log. Returns None if they add nothing to it.

    `logged` is the event that suggests an OOM kill, and `other_cause` is the best explanation apart from that.
    """
    evidence = [evidence_for(logged)] if logged else []
    proven = logged is not None and logged.is_certain  # The killer itself said so, perhaps on another node.
    explained = other_cause is not None and not causes.has(other_cause, Trait.SYMPTOM)
    if (kill := facts.kill) is not None and kill.is_matched:
        recent = kill.seconds_before_end <= _CLEANUP_SECONDS
        counted = _counted_kill(kill, facts, logged, evidence, platforms)
        if logged or (recent and got_sigkill):
            return KillVerdict(counted if kill.in_cgroup or proven else replace(counted, confidence="likely"))
        if kill.in_cgroup and not explained and (other_cause or recent):
            return KillVerdict(replace(counted, confidence="likely"))
        if kill.in_cgroup:
            return KillVerdict(replace(counted, confidence="possible", severity="warning"))
    if proven or not (logged or got_sigkill):
        return None
    if explained:
        return KillVerdict(None)
    kernel_denies = facts.counts_kills and not facts.any_recent_kill
    if facts.fullest is not None and facts.fullest.share >= NEARLY_FULL:
        # Even if the kernel counted no kill, a scheduler or a daemon may have killed the process for its memory.
        summary = "A process of the job was killed while memory was nearly full."
        confidence: Confidence = "possible" if kernel_denies else "likely"
    elif kernel_denies and facts.fullest is not None:
        used, limit = map(format_size, facts.fullest)
        return KillVerdict(
            None,
            f"The SIGKILL was not for this machine's memory: the kernel counted no OOM kill, and {used} of {limit} "
            "was in use. A person, a scheduler or another program sent it.",
        )
    elif logged or facts.any_recent_kill:
        summary = (
            "A process of the job was killed. Memory was not short when last measured, but may have run out since."
        )
        confidence = "possible"
    else:
        return KillVerdict(None)
    finding = _finding(summary, facts, facts.fullest, _largest(facts.processes), evidence, platforms)
    return KillVerdict(replace(finding, confidence=confidence))


def survived_kill(facts: MemoryFacts, outcome: str, platforms: frozenset[Platform]) -> Finding | None:
    """Return the warning for a kill that did not end the job. `outcome` says what the job did instead."""
    if facts.kill is None or not facts.kill.in_cgroup:
        return None
    finding = _counted_kill(facts.kill, facts, None, [], platforms)
    return replace(finding, severity="warning", confidence="likely", details=(outcome, *finding.details))


def _counted_kill(
    kill: CountedKill,
    facts: MemoryFacts,
    logged: FailureEvent | None,
    evidence: Sequence[Evidence],
    platforms: frozenset[Platform],
) -> Finding:
    victim = _victim(kill, logged)
    counter = "cgroup" if kill.in_cgroup else "/proc/vmstat"
    count = Evidence(counter, f"the kernel's oom_kill count rose{' as the process ended' * kill.is_matched}")
    unknown = "a process of the job" if kill.is_matched else "a process in the job's cgroup"
    summary = f"The kernel killed {victim or unknown} because memory ran out."
    size = f"it held {format_size(victim.resident)} when last measured" if victim and _held_most(victim, kill) else None
    return _finding(summary, facts, kill.peak, size, [count, *evidence], platforms)


def _victim(kill: CountedKill, logged: FailureEvent | None) -> ProcessMemory | None:
    """Return the process that is known to have been killed. Ending at the same time is not enough: its parent may."""
    if logged is not None:
        numbers = set(re.findall(r"\d+", logged.text))
        return next((process for process in kill.gone if str(process.pid) in numbers), None)
    largest = [process for process in kill.gone if _held_most(process, kill)]  # The kernel picks the largest.
    return largest[0] if len(largest) == 1 else next((p for p in kill.gone if p.pid == kill.main), None)


def _held_most(process: ProcessMemory, kill: CountedKill) -> bool:
    return kill.peak is not None and process.resident > kill.peak.limit / 2


def _largest(processes: Sequence[ProcessMemory]) -> str | None:
    largest = max(processes, key=lambda process: process.resident, default=None)
    return f"the largest process was {largest}, with {format_size(largest.resident)}" if largest else None


def _describe_peak(peak: Reading) -> str:
    """A sample that is far from the limit was taken before the growth, and is no peak."""
    limit = f"the limit is {format_size(peak.limit)}"
    if peak.share >= NEARLY_FULL:
        return f"{limit}; the measured peak is {format_size(peak.used)}"
    return f"{limit}; no sample came near it, but use can rise quickly between two"


def _finding(
    summary: str,
    facts: MemoryFacts,
    peak: Reading | None,
    process_size: str | None,
    evidence: Sequence[Evidence],
    platforms: frozenset[Platform],
) -> Finding:
    details = (
        process_size,
        _describe_peak(peak) if peak else None,
        f"the limit is set in {facts.limit_file}" if facts.limit_file else None,
    )
    situation = Situation(platforms, available=peak.limit if peak else None)
    return causes.finding("oom-killed", summary, situation=situation, details=filter(None, details), evidence=evidence)
