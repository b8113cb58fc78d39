"""Turn a ranking into a `Diagnosis`: findings with their evidence, details and fixes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from torchward import causes
from torchward.causes import Platform, Situation, Trait
from torchward.causes.situation import LIBRARIES
from torchward.diagnosis.events import FailureEvent, Frame, SignMatch
from torchward.diagnosis.evidence import evidence_for
from torchward.diagnosis.mistakes import is_mistake
from torchward.diagnosis.parse.crash_stacks import is_crash
from torchward.diagnosis.parse.frames import user_frame
from torchward.diagnosis.parse.line_kinds import is_personal
from torchward.diagnosis.rank.causality import is_consequence
from torchward.diagnosis.rank.log_order import LogRanking, Ranking
from torchward.findings import Evidence, Finding
from torchward.findings.finding import as_warning
from torchward.findings.job import Job, current_job
from torchward.findings.units import count

_MOST_EVIDENCE = 3
_MOST_LOG_WARNINGS = 3
_MOST_CONTEXT, _LONGEST_CONTEXT = 8, 2000


class OrdinaryError(NamedTuple):
    """An exception that matches no cause, with the innermost frame of the user's own code.

    `sample` and `consequence` are sentences that name the failing dataset sample and a later error that this caused.
    `is_mistake` means that there is evidence of a mistake in the program. Otherwise its cause is not known.
    """

    evidence: Evidence
    frame: Frame | None
    sample: str | None = None
    consequence: str | None = None
    is_mistake: bool = False

    @property
    def type(self) -> str:
        """The exception's class, as Python prints it."""
        return re.split(r"[:(]", self.evidence.text)[0]

    def to_dict(self) -> dict[str, Any]:
        frame = self.frame and self.frame._asdict()
        return {"type": self.type, **asdict(self.evidence), "frame": frame, "in_program": self.is_mistake}


@dataclass(frozen=True)
class Diagnosis:
    """Why a job failed."""

    findings: tuple[Finding, ...] = ()  # The root cause first, then other candidates, then warnings.
    exception: OrdinaryError | None = None  # The ordinary error that ended the job, if no cause did.
    interrupted: bool = False  # Whether a person stopped the job.
    situation: Situation | None = None  # The path and message of the first finding, if it came from a log.
    crash: Evidence | None = None  # An error that native code printed, such as one of CUDA's, that no cause explains.

    def masked(self) -> "Diagnosis":
        """Return a copy to show to the user, with tokens, keys and passwords masked. Evidence is masked already."""
        if not self.findings and not self.exception:
            return self
        from torchward.record.masking import mask_finding, mask_text

        if error := self.exception:
            frame = error.frame and error.frame._replace(source=mask_text(error.frame.source))
            error = error._replace(frame=frame, sample=error.sample and mask_text(error.sample))
        return replace(self, findings=tuple(map(mask_finding, self.findings)), exception=error)


def to_diagnosis(ranking: Ranking, platforms: frozenset[Platform], *, complete: bool, live: bool) -> Diagnosis:
    """Describe a ranking.

    `complete` is false if some repeated errors were not counted. `live` means that the failure is of the job that this
    process belongs to or supervises, rather than of some other log.
    """
    setting = Situation(platforms, job=current_job() if live else Job())
    if setting.is_here:  # Words in the job's own output say less than the machine does.
        from torchward.host.platforms import current_platforms  # `explain` on a log starts faster without `host`.

        setting = replace(setting, platforms=current_platforms() | (platforms & LIBRARIES))
    logs, first = ranking.logs, next(iter(ranking.errors), None)
    findings: dict[str, Finding] = {}
    situation = exception = crash = None
    for event in ranking.errors:
        described: Iterable[Finding] = [event.finding] if event.finding else []
        if event.match and not event.finding:
            related = [e for e in logs.ending if e.cause == event.cause or e is logs.fatal_consequence]
            own_situation = _situation(
                event, setting, [e for e in related if e.impact != "minor" or e.has(Trait.SETUP)]
            )
            situation = own_situation if event is first else situation
            described = _errors(event, event.match, own_situation, logs, complete)
        for finding in described:
            findings.setdefault(finding.cause, finding)
    if first and first.match is None and first.is_exception:
        consequence = _consequence(logs.fatal_consequence, first) if logs.fatal_consequence else None
        exception = OrdinaryError(evidence_for(first), _frame(first), _sample([first]), consequence, is_mistake(first))
    elif first and first.match is None:
        crash = evidence_for(first)
    errors = list(findings.values())
    warnings = _warnings(ranking, errors, setting)
    return Diagnosis((*errors, *warnings), exception, ranking.interrupted, situation, crash)


def _frame(event: FailureEvent) -> Frame | None:
    return next(filter(None, (user_frame(link.frames) for link in (event, *event.chain))), None)


def _sample(events: Sequence[FailureEvent]) -> str | None:
    return next((link.sample for event in events for link in (event, *event.chain) if link.sample), None)


