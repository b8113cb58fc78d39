"""The ranker: choose the root cause from a job's logs and from what `run` observed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchward.causes import Platform
from torchward.causes.signs import Priority
from torchward.diagnosis.events import FailureEvent, Log
from torchward.diagnosis.rank.causality import is_consequence
from torchward.diagnosis.rank.log_order import LogRanking, Ranking, rank_logs

if TYPE_CHECKING:
    from torchward.diagnosis.rank.observations import RunObservations


def rank(logs: Sequence[Log], platforms: frozenset[Platform], observed: "RunObservations | None" = None) -> Ranking:
    """Find the failure that the logs end in, then weigh it against each of `run`'s observations."""
    if observed is None:
        return _from_logs(logs)
    from torchward.diagnosis.rank.attempt import AttemptRanker  # `explain` starts faster without these.
    from torchward.diagnosis.rank.guard_reports import attach_reports, distinct_reports

    reports = distinct_reports(observed.reports)
    ranking = _from_logs([attach_reports(log, reports, observed.exit_code) for log in logs])
    AttemptRanker(ranking, observed, list(reports.values()), platforms).weigh()
    return ranking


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
