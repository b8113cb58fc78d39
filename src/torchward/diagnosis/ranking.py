"""Separate cause from consequence: of all that went wrong in a job's logs, what ended it?"""

from collections.abc import Sequence
from dataclasses import dataclass

from torchward import causes
from torchward.causes.cause import ANY_FAILURE
from torchward.causes.signs import Standing
from torchward.diagnosis.events import Event, Log, Verdict
from torchward.diagnosis.survival import with_survival

_SYMPTOMS = ("collective-timeout", "worker-crash")


@dataclass(frozen=True)
class Outcome:
    """`root` is why the job ended. `ending` holds the events of that end, in order; it lived through `survived`."""

    root: Event | None
    ending: tuple[Event, ...]
    survived: tuple[Event, ...]


def rank_events(logs: Sequence[Log]) -> Outcome:
    ending: list[Event] = []
    survived: list[Event] = []
    for log in logs:
        for event, went_on in with_survival(log):
            (survived if went_on else ending).append(event)
    if len(logs) > 1:
        ending = _in_order_of_time(ending)
    root = _root_among(ending)
    if root is None and any(event.echo and event.fate != "mild" for event in ending):
        # The job did fail, so the progress after its last error was only output that came late.
        grave = [event for event in survived if event.fate != "mild"]
        root = _root_among([event for event in grave if event.moment.progress == grave[-1].moment.progress])
    if root and root.cause:
        makers = [event for event in survived if event.cause in causes.get(root.cause).follows]
        root = _root_among([event for event in makers if event.standing is Standing.ROOT]) or root
    return Outcome(root, tuple(ending), tuple(survived))


def _in_order_of_time(events: list[Event]) -> list[Event]:
    """Merge several logs' events, if each log tells the time."""
    first_times = {event.source: event.time for event in reversed(events) if event.time}
    if not all(event.source in first_times for event in events):
        return events
    return sorted(events, key=lambda event: event.time or first_times[event.source])


def _root_among(events: Sequence[Event]) -> Event | None:
    """The first failure, of the most telling kind, that is not the consequence of another."""
    for candidates in ([event for event in events if event.fate != "mild"], events):
        free = _without_consequences(candidates)
        tiers = (
            [event for event in free if event.cause and event.verdict and event.verdict.stated],
            [event for event in free if event.standing is Standing.ROOT],
            [event for event in free if event.standing is Standing.AFTERMATH or _is_uncaught_bug(event)],
            [event for event in free if event.standing is Standing.LAST_RESORT and event.is_exception],
            [event for event in reversed(free) if event.is_bug and event.frames and event.fate != "mild"],
            [event for event in free if event.standing is Standing.LAST_RESORT],
            [event for event in reversed(free) if event.is_bug and event.fate != "mild"],
        )
        if first := next((tier[0] for tier in tiers if tier), None):
            return _surest(first, events)
    return None


def _is_uncaught_bug(event: Event) -> bool:
    return event.is_bug and event.fate in ("fatal", "unknown")


def _can_lead(event: Event) -> bool:
    """Whether an event is grave enough for other failures to be put down to it."""
    if event.cause:
        return event.is_exception or event.standing is not Standing.LAST_RESORT
    return event.is_bug and event.fate != "mild" and bool(event.frames or event.fate != "caught")


def _without_consequences(events: Sequence[Event]) -> list[Event]:
    firsts: dict[str | None, tuple[int, Event]] = {}
    for place, event in enumerate(events):
        if _can_lead(event):
            firsts.setdefault(event.cause, (place, event))

    def follows_another(place: int, verdict: Verdict) -> bool:
        follows = causes.get(verdict.cause).follows
        return not verdict.stated and any(
            at < place or _explains_though_later(leader, verdict.cause)
            for cause, (at, leader) in firsts.items()
            if cause != verdict.cause and (cause in follows or ANY_FAILURE in follows)
        )

    return [event for at, event in enumerate(events) if not (event.verdict and follows_another(at, event.verdict))]


def _explains_though_later(leader: Event, follower: str) -> bool:
    """Processes print in any order, so only a sign that the follower could itself have left must come first."""
    return leader.verdict is None or not (
        leader.standing is Standing.LAST_RESORT or follower in leader.verdict.sign.or_else
    )


def _surest(event: Event, others: Sequence[Event]) -> Event:
    """The event that best shows the same failure: one that settles its doubt, or the original of an echo."""
    if event.verdict:
        sign = event.verdict.sign
        doubts = [cause for cause in sign.or_else if sign.confidence != "certain" and cause not in _SYMPTOMS]
        candidates = [event.verdict.cause, *doubts]
    elif event.interrupt:
        candidates = ["preempted"]  # LSF ends a job with SIGINT first.
    else:
        candidates = [] if event.is_exception else ["worker-crash"]
    sure = [other for other in (event, *others) if other.verdict and other.verdict.sign.confidence == "certain"]
    for cause in candidates:
        if same := [other for other in sure if other.cause == cause]:
            return next((other for other in same if not (other.echo and other.is_exception)), same[0])
    return event
