"""Find the failure that a job's logs end in, by separating causes from their consequences."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchward import causes
from torchward.causes import Trait
from torchward.causes.signs import Priority
from torchward.diagnosis.events import FailureEvent, Log, SignMatch
from torchward.diagnosis.rank.causality import abandoned_a_step, broke_the_file, led_to, refers_to
from torchward.diagnosis.rank.survival import with_survival
from torchward.findings.patterns import lazy_compile

_LINES_PER_STEP = 2
"""After one rank abandons a step, the others may still report that step in one line and one progress bar."""
_TASK_EXITED = lazy_compile(r"srun: error: .{0,200}: Exited with exit code \d\d?$")
_LAUNCHER_ERRORS = ("ChildFailed", "ProcessExited", "CalledProc")


class LogRanking(NamedTuple):
    """How the events in a job's logs relate to each other."""

    root: FailureEvent | None  # The best explanation of the end: a cause, an ordinary bug, or failing those a guess.
    ending: tuple[FailureEvent, ...]  # The events that belong to that end, in order.
    survived: tuple[FailureEvent, ...]  # The events after which the job continued.
    fatal_consequence: FailureEvent | None = None  # If the program caught `root`, the error that it then died of.


@dataclass(eq=False, repr=False)
class Ranking:
    """The result of the ranker."""

    logs: LogRanking
    errors: list[FailureEvent]  # What may have ended the job, best first. The first may be an ordinary bug.
    warnings: list[FailureEvent] = field(default_factory=list)  # Failures that did not end the job.
    interrupted: bool = False  # Whether a person stopped the job.

    @property
    def root(self) -> FailureEvent | None:
        """The first error whose cause is at least likely."""
        return next((event for event in self.errors if event.cause), None)


def rank_logs(logs: Sequence[Log]) -> LogRanking:
    ending: list[FailureEvent] = []
    survived: list[FailureEvent] = []
    for log in logs:
        for event, continued in with_survival(log):
            (survived if continued else ending).append(event)
    if len(logs) > 1:
        ending = _sorted_by_time(ending)
    root = _root_among(ending)
    if root is None and any(event.is_secondary and event.impact != "minor" for event in ending):
        # The job did fail, so the progress after its last error was only buffered output.
        serious = [event for event in survived if event.impact != "minor"]
        root = _root_among([event for event in serious if event.position.progress == serious[-1].position.progress])
    if root and (caught := _caught_cause(root, ending, survived)):
        return LogRanking(caught, tuple(ending), tuple(survived), fatal_consequence=root)
    return LogRanking(root or _best_guess(ending), tuple(ending), tuple(survived))


def _sorted_by_time(events: list[FailureEvent]) -> list[FailureEvent]:
    """Merge the events of several logs, if every log has timestamps."""
    first_times = {event.source: event.time for event in reversed(events) if event.time}
    if not events or not all(event.source in first_times for event in events):
        return events
    reference = max(first_times.values(), key=lambda time: time.year or 0)

    def key(event: FailureEvent) -> tuple[int, int, int, str]:
        year, month, day, clock = event.time or first_times[event.source]
        # A timestamp without a year gets the year that puts it nearest to the reference.
        return year or (reference.year or 0) + round((reference.month - month) / 12), month, day, clock

    return sorted(events, key=key)


def _root_among(events: Sequence[FailureEvent]) -> FailureEvent | None:
    """Return the first failure of the highest tier that is not a consequence of another failure."""
    for candidates in ([event for event in events if event.impact != "minor"], events):
        free = _without_consequences(candidates)
        bugs = [event for event in reversed(free) if event.is_bug and event.impact != "minor"]
        tiers = (
            [event for event in free if event.cause and event.match and event.match.from_torchward],
            [event for event in free if event.priority is Priority.ROOT],
            [event for event in free if event.priority is Priority.SIDE_EFFECT or _is_uncaught_bug(event)],
            [event for event in free if event.priority is Priority.LAST_RESORT and event.is_exception],
            [event for event in bugs if event.frames],
            [event for event in free if event.priority is Priority.LAST_RESORT],
            bugs,
        )
        if first := next((tier[0] for tier in tiers if tier), None):
            return _clearest(first, events)
    return None


