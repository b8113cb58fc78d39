"""Word the outcome of a job's logs as findings."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torchward import causes
from torchward.causes import Platform, Situation
from torchward.causes.signs import Standing
from torchward.diagnosis.events import Event, Log, Verdict
from torchward.diagnosis.frames import Frame, users_frame
from torchward.diagnosis.ranking import Outcome, is_bug, rank_events
from torchward.diagnosis.surroundings import failed_path
from torchward.findings import Evidence, Finding
from torchward.findings.units import count

_LONGEST_EVIDENCE = 240
_MOST_EVIDENCE = 3
_MOST_WARNINGS = 3
_RANKS_NAMED = 4


@dataclass(frozen=True)
class OrdinaryError:
    """An exception that is no failure of the machine, and the innermost frame of the user's own code."""

    evidence: Evidence
    frame: Frame | None
    sample: str | None = None

    @property
    def type(self) -> str:
        """The exception's class, as Python prints it."""
        return re.split(r"[:(]", self.evidence.text)[0]

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, **asdict(self.evidence), "frame": self.frame and self.frame._asdict()}


@dataclass(frozen=True)
class Diagnosis:
    """`findings` is ranked. `interrupted` means that a person stopped the job. `situation` is the first finding's."""

    findings: tuple[Finding, ...] = ()
    exception: OrdinaryError | None = None
    interrupted: bool = False
    situation: Situation | None = None


def diagnose(logs: Sequence[Log], platforms: frozenset[Platform] = frozenset()) -> Diagnosis:
    """Read `logs` as one job's. `platforms` adds to those that the logs show."""
    outcome = rank_events(logs)
    root = outcome.root
    platforms = platforms.union(*(log.platforms for log in logs))
    findings: list[Finding] = []
    situation = exception = None
    doubt = next((event for event in outcome.ending if event.verdict and is_bug(event)), None)
    shown = root if root and not is_bug(root) else doubt if root in (None, doubt) else None
    if shown and shown.verdict:
        situation = _situation(shown, shown.verdict, platforms)
        findings += _errors(shown, shown.verdict, situation, outcome, all(log.complete for log in logs))
    elif error := root or next((event for event in outcome.ending if _is_users_echo(event)), None):
        exception = None if error.interrupt else OrdinaryError(_evidence(error), _frame(error), _sample(error))
    findings += _warnings(outcome, {finding.cause for finding in findings}, platforms)
    return Diagnosis(tuple(findings), exception, bool(root and root.interrupt), situation)


def _frame(event: Event) -> Frame | None:
    return next(filter(None, (users_frame(link.frames) for link in (event, *event.chain))), None)


def _sample(event: Event) -> str | None:
    return next((link.sample for link in (event, *event.chain) if link.sample), None)


def _is_users_echo(event: Event) -> bool:
    return event.is_exception and event.fate != "mild" and "ChildFailedError" not in event.text


def _situation(event: Event, verdict: Verdict, platforms: frozenset[Platform]) -> Situation:
    of_a_checkpoint = causes.get(verdict.cause) in causes.group("checkpoint")
    path = failed_path(event) or (event.last_loaded if of_a_checkpoint else None)
    return Situation(platforms, path=path, message=event.text)


def _evidence(event: Event) -> Evidence:
    text = " ".join(event.text.split())
    if len(text) > _LONGEST_EVIDENCE:
        start = max(0, min(event.proof_at - _LONGEST_EVIDENCE // 3, len(text) - _LONGEST_EVIDENCE))
        text = text if start < _LONGEST_EVIDENCE // 2 else f"{text[:60]} ... {text[start:]}"
        text = text if len(text) <= _LONGEST_EVIDENCE else f"{text[:_LONGEST_EVIDENCE]} ..."
    return Evidence(event.source, text, event.line, event.rank)


def _errors(root: Event, verdict: Verdict, situation: Situation, outcome: Outcome, complete: bool) -> Iterator[Finding]:
    cause = causes.get(verdict.cause)
    alike = [event for event in outcome.ending if event.verdict and event.verdict.cause == cause.id]
    candidates = verdict.sign.or_else if verdict.confidence != "certain" else ()
    details = [*(cause.details(situation) if cause.details else ()), *_story(root, alike, outcome, complete)]
    if candidates:
        details.append(f"The log alone does not rule out {' or '.join(candidates)}.")
    yield causes.finding(
        cause.id,
        cause.summary,
        confidence=verdict.confidence,
        situation=situation,
        details=details,
        evidence=_distinct([root, *alike]),
        fixes=[cause.tell_apart(situation)] if candidates and cause.tell_apart else [],
    )
    for other in map(causes.get, candidates):
        yield causes.finding(
            other.id, other.summary, confidence="possible", situation=situation, evidence=[_evidence(root)]
        )


def _distinct(events: Sequence[Event]) -> list[Evidence]:
    """The first event of each wording, so that the same error on 512 ranks is shown once."""
    firsts: dict[str, Event] = {}
    for event in events:
        firsts.setdefault("".join(filter(str.isalpha, event.text[:100]))[:40], event)
    return [_evidence(event) for event in list(firsts.values())[:_MOST_EVIDENCE]]


def _story(root: Event, alike: Sequence[Event], outcome: Outcome, complete: bool) -> Iterator[str]:
    """Where it happened, who failed first, and what only followed."""
    if frame := _frame(root):
        yield f"Raised from {frame}."
    if sample := next(filter(None, map(_sample, (root, *alike))), None):
        yield sample
    others = sorted({event.rank for event in alike if event.rank is not None} - {root.rank})
    a_victim = root.verdict is not None and root.verdict.cause in ("peer-lost", "collective-timeout")
    if root.rank is not None and others:
        also = count(len(others), "other rank") if len(others) > 1 else f"rank {others[0]}"
        yield f"Rank {root.rank} reported it first, then {'' if complete else 'at least '}{also}."
    elif root.rank is not None and not a_victim:
        yield f"Rank {root.rank} failed first."
    consequences = [event for event in outcome.ending if event.verdict and event not in alike and _follows(event, root)]
    if consequences:
        first = consequences[0]
        where = f"line {first.line}" if first.source == root.source else f"{first.source}:{first.line}"
        what = first.verdict.cause if first.verdict else ""
        yield f"The error at {where} ({what}{f' on rank {first.rank}' if first.rank is not None else ''}) is a consequence."


def _follows(event: Event, root: Event) -> bool:
    if event.verdict is None or root.verdict is None:
        return False
    return event.verdict.standing is not Standing.ROOT or root.verdict.cause in causes.get(event.verdict.cause).follows


def _warnings(outcome: Outcome, reported: set[str], platforms: frozenset[Platform]) -> Iterator[Finding]:
    """Failures of the machine that did not end the job."""
    others = [event for event in outcome.ending if outcome.root and not _follows(event, outcome.root)]
    latest: dict[str, tuple[Event, Verdict]] = {}
    for event in (*outcome.survived, *others):
        verdict = event.verdict
        if verdict and verdict.standing is Standing.ROOT and verdict.cause not in reported:
            known = latest.get(verdict.cause)
            if known is None or (known[1].confidence != "certain" and verdict.confidence == "certain"):
                latest[verdict.cause] = event, verdict
    for event, verdict in list(latest.values())[:_MOST_WARNINGS]:
        yield causes.finding(
            verdict.cause,
            causes.get(verdict.cause).summary,
            confidence=verdict.confidence,
            severity="warning",
            situation=_situation(event, verdict, platforms),
            details=["The job went on after this." if event in outcome.survived else "The log shows this too."],
            evidence=[_evidence(event)],
        )
