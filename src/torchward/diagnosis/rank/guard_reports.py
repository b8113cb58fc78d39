"""Connect the guard's reports with the events in the log.

The guard knows exactly what a failure was, but not whether the job died of it. The log shows that. So a report is
attached to the event that shows the same failure, and that event is then ranked like any other.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from torchward import causes
from torchward.causes import Trait
from torchward.diagnosis.events import FailureEvent, Log, SignMatch
from torchward.diagnosis.phrases import normalize
from torchward.diagnosis.rank.observations import GuardReport
from torchward.findings import printable

_RELATED = (Trait.FAILED_WRITE | Trait.REFUSED_WRITE, Trait.DAMAGED_FILE | Trait.WRONG_FORMAT)


def distinct_reports(reports: Sequence[GuardReport]) -> dict[str, GuardReport]:
    """Return the reports by their normalized summary, latest first. Of ranks that fail alike, the first is kept."""
    distinct: dict[str, GuardReport] = {}
    for report in reports:
        key = normalize(printable(report.finding.summary))
        earlier = distinct.pop(key, report)
        distinct[key] = report if earlier.recovered else earlier
    return dict(reversed(distinct.items()))


def attach_reports(log: Log, reports: dict[str, GuardReport], exit_code: int) -> Log:
    """Return the log with the guard's finding on each event that shows a failure which the guard reported."""
    errors = {key: report for key, report in reports.items() if report.finding.severity == "error"}
    if not errors:
        return log
    events = list(log.events)
    for index, event in enumerate(events):
        if report := _report_for(event, errors):
            match = SignMatch.diagnosed(report.finding.cause, report.finding.confidence)
            # A process that saves again may only be writing an emergency checkpoint on its way out.
            recovered = report.recovered and report.save_path is None
            # A traceback that a top-level handler prints looks fatal, but an uncaught exception exits with code 1.
            impact = "caught" if recovered and exit_code != 1 else event.impact
            events[index] = replace(event, impact=impact, match=match, finding=report.finding, recovered=recovered)
    return log._replace(events=tuple(events))


def _report_for(event: FailureEvent, reports: dict[str, GuardReport]) -> GuardReport | None:
    """The guard adds a report's summary to the exception. Without that note, the cause and the path must agree."""
    printed = normalize(" ".join((event.text, *event.notes)))
    if noted := next((report for summary, report in reports.items() if summary in printed), None):
        return noted
    return next((report for report in reports.values() if _could_be(event, report)), None)


def _could_be(event: FailureEvent, report: GuardReport) -> bool:
    match, cause = event.match, report.finding.cause
    if match is None or match.from_torchward:
        return False
    if report.save_path is None:
        if event.frames:
            return False  # The traceback of the load that the guard checked would show the note.
    elif report.recovered or os.path.basename((event.path or "").rstrip("/")) not in report.save_path:
        return False
    if match.cause == cause or match.cause in causes.get(cause).looks_like:
        return True
    return not event.is_certain and any(causes.has(match.cause, kind) and causes.has(cause, kind) for kind in _RELATED)


def explains_symptom(report: GuardReport, symptom: FailureEvent, all_reports: Sequence[GuardReport]) -> bool:
    """Return whether a failure that is not in the log could have caused a hang, a timeout or a lost process."""
    if causes.follows(symptom.cause, report.finding.cause):
        return True
    # A rank that had the same failure and lived to report the symptom shows that the failure was not fatal.
    ranks = {other.rank for other in all_reports if other.finding.summary == report.finding.summary}
    return symptom.has(Trait.LOST_PEER | Trait.RANK_TIMEOUT) and (symptom.rank is None or symptom.rank not in ranks)