def _best_guess(ending: Sequence[FailureEvent]) -> FailureEvent | None:
    """Return a sign that is only possible, or else a secondary exception that did not come from a launcher."""
    serious = [event for event in ending if event.impact != "minor"]
    guesses = (event for event in serious if event.match and not event.has(Trait.STOP_REQUEST))
    exceptions = (e for e in serious if e.is_exception and not any(name in e.text for name in _LAUNCHER_ERRORS))
    return next(guesses, None) or next(exceptions, None)


def _caught_cause(
    root: FailureEvent, ending: Sequence[FailureEvent], survived: Sequence[FailureEvent]
) -> FailureEvent | None:
    """Return an earlier error that the program caught, if it caused `root`."""
    # Any exception during a save also gives `unexpected pos`, so that means a failed write only when raised alone.
    clear = (e for e in survived if e.priority is Priority.ROOT or (e.has(Trait.FAILED_WRITE) and len(e.chain) < 2))
    if cause := _root_among([event for event in clear if causes.follows(root.cause, event.cause)]):
        return cause
    earlier = [e for e in (*survived, *ending) if e.source == root.source and e.position < root.position]
    warnings = (e for e in earlier if e.impact == "minor" and e.position.progress == root.position.progress)
    if warning := next((e for e in warnings if e.cause != root.cause and led_to(e, root)), None):
        return warning
    if root.has(Trait.RANK_TIMEOUT):
        last = [event for event in earlier if root.position.progress - event.position.progress <= _LINES_PER_STEP]
        last += [event for event in ending if event.source != root.source]
        return next(filter(abandoned_a_step, last), None)
    return next((_clearest(e, earlier) for e in earlier if broke_the_file(e, root) or refers_to(root, e)), None)


def _is_uncaught_bug(event: FailureEvent) -> bool:
    return event.is_bug and event.impact in ("fatal", "unknown")


def _can_explain_others(event: FailureEvent) -> bool:
    if event.cause:
        return event.is_exception or event.priority is not Priority.LAST_RESORT
    return event.is_bug and event.impact != "minor" and bool(event.frames or event.impact != "caught")


def _without_consequences(events: Sequence[FailureEvent]) -> list[FailureEvent]:
    first_of_cause: dict[str | None, tuple[int, FailureEvent]] = {}
    for index, event in enumerate(events):
        if _can_explain_others(event):
            first_of_cause.setdefault(event.cause, (index, event))

    def follows_another(index: int, match: SignMatch) -> bool:
        follows_any = causes.has(match.cause, Trait.LOST_PEER)
        return not match.from_torchward and any(
            other_index < index or _explains_earlier_line(other, match.cause)
            for cause, (other_index, other) in first_of_cause.items()
            if cause != match.cause and (follows_any or causes.follows(match.cause, cause))
        )

    # Once one task has exited with an error, srun signals all the others without giving a reason.
    exits = (index for index, event in enumerate(events) if event.match is None and _TASK_EXITED.search(event.text))
    first_exit = next(exits, len(events))
    return [
        event
        for index, event in enumerate(events)
        if not (event.match and follows_another(index, event.match))
        if not (index > first_exit and event.has(Trait.STOP_REQUEST) and not event.is_certain)
    ]


def _explains_earlier_line(event: FailureEvent, consequence: str) -> bool:
    """Processes print in any order, so a cause may follow its consequence, unless the reverse is just as plausible."""
    if causes.has(consequence, Trait.RANK_TIMEOUT) and event.rank is None:
        return False  # A timeout takes minutes, so its cause was printed long before.
    return event.match is None or not (
        event.priority is Priority.LAST_RESORT or consequence in event.match.sign.or_else
    )


def _clearest(event: FailureEvent, others: Sequence[FailureEvent]) -> FailureEvent:
    """Return the event that shows the same failure best: one that is certain, and not a report of another."""
    if event.finding:
        return event
    certain = [other for other in (event, *others) if other.is_certain]
    if event.match:
        alternatives = (
            c for c in event.match.alternatives if not causes.has(c, Trait.RANK_TIMEOUT | Trait.DEAD_WORKER)
        )
        groups = [[other for other in certain if other.cause == cause] for cause in (event.match.cause, *alternatives)]
    elif event.is_interrupt:
        groups = [[other for other in certain if other.has(Trait.STOP_REQUEST)]]  # LSF sends SIGINT first.
    else:
        groups = [[other for other in certain if other.has(Trait.DEAD_WORKER) and not event.is_exception]]
    same = next(filter(None, groups), [event])
    return next((other for other in same if not (other.is_secondary and other.is_exception)), same[0])
