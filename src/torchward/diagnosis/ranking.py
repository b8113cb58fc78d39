"""Separate cause from consequence: of all that went wrong in a job's logs, what ended it?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchward import causes
from torchward.causes.cause import ORDINARY_BUG
from torchward.causes.signs import Standing
from torchward.diagnosis.events import Event, Log, Verdict

_PROGRESS_THAT_OUTLIVES = 3
_PROGRESS_THAT_OUTLIVES_A_DEATH = 300
_LINES_THAT_OUTLIVE_A_MESSAGE = 100
_LINES_WITHIN_REACH = 40


@dataclass(frozen=True)
class Outcome:
    """`root` ended the job, as one of the events in `ending`. The job lived through those in `survived`."""

    root: Event | None
    ending: tuple[Event, ...]
    survived: tuple[Event, ...]


def rank_events(logs: Sequence[Log]) -> Outcome:
    ending: list[Event] = []
    survived: list[Event] = []
    for log in logs:
        events = [_in_its_chain(event) for event in log.events]
        last = _LastFailures.of(events)
        for event in events:
            (survived if _was_survived(event, log, last) else ending).append(event)
    if len(logs) > 1 and all(event.time for event in ending):
        ending.sort(key=lambda event: event.time or "")
    root = _root_among(ending)
    if root and root.verdict:
        makers = [event for event in survived if _cause_of(event) in causes.get(root.verdict.cause).follows]
        if made_by := next((event for event in reversed(makers) if _stands(event, Standing.ROOT)), None):
            root = next(event for event in made_by.chain or [made_by] if _cause_of(event) == _cause_of(made_by))
            root = replace(_surest(root, makers), fate="caught")
    return Outcome(root, tuple(ending), tuple(survived))


def is_bug(event: Event) -> bool:
    """An error in its own right that shows no cause of the catalogue."""
    return not event.echo and (event.verdict is None or event.verdict.confidence == "possible")


def _cause_of(event: Event) -> str | None:
    if event.verdict and event.verdict.confidence != "possible":
        return event.verdict.cause
    return ORDINARY_BUG if is_bug(event) else None


def _stands(event: Event, standing: Standing) -> bool:
    return bool(event.verdict and event.verdict.confidence != "possible" and event.verdict.standing is standing)


def _in_its_chain(event: Event) -> Event:
    """A chain is one failure: all its links share a fate, and the links that show no cause echo the one that does."""
    if len(event.chain) < 2:
        return event
    fates = {link.fate for link in event.chain}
    fate = "mild" if event.chain[0].fate == "mild" else "fatal" if "fatal" in fates else event.chain[-1].fate
    explained = any(link.verdict and link.verdict.cause != "peer-lost" for link in event.chain)
    rank = next((link.rank for link in (event, *event.chain) if link.rank is not None), None)
    return replace(event, fate=fate, rank=rank, echo=event.echo or (explained and not event.interrupt))


@dataclass(frozen=True)
class _LastFailures:
    """The last event of a log that failed of itself, the last fatal bug, and the last failure of any kind."""

    own: Event | None
    fatal_bug: Event | None
    any: Event | None

    @classmethod
    def of(cls, events: Sequence[Event]) -> "_LastFailures":
        grave = [event for event in reversed(events) if event.fate != "mild"]
        own = (e for e in grave if e.fate != "caught" and _cause_of(e) not in (None, "peer-lost", "collective-timeout"))
        fatal_bugs = (event for event in grave if event.fate == "fatal" and is_bug(event))
        return cls(next(own, None), next(fatal_bugs, None), next(iter(grave), None))


def _was_survived(event: Event, log: Log, last: _LastFailures) -> bool:
    progress, succeeded = log.progress - event.progress, log.successes > event.successes
    if event.fate == "fatal":
        if last.own and last.own.progress - event.progress >= _PROGRESS_THAT_OUTLIVES:
            return True
        # Standard output is buffered, so a job's first training lines may all land after its traceback.
        enough = _PROGRESS_THAT_OUTLIVES if succeeded else _PROGRESS_THAT_OUTLIVES_A_DEATH
        return (event.progress > 0 or succeeded) and progress >= enough
    if event.fate == "mild":
        failed_later = last.any is not None and last.any.order > event.order
        return progress > 0 or succeeded or (log.progress >= _PROGRESS_THAT_OUTLIVES and not failed_later)
    if progress >= _PROGRESS_THAT_OUTLIVES or (succeeded and (progress > 0 or not event.is_exception)):
        return True
    if event.fate == "caught" and succeeded:
        return True
    if last.fatal_bug and last.fatal_bug.order > event.order:
        between = last.fatal_bug.line - event.line - 3 * len(last.fatal_bug.frames)
        return between > _LINES_WITHIN_REACH or last.fatal_bug.progress > event.progress + 1
    is_last = last.any is not None and last.any.order == event.order
    return is_last and not event.is_exception and log.lines - event.line > _LINES_THAT_OUTLIVE_A_MESSAGE


def _root_among(events: Sequence[Event]) -> Event | None:
    """The first failure of the most telling kind that is not the consequence of another."""
    grave = [event for event in events if event.fate != "mild"]
    if not any(is_bug(event) for event in grave):
        # A library's warning may be all that explains a vague error, as NCCL's do.
        grave += [event for event in events if event.fate == "mild" and _stands(event, Standing.ROOT) and not grave]
    for candidates in (grave, events):
        free = _without_consequences(candidates)
        tiers = (
            [event for event in free if event.verdict and event.verdict.stated and _stands(event, Standing.ROOT)],
            [event for event in free if _stands(event, Standing.ROOT)],
            [event for event in free if _stands(event, Standing.AFTERMATH) or _is_uncaught_bug(event)],
            [event for event in free if _stands(event, Standing.LAST_RESORT)],
            [event for event in reversed(free) if is_bug(event) and event.fate != "mild"],
        )
        if first := next((tier[0] for tier in tiers if tier), None):
            return _surest(first, events)
    return None


def _is_uncaught_bug(event: Event) -> bool:
    return is_bug(event) and event.fate in ("fatal", "unknown")


def _without_consequences(events: Sequence[Event]) -> list[Event]:
    firsts: dict[str | None, tuple[int, Event]] = {}
    for place, event in enumerate(events):
        if event.fate != "mild" or event.verdict:
            firsts.setdefault(_cause_of(event), (place, event))

    def follows_another(place: int, verdict: Verdict) -> bool:
        leaders = (firsts[cause] for cause in causes.get(verdict.cause).follows if cause in firsts)
        return any(at < place or _cannot_be_mistaken(leader, verdict.cause) for at, leader in leaders)

    return [event for at, event in enumerate(events) if not (event.verdict and follows_another(at, event.verdict))]


def _cannot_be_mistaken(leader: Event, follower: str) -> bool:
    """Whether `leader` explains `follower` even though it was printed later."""
    verdict = leader.verdict
    return verdict is None or (verdict.standing is not Standing.LAST_RESORT and follower not in verdict.sign.or_else)


def _surest(event: Event, others: Sequence[Event]) -> Event:
    """The event itself, unless it left a doubt that another event settles."""
    if event.verdict is None or event.verdict.confidence == "certain":
        return event
    for cause in (event.verdict.cause, *event.verdict.sign.or_else):
        for other in others:
            if other.verdict and (other.verdict.cause, other.verdict.confidence) == (cause, "certain"):
                if other.verdict.standing <= max(event.verdict.standing, Standing.ROOT) and cause != "peer-lost":
                    return other
    return event
