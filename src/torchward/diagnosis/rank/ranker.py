"""The ranker: choose the root cause from a job's logs and from what `run` observed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchward import causes
from torchward.causes import Platform, Trait
from torchward.causes.signs import Priority
from torchward.diagnosis.events import FailureEvent, Log, LogPosition
from torchward.diagnosis.match.classify import classify
from torchward.diagnosis.rank.causality import is_consequence
from torchward.diagnosis.rank.log_order import LogRanking, Ranking, rank_logs

if TYPE_CHECKING:
    from torchward.diagnosis.rank.observations import RunObservations


def rank(logs: Sequence[Log], platforms: frozenset[Platform], observed: "RunObservations | None" = None) -> Ranking:
    """Find the failure that the logs end in, then weigh it against each of `run`'s observations."""
    _on_platform(logs, platforms)
    if observed is None:
        return _from_logs(logs)
    from torchward.diagnosis.rank.attempt import AttemptRanker  # `explain` starts faster without these.
    from torchward.diagnosis.rank.guard_reports import attach_reports, distinct_reports

    reports = distinct_reports(observed.reports)
    ranking = _from_logs([attach_reports(log, reports, observed.exit_code) for log in logs])
    if not (ranking.errors or observed.stop or observed.hang):
        ranking.errors = _from_exit_code(observed.exit_code)
    AttemptRanker(ranking, observed, list(reports.values()), platforms).weigh()
    return ranking


def _from_exit_code(code: int) -> list[FailureEvent]:
    """A crash need not print anything, but its exit code tells of it as it would in a log."""
    from signal import Signals

    name = "".join(f" ({known.name})" for known in Signals if code in (-known, 128 + known))
    event = FailureEvent("exit code", 0, LogPosition(), f"The job exited with code {code}{name}.", "fatal")
    is_crash = code and classify(event) and event.has(Trait.BREAKS_PROCESS | Trait.SETUP)
    return [event] if is_crash and not event.has(Trait.MEMORY_KILL) else []


def _on_platform(logs: Sequence[Log], platforms: frozenset[Platform]) -> None:
    """Give each event the cause that its sign has on this platform. A container runs Linux, whatever its host."""
    for event in (event for log in logs for event in log.events if platforms.isdisjoint({"docker", "compose"})):
        match = event.match
        if match and not match.from_torchward:
            for platform, cause in causes.get(match.cause).means_on.items():
                if platform in platforms:
                    event.match = match._replace(cause=cause, sign=match.sign._replace(confidence="likely", or_else=()))


def _from_logs(logs: Sequence[Log]) -> Ranking:
    order = rank_logs(logs)
    root = order.root
    errors = [root] if root and (root.match or not root.is_interrupt) else []
    return Ranking(order, errors, _warnings(order), interrupted=bool(root and root.is_interrupt))


def _warnings(order: LogRanking) -> list[FailureEvent]:
    root = order.root
    unrelated = (
        event
        for event in order.ending
        if root and event is not order.fatal_consequence and not is_consequence(event, root)
        if not (event.chain and event.chain is root.chain)
    )
    return [event for event in (*order.survived, *unrelated) if event.priority is Priority.ROOT]
