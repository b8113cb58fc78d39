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
from torchward.diagnosis.ranking import Outcome, rank_events
from torchward.findings import Evidence, Finding
from torchward.findings.units import count

_LONGEST_EVIDENCE = 240
_EVIDENCE_HEAD = 50
_MOST_EVIDENCE = 3
_MOST_WARNINGS = 3


@dataclass(frozen=True)
class OrdinaryError:
    """An exception that is no failure of the machine, and the innermost frame of the user's own code."""

    evidence: Evidence
    frame: Frame | None
    sample: str | None = None
    consequence: str | None = None

    @property
    def type(self) -> str:
        """The exception's class, as Python prints it."""
        return re.split(r"[:(]", self.evidence.text)[0]

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.type, **asdict(self.evidence), "frame": self.frame and self.frame._asdict()}


@dataclass(frozen=True)
class Diagnosis:
    """`findings` is ranked. `interrupted` means that a person stopped the job. `situation` is the first error's.

    `crash` is a native crash, such as a segmentation fault, that no cause explains.
    """

    findings: tuple[Finding, ...] = ()
    exception: OrdinaryError | None = None
    interrupted: bool = False
    situation: Situation | None = None
    crash: Evidence | None = None


def diagnose(logs: Sequence[Log], platforms: frozenset[Platform] = frozenset()) -> Diagnosis:
    """Read `logs` as one job's. `platforms` adds to those that the logs show."""
    outcome = rank_events(logs)
    platforms = platforms.union(*(log.platforms for log in logs))
    grave = [event for event in outcome.ending if event.fate != "mild"]
    guesses = (e for e in grave if e.verdict and e.cause != "preempted")
    echoes = (e for e in grave if _is_users_exception(e))
    shown = outcome.root or next(guesses, None) or next(echoes, None)
    findings: list[Finding] = []
    situation = exception = crash = None
    if shown and shown.verdict:
        alike = [event for event in grave if event.cause == shown.cause or event is outcome.made]
        situation = _situation(shown, platforms, alike)
        findings += _errors(shown, shown.verdict, situation, outcome, all(log.complete for log in logs))
    elif shown and shown.is_exception and not shown.interrupt:
        consequence = _consequence(outcome.made, shown) if outcome.made else None
        exception = OrdinaryError(_evidence(shown), _frame(shown), _sample([shown]), consequence)
    elif shown and not shown.interrupt:
        crash = _evidence(shown)
    findings += _warnings(outcome, {finding.cause for finding in findings}, platforms)
    return Diagnosis(tuple(findings), exception, bool(shown and shown.interrupt), situation, crash)


def _is_users_exception(event: Event) -> bool:
    return event.is_exception and not any(word in event.text for word in ("ChildFailed", "ProcessExited", "CalledProc"))


def _frame(event: Event) -> Frame | None:
    return next(filter(None, (users_frame(link.frames) for link in (event, *event.chain))), None)


def _sample(events: Sequence[Event]) -> str | None:
    return next((link.sample for event in events for link in (event, *event.chain) if link.sample), None)


def _situation(event: Event, platforms: frozenset[Platform], alike: Sequence[Event] = ()) -> Situation:
    path = next((link.path for link in (event, *event.chain, *alike) if link.path), None)
    return Situation(platforms, path=path, message=" ".join(event.text.split()))


def _evidence(event: Event) -> Evidence:
    """An event's text on one line: of a long one, the start and the part that shows the cause."""
    text, offset = event.text, event.verdict.offset if event.verdict else 0
    if len(text) > _LONGEST_EVIDENCE and offset > _LONGEST_EVIDENCE // 2:
        text = f"{text[:_EVIDENCE_HEAD].rpartition(' ')[0]} ... {text[offset:]}"
    text = " ".join(text.split())
    if len(text) > _LONGEST_EVIDENCE:
        text = f"{text[:_LONGEST_EVIDENCE].rsplit(' ', 1)[0]} ..."
    return Evidence(event.source, text, event.line, event.rank)


def _errors(root: Event, verdict: Verdict, situation: Situation, outcome: Outcome, complete: bool) -> Iterator[Finding]:
    """The root cause, then the other causes that leave the same sign."""
    cause = causes.get(verdict.cause)
    alike = [event for event in outcome.ending if event.verdict and event.verdict.cause == cause.id]
    candidates = verdict.sign.or_else if verdict.sign.confidence != "certain" else ()
    details = [*(cause.details(situation) if cause.details else ()), *_story(root, alike, outcome, complete)]
    yield causes.finding(
        cause.id,
        cause.summary,
        confidence=verdict.sign.confidence,
        situation=situation,
        details=details,
        evidence=_distinct([root, *(event for event in alike if not event.text.startswith("frame #"))]),
        fixes=[cause.confirm(situation)] if candidates and cause.confirm else [],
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
    if sample := _sample([root, *alike]):
        yield sample
    others = sorted({event.rank for event in alike if event.rank is not None} - {root.rank})
    if root.rank is not None and others:
        also = count(len(others), "other rank") if len(others) > 1 else f"rank {others[0]}"
        yield f"Rank {root.rank} reported it first, then {'' if complete else 'at least '}{also}."
    elif root.rank is not None and root.cause not in ("peer-lost", "collective-timeout"):
        yield f"Rank {root.rank} failed first."
    followers = (event for event in outcome.ending if event.cause != root.cause and _follows(event, root))
    if first := outcome.made or next(followers, None):
        yield _consequence(first, root)


def _consequence(event: Event, root: Event) -> str:
    where = f"line {event.line}" if event.source == root.source else f"{event.source}:{event.line}"
    # A stop or a failed write was only taken for a cause that it is now known not to have.
    known = [] if event.cause in (None, "preempted", "disk-full") else [f"{event.cause}"]
    known += [] if event.rank is None else [f"on rank {event.rank}"]
    what = f" ({', '.join(known)})" if known else ""
    return f"The error at {where}{what} is a consequence."


def _follows(event: Event, root: Event) -> bool:
    if event.verdict is None or event.cause is None or root.cause is None:
        return False
    return (
        event.standing is not Standing.ROOT
        or causes.follows(event.cause, root.cause)
        or root.cause in event.verdict.sign.or_else
    )


def _warnings(outcome: Outcome, reported: set[str], platforms: frozenset[Platform]) -> Iterator[Finding]:
    """Failures of the machine that did not end the job."""
    root = outcome.root
    beside = [e for e in outcome.ending if root and not _follows(e, root) and not (e.chain and e.chain is root.chain)]
    beside = [event for event in beside if event is not outcome.made]
    shown: dict[str, tuple[Event, Verdict]] = {}
    for event in (*outcome.survived, *beside):
        if event.verdict and event.standing is Standing.ROOT and event.verdict.cause not in reported:
            shown.setdefault(event.verdict.cause, (event, event.verdict))
    for event, verdict in list(shown.values())[:_MOST_WARNINGS]:
        yield causes.finding(
            verdict.cause,
            causes.get(verdict.cause).summary,
            confidence=verdict.sign.confidence,
            severity="warning",
            situation=_situation(event, platforms),
            details=["The log shows this too." if event in beside else "The job went on after this."],
            evidence=[_evidence(event)],
        )
