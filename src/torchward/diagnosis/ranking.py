"""Separate cause from consequence: of all that went wrong in a job's logs, what ended it?"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from torchward import causes
from torchward.causes.signs import Standing
from torchward.diagnosis.events import Event, Log, Verdict
from torchward.diagnosis.kinship import broke_off_a_step, points_back_to, spoiled_the_file
from torchward.diagnosis.survival import with_survival

_SYMPTOMS = ("collective-timeout", "worker-crash")
_LINES_OF_A_STEP = 2
"""The other ranks may still report the step that one rank broke off, in a line and in a bar."""
_OWN_EXIT = re.compile(r"srun: error: .{0,200}: Exited with exit code \d\d?$")


@dataclass(frozen=True)
class Outcome:
    """`root` is why the job ended. `ending` holds the events of that end, in order; it lived through `survived`.

    Where the program caught `root`, `made` is the error that it then died of.
    """

    root: Event | None
    ending: tuple[Event, ...]
    survived: tuple[Event, ...]
    made: Event | None = None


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
    if root and (maker := _maker(root, ending, survived)):
        return Outcome(maker, tuple(ending), tuple(survived), made=root)
    return Outcome(root, tuple(ending), tuple(survived))


def _maker(root: Event, ending: Sequence[Event], survived: Sequence[Event]) -> Event | None:
    """The error that a program caught, and that made the one which ended the job."""
    # A sign that any failure leaves tells of its own cause only where it was raised alone.
    telling = (e for e in survived if e.standing is Standing.ROOT or (e.cause == "disk-full" and len(e.chain) < 2))
    if maker := _root_among([event for event in telling if causes.follows(root.cause, event.cause)]):
        return maker
    earlier = [e for e in (*survived, *ending) if e.source == root.source and e.moment < root.moment]
    if root.cause == "collective-timeout":
        last = [event for event in earlier if root.moment.progress - event.moment.progress <= _LINES_OF_A_STEP]
        last += [event for event in ending if event.source != root.source]
        return next(filter(broke_off_a_step, last), None)
    makers = (event for event in earlier if spoiled_the_file(event, root) or points_back_to(root, event))
    return next((_surest(event, earlier) for event in makers), None)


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
        return not verdict.stated and any(
            at < place or _explains_though_later(leader, verdict.cause)
            for cause, (at, leader) in firsts.items()
            if cause != verdict.cause
            and (causes.follows(verdict.cause, cause) or causes.has(verdict.cause, causes.Trait.LOST_PEER))
        )

    first_exit = next((at for at, event in enumerate(events) if _is_own_exit(event)), len(events))
    return [
        event
        for at, event in enumerate(events)
        if not (event.verdict and follows_another(at, event.verdict)) and not (at > first_exit and _is_a_stop(event))
    ]


def _is_own_exit(event: Event) -> bool:
    return event.verdict is None and bool(_OWN_EXIT.search(event.text))


def _is_a_stop(event: Event) -> bool:
    """Whether it is a signal of no stated reason, such as srun sends to all tasks once one has failed."""
    return event.cause == "preempted" and not (event.verdict and event.verdict.sign.confidence == "certain")


def _explains_though_later(leader: Event, follower: str) -> bool:
    """Processes print in any order, so only a sign that the follower could itself have left must come first."""
    if follower == "collective-timeout" and leader.rank is None:
        return False  # A timeout takes minutes, so whatever made it was printed long before.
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
