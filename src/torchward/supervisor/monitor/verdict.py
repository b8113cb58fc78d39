"""Was a SIGKILL the kernel's, for memory? A log can only guess; the kernel counts its kills."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchward import causes
from torchward.causes import Platform
from torchward.findings import Confidence, Evidence, Finding, root_cause
from torchward.findings.units import format_size
from torchward.record.gauges import Reading
from torchward.supervisor.monitor.processes import Process

_CAUSE = "oom-killed"
_KILLED = (137, -9)
_TIGHT = 0.9
_SHELL_PATIENCE_SECONDS = 60  # A script or a launcher may clean up for so long before it passes on a child's 137.
_CONSEQUENCES = frozenset({"worker-crash", "peer-lost", "collective-timeout", "loader-timeout", "hang"})


@dataclass(frozen=True)
class Kill:
    """A kill that the kernel counted as one of the job's processes went. `in_cgroup` rules out other containers."""

    seconds_before_end: float
    in_cgroup: bool
    victim: Process | None
    peak: Reading | None


@dataclass(frozen=True)
class MemoryFacts:
    """An attempt's memory. `fullest` is the last minute's reading that came nearest to a limit.

    `counted` says that the kernel counts kills here, and `others` that it counted one that need not have been ours.
    """

    kill: Kill | None
    counted: bool
    others: bool
    fullest: Reading | None
    largest: Process | None = None
    limit_file: str | None = None
    platforms: frozenset[Platform] = frozenset()

    @property
    def tight(self) -> bool:
        return self.fullest is not None and self.fullest.share >= _TIGHT


def corrected(exit_code: int, findings: Sequence[Finding], facts: MemoryFacts) -> list[Finding]:
    """The log's ranked `findings`, set right by the `facts`."""
    guess = next((f for f in findings if f.cause == _CAUSE and f.severity == "error"), None)
    others = [f for f in findings if f is not guess]
    if (kill := facts.kill) is not None:
        if guess or (exit_code in _KILLED and kill.seconds_before_end <= _SHELL_PATIENCE_SECONDS):
            sure = kill.in_cgroup or (guess is not None and guess.confidence == "certain")
            return [_counted(kill, facts, guess, "certain" if sure else "likely"), *others]
        if kill.in_cgroup and (root := root_cause(others)) and root.cause in _CONSEQUENCES:
            return [_counted(kill, facts, None, "likely"), *others]
        if kill.in_cgroup:
            return [*others, replace(_counted(kill, facts, None, "possible"), severity="warning")]
    if guess is not None and guess.confidence == "certain":  # The log has the killer's own word, maybe another node's.
        return list(findings)
    if guess is None and exit_code not in _KILLED:
        return others
    if facts.tight and (guess or not root_cause(others)):
        return [_uncounted(facts, guess, "likely"), *others]
    if acquittal(exit_code, findings, facts) or root_cause(others):
        return others
    return [*others, _uncounted(facts, guess, "possible")] if guess or facts.others else others


def acquittal(exit_code: int, findings: Sequence[Finding], facts: MemoryFacts) -> str | None:
    """The sentence that clears memory of a SIGKILL, if the facts do."""
    guesses = [f for f in findings if f.cause == _CAUSE and f.severity == "error"]
    if not facts.counted or facts.kill or facts.others or facts.tight or facts.fullest is None:
        return None
    if any(f.confidence == "certain" for f in guesses) or not (guesses or exit_code in _KILLED):
        return None
    return (
        f"The SIGKILL was not for this machine's memory: the kernel counted no such kill, and at most "
        f"{_amounts(facts.fullest)} was in use. A person, a scheduler or another program sent it."
    )


def _counted(kill: Kill, facts: MemoryFacts, guess: Finding | None, confidence: Confidence) -> Finding:
    victim = kill.victim or "a process of the job"
    counter = "cgroup" if kill.in_cgroup else "/proc/vmstat"
    counted = Evidence(counter, "the kernel's oom_kill count rose as the process ended")
    summary = f"The kernel killed {victim} because memory ran out."
    return _finding(summary, confidence, facts, kill.peak, kill.victim, [counted, *(guess.evidence if guess else ())])


def _uncounted(facts: MemoryFacts, guess: Finding | None, confidence: Confidence) -> Finding:
    if facts.tight:
        summary = "A process of the job was killed while memory was nearly full."
    else:
        summary = "A process of the job was killed. Memory was ample when last measured, but may have run out at once."
    return _finding(summary, confidence, facts, facts.fullest, facts.largest, guess.evidence if guess else ())


def _finding(
    summary: str,
    confidence: Confidence,
    facts: MemoryFacts,
    peak: Reading | None,
    process: Process | None,
    evidence: Sequence[Evidence],
) -> Finding:
    details = []
    if peak is not None:
        details.append(
            f"the limit is {format_size(peak.limit)}; the peak that was measured is {format_size(peak.used)}"
        )
    if process is not None:
        details.append(f"{process} last held {format_size(process.resident)}")
    if facts.limit_file is not None:
        details.append(f"the limit is set in {facts.limit_file}")
    situation = causes.Situation(facts.platforms, available=peak.limit if peak else None)
    return causes.finding(
        _CAUSE, summary, confidence=confidence, situation=situation, details=details, evidence=evidence
    )


def _amounts(reading: Reading) -> str:
    return f"{format_size(reading.used)} of {format_size(reading.limit)}"