def _situation(event: FailureEvent, setting: Situation, related: Sequence[FailureEvent] = ()) -> Situation:
    path = next((link.path for link in (event, *event.chain, *related) if link.path), None)
    frames = next((link.frames for link in (event, *event.chain, *related) if link.frames), ())
    trace = "\n".join(f"{frame.location} {frame.source}" for frame in frames)
    others = dict.fromkeys(other.text[:_LONGEST_CONTEXT] for other in (*event.chain, *related) if other is not event)
    context = "\n".join(list(others)[:_MOST_CONTEXT])
    situation = replace(setting, path=path, message=" ".join(event.text.split()), context=context, trace=trace)
    is_write = event.has(Trait.FAILED_WRITE | Trait.REFUSED_WRITE)
    if is_write and situation.is_here:
        from torchward.host.disks.room import with_disk_facts

        return with_disk_facts(situation)
    return situation


def _errors(
    root: FailureEvent, match: SignMatch, situation: Situation, logs: LogRanking, complete: bool
) -> Iterator[Finding]:
    """Yield the finding for an event, then one for each other cause that leaves the same sign."""
    cause = causes.get(match.cause)
    same = [event for event in logs.ending if event.match and event.match.cause == cause.id]
    evidence = _distinct_evidence(root, same)
    found = causes.finding(
        cause.id,
        cause.summary,
        confidence=match.sign.confidence,
        situation=situation,
        details=[*(cause.details(situation) if cause.details else ()), *_circumstances(root, same, logs, complete)],
        evidence=evidence,
    )
    if match.alternatives and cause.confirm:  # A likely cause starts with the fix that is likely to work.
        confirm = cause.confirm(situation)
        fixes = (confirm, *found.fixes) if found.confidence == "possible" else (*found.fixes, confirm)
        found = replace(found, fixes=tuple(dict.fromkeys(fixes)))
    yield found
    for other in map(causes.get, match.alternatives):
        yield causes.finding(other.id, other.summary, confidence="possible", situation=situation, evidence=evidence[:1])


def _distinct_evidence(root: FailureEvent, others: Sequence[FailureEvent]) -> list[Evidence]:
    """Quote the first event with each message, so that the same error on 512 ranks is shown once."""
    firsts: dict[str, FailureEvent] = {}
    for event in (root, *others):
        key = "".join(filter(str.isalpha, event.text[:100]))[:40]
        if key not in firsts and (event is root or not (_is_prose(event) or event.text.startswith("frame #"))):
            firsts[key] = event
    return [evidence_for(event) for event in list(firsts.values())[:_MOST_EVIDENCE]]


def _is_prose(event: FailureEvent) -> bool:
    return not event.is_exception and not event.finding and is_personal(event.text)


def _circumstances(root: FailureEvent, same: Sequence[FailureEvent], logs: LogRanking, complete: bool) -> Iterator[str]:
    """Say where the error was raised, which rank failed first, and which error was only a consequence."""
    crashes = (e for e in (root, *logs.ending) if e.frames and e.impact != "minor" and is_crash(e.text))
    if root.has(Trait.DEAD_WORKER | Trait.BREAKS_PROCESS) and (crash := next(crashes, None)):
        inner, own = crash.frames[-1], _frame(crash)
        yield f"It crashed at {inner}" + (f", called from {own}." if own and own != inner else ".")
    elif frame := _frame(root):
        yield f"Raised from {frame}."
    if sample := _sample([root, *same]):
        yield sample
    others = sorted({event.rank for event in same if event.rank is not None} - {root.rank})
    if root.rank is not None and others:
        also = count(len(others), "other rank") if len(others) > 1 else f"rank {others[0]}"
        yield f"Rank {root.rank} reported it first, then {'' if complete else 'at least '}{also}."
    elif root.rank is not None and not root.has(Trait.LOST_PEER | Trait.RANK_TIMEOUT):
        yield f"Rank {root.rank} failed first."
    consequences = (e for e in logs.ending if e.cause != root.cause and is_consequence(e, root))
    consequences = (e for e in consequences if not (_is_prose(e) or is_crash(e.text)))
    if first := logs.fatal_consequence or next(consequences, None):
        yield _consequence(first, root)


def _consequence(event: FailureEvent, root: FailureEvent) -> str:
    where = f"line {event.line}" if event.source == root.source else f"{event.source}:{event.line}"
    # Naming a stop or a failed write here would be wrong: the event only looked like one.
    labels = [event.cause] if event.cause and not event.has(Trait.STOP_REQUEST | Trait.FAILED_WRITE) else []
    labels += [] if event.rank is None else [f"on rank {event.rank}"]
    what = f" ({', '.join(labels)})" if labels else ""
    return f"The error at {where}{what} is a consequence."


def _warnings(ranking: Ranking, errors: Sequence[Finding], setting: Situation) -> Iterator[Finding]:
    """Yield a warning for each new cause. The guard's is shown even beside the log's, as it may name a rescued file."""
    shown = {finding.cause for finding in errors}
    observed = {event.finding.cause for event in ranking.errors if event.finding}
    from_log = 0
    for event in ranking.warnings:
        if event.match is None or event.match.cause in (observed if event.finding else shown) or _is_prose(event):
            continue
        cause = causes.get(event.match.cause)
        shown.add(cause.id)
        if event.finding:
            observed.add(cause.id)
            yield as_warning(event.finding)
        elif (from_log := from_log + 1) <= _MOST_LOG_WARNINGS:
            yield causes.finding(
                cause.id,
                cause.summary,
                confidence=event.match.sign.confidence,
                severity="warning",
                situation=_situation(event, setting),
                details=[
                    "The job continued after this." if event in ranking.logs.survived else "The log shows this too."
                ],
                evidence=[evidence_for(event)],
            )
