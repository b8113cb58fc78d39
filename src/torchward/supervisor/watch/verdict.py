"""Was a SIGKILL the kernel's, for memory? A log can only guess; the kernel counts its kills."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchward import causes
from torchward.causes import Platform
from torchward.findings import Confidence, Evidence, Finding, root_cause
from torchward.findings.units import format_size
from torchward.record.gauges import Reading
from torchward.supervisor.ranking import AFTERMATH
from torchward.supervisor.watch.processes import Process

TIGHT = 0.9
"""From this part of a limit on, memory is not ample."""

_CAUSE = "oom-killed"
_KILLED = (137, -9)
_CLEAN_UP_SECONDS = 60  # A script or a launcher may go on for so long after its child was killed.


@dataclass(frozen=True)
class Kill:
    """A kill that the kernel counted as the job's processes `gone` ended. `in_cgroup` rules out other containers."""

    seconds_before_end: float
    in_cgroup: bool
    gone: tuple[Process, ...]
    peak: Reading | None


@dataclass(frozen=True)
class MemoryFacts:
    """An attempt's memory. `fullest` is the last minute's reading that came nearest to a limit.

    `counted` says that the kernel counts kills here, and `others` that it lately counted one, maybe not ours.
    """

    kill: Kill | None
    counted: bool
    others: bool
    fullest: Reading | None
    processes: tuple[Process, ...] = ()
    limit_file: str | None = None
    platforms: frozenset[Platform] = frozenset()

    @property
    def tight(self) -> bool:
        return self.fullest is not None and self.fullest.share >= TIGHT


def corrected(exit_code: int, findings: Sequence[Finding], facts: MemoryFacts) -> list[Finding]:
    """The log's ranked `findings`, set right by the `facts`."""
    guess = _guess(findings)
    rest = [f for f in findings if f.cause != _CAUSE or f.severity != "error"]
    root = root_cause(rest)
    proven = guess is not None and guess.confidence == "certain"  # The killer's own word, maybe from another node.
    if (kill := facts.kill) is not None:
        recent = kill.seconds_before_end <= _CLEAN_UP_SECONDS
        if guess or (recent and exit_code in _KILLED):
            return [_counted(kill, facts, guess, "certain" if kill.in_cgroup or proven else "likely"), *rest]
        if kill.in_cgroup and (root.cause in AFTERMATH if root else recent):
            return [_counted(kill, facts, None, "likely"), *rest]
        if kill.in_cgroup:
            return [*rest, replace(_counted(kill, facts, None, "possible"), severity="warning")]
    if proven or (guess is None and exit_code not in _KILLED):
        return list(findings)
    if root is not None and root.cause not in AFTERMATH:
        return rest
    if facts.tight:
        # Where the kernel denies it, a scheduler or a daemon may still have killed for memory.
        denied = facts.counted and not facts.others
        return [_uncounted(facts, guess, "possible" if denied else "likely"), *rest]
    if acquittal(exit_code, findings, facts) or not (guess or facts.others):
        return rest
    return [*rest, _uncounted(facts, guess, "possible")]


def acquittal(exit_code: int, findings: Sequence[Finding], facts: MemoryFacts) -> str | None:
    """The sentence that clears memory of a SIGKILL, if the facts do."""
    guess = _guess(findings)
    suspected = guess.confidence != "certain" if guess else exit_code in _KILLED
    if not suspected or not facts.counted or facts.kill or facts.others or facts.tight or facts.fullest is None:
        return None
    used, limit = map(format_size, facts.fullest)
    return (
        f"The SIGKILL was not for this machine's memory: the kernel counted no such kill, and {used} of {limit} "
        "was in use. A person, a scheduler or another program sent it."
    )


def _guess(findings: Sequence[Finding]) -> Finding | None:
    return next((f for f in findings if f.cause == _CAUSE and f.severity == "error"), None)


def _counted(kill: Kill, facts: MemoryFacts, guess: Finding | None, confidence: Confidence) -> Finding:
    victim = _victim(kill.gone, guess)
    counter = "cgroup" if kill.in_cgroup else "/proc/vmstat"
    count = Evidence(counter, "the kernel's oom_kill count rose as the process ended")
    return _finding(
        f"The kernel killed {victim or 'a process of the job'} because memory ran out.",
        confidence,
        facts,
        kill.peak,
        f"it last held {format_size(victim.resident)}" if victim else _largest(kill.gone),
        [count, *(guess.evidence if guess else ())],
    )


def _uncounted(facts: MemoryFacts, guess: Finding | None, confidence: Confidence) -> Finding:
    if facts.tight:
        summary = "A process of the job was killed while memory was nearly full."
    else:
        summary = (
            "A process of the job was killed. Memory was not short when last measured, but may have run out since."
        )
    evidence = guess.evidence if guess else ()
    return _finding(summary, confidence, facts, facts.fullest, _largest(facts.processes), evidence)


def _victim(gone: Sequence[Process], guess: Finding | None) -> Process | None:
    """The process that the log names; where it tells of no kill, one so large that the kernel had no other choice."""
    if guess is not None:
        numbers = {number for evidence in guess.evidence for number in re.findall(r"\d+", evidence.text)}
        return next((process for process in gone if str(process.pid) in numbers), None)
    total = sum(process.resident for process in gone)
    return next((process for process in gone if process.resident > 2 / 3 * total), None)


def _largest(processes: Sequence[Process]) -> str | None:
    largest = max(processes, key=lambda process: process.resident, default=None)
    return f"the largest process was {largest}, with {format_size(largest.resident)}" if largest else None


def _finding(
    summary: str,
    confidence: Confidence,
    facts: MemoryFacts,
    peak: Reading | None,
    process: str | None,
    evidence: Sequence[Evidence],
) -> Finding:
    details = (
        process,
        f"the limit is {format_size(peak.limit)}; the measured peak is {format_size(peak.used)}" if peak else None,
        f"the limit is set in {facts.limit_file}" if facts.limit_file else None,
    )
    return causes.finding(
        _CAUSE,
        summary,
        confidence=confidence,
        situation=causes.Situation(facts.platforms, available=peak.limit if peak else None),
        details=filter(None, details),
        evidence=evidence,
    )
