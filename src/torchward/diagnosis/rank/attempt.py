"""Weigh the failure that a log ends in against what `run` observed, which a log cannot show."""

from dataclasses import replace

from torchward import causes
from torchward.causes import Platform, Situation, Trait
from torchward.causes.situation import STOP_REASONS
from torchward.diagnosis.events import FailureEvent
from torchward.diagnosis.evidence import evidence_for
from torchward.diagnosis.rank.guard_reports import explains_symptom
from torchward.diagnosis.rank.log_order import Ranking
from torchward.diagnosis.rank.memory import judge_kill, suggests_memory_kill, survived_kill
from torchward.diagnosis.rank.observations import GuardReport, RunObservations, StopSignal
from torchward.findings import Confidence, Evidence, Finding
from torchward.findings.units import count

_CAUSED_BY_A_KILL = Trait.STOP_REQUEST | Trait.MEMORY_KILL | Trait.LOST_PEER | Trait.DEAD_WORKER


class AttemptRanker:
    """Updates a ranking with each of `run`'s observations in turn."""

    def __init__(
        self, ranking: Ranking, observed: RunObservations, reports: list[GuardReport], platforms: frozenset[Platform]
    ) -> None:
        self._ranking, self._observed, self._reports, self._platforms = ranking, observed, reports, platforms

    def weigh(self) -> None:
        ranking, observed = self._ranking, self._observed
        ranking.interrupted = observed.interrupted or (ranking.interrupted and observed.stop is None)
        if observed.exit_code == 0:
            self._weigh_success()
            return
        if observed.hang:
            self._weigh_hang(observed.hang)
            self._weigh_kill()
        elif ranking.interrupted:
            ranking.errors, ranking.warnings = [event for event in ranking.errors if event.match is None], []
        else:
            self._weigh_stop()
            self._weigh_kill()
        if observed.hang or not ranking.interrupted:
            self._weigh_unlogged_reports()
            self._weigh_fork_hazard()
        ranking.warnings[:0] = [FailureEvent.observed(report.finding) for report in self._reports]

    def _add(self, finding: Finding, *, leads: bool = True) -> None:
        """Add an error. One that is only possible never comes before a known cause or a bug."""
        errors, event = self._ranking.errors, FailureEvent.observed(finding)
        if leads and event.cause:
            # A failure from the guard that loses first place is shown as a warning instead.
            errors[:] = [event, *(other for other in errors if not (other.finding and other.line))]
        else:
            errors.append(event)

    def _weigh_success(self) -> None:
        """A job that exits 0 has no errors, but it may have lost a save or been stopped before it finished."""
        ranking, stop = self._ranking, self._observed.stop
        warnings = []
        if saves := [report for report in self._observed.reports if report.save_path]:
            note = f"The job exited 0, but {count(len({save.save_path for save in saves}), 'save')} had failed."
            warnings.append(replace(saves[-1].finding, details=(note, *saves[-1].finding.details)))
        outcome = "The job exited 0. Unless it replaced that process, it may lack its results."
        if (memory := self._observed.memory) and (kill := survived_kill(memory, outcome, self._platforms)):
            warnings.append(kill)
        if not ranking.interrupted and (stop or (ranking.root and ranking.root.has(Trait.STOP_REQUEST))):
            name = stop.name if stop else "SIGTERM"
            warnings.append(self._stopped(f"The job exited 0, but only after {name}: it may not have finished.", name))
        ranking.errors, ranking.warnings = [], list(map(FailureEvent.observed, warnings))

    def _weigh_hang(self, hang: Finding) -> None:
        """Ignore the traces of `run`'s own signals. A failure that a rank died of explains the hang."""
        ranking = self._ranking
        ranking.errors = [e for e in ranking.errors if not (e.match and causes.has(e.match.cause, _CAUSED_BY_A_KILL))]
        self._add(hang, leads=not (ranking.root and ranking.root.finding and not ranking.root.is_handled))

    def _weigh_stop(self) -> None:
        """A stop signal explains dead workers and lost peers. It does not explain a full disk at the last save."""
        root, stop = self._ranking.root, self._observed.stop
        if stop is None:
            return
        finding = self._stop_finding(stop)
        if root and root.has(Trait.STOP_REQUEST):
            if stop.reason or (stop.seen_by == "run" and not root.is_certain):  # `run` knows more than the log.
                self._ranking.errors.remove(root)
                self._add(finding)
        elif root is None:
            self._add(finding)
        elif finding.confidence != "possible":
            was_survived = root.is_handled and not root.has(Trait.FAILED_WRITE | Trait.MEMORY_KILL)
            is_consequence = root.has(Trait.LOST_PEER | Trait.DEAD_WORKER)
            self._add(finding, leads=was_survived or is_consequence or not root.is_certain)

    def _stop_finding(self, stop: StopSignal) -> Finding:
        """Only a signal that `run` received is known to have come from outside. Any program can exit with 128+N."""
        if stop.reason:
            situation = Situation(self._platforms, stop_reason=stop.reason)
            evidence = [Evidence("signal", stop.name)]
            return causes.finding(
                "preempted", STOP_REASONS[stop.reason], confidence="certain", situation=situation, evidence=evidence
            )
        if stop.seen_by == "run":
            return self._stopped(f"The job was stopped from outside, by {stop.name}.", stop.name, "certain")
        if stop.seen_by == "job":
            return self._stopped(f"The job died of {stop.name}, which was sent to it and not to `run`.", stop.name)
        summary = f"The job exited with code {self._observed.exit_code}, which usually means that it got {stop.name}."
        confidence: Confidence = "likely" if stop.name == "SIGTERM" else "possible"
        return replace(self._stopped(summary, stop.name, confidence), evidence=())

    def _stopped(self, summary: str, signal_name: str, confidence: Confidence = "likely") -> Finding:
        situation, evidence = Situation(self._platforms, message=signal_name), [Evidence("signal", signal_name)]
        return causes.finding("preempted", summary, confidence=confidence, situation=situation, evidence=evidence)

    def _weigh_kill(self) -> None:
        """The kernel's counters confirm or refute the log's guess that a SIGKILL came from the OOM killer."""
        ranking, observed = self._ranking, self._observed
        logged = next(filter(suggests_memory_kill, ranking.errors), None)
        others = [other for event in ranking.errors if (other := _without_memory_kill(event))]
        was_killed = observed.got_sigkill or len(others) < len(ranking.errors)
        other_cause = next((event.cause for event in others if event.cause), None)
        facts = observed.memory
        verdict = facts and judge_kill(facts, logged, other_cause, observed.got_sigkill, self._platforms)
        if verdict:
            ranking.errors = others
            if verdict.finding and verdict.finding.severity == "warning":
                ranking.warnings.append(FailureEvent.observed(verdict.finding))
            elif verdict.finding:
                self._add(verdict.finding)
        if was_killed and ranking.root is None and (verdict or observed.got_sigkill):
            ranking.errors = [event for event in ranking.errors if event.match]  # The survivors' errors are not bugs.
            summary = (verdict and verdict.reason) or "The job was killed by SIGKILL, and nothing shows who sent it."
            self._add(causes.finding("preempted", summary, confidence="possible", catalogue_fixes=False))

    def _weigh_unlogged_reports(self) -> None:
        """A failure that the job caught without printing it is blamed only if nothing else explains the job's end."""
        ranking, observed, root = self._ranking, self._observed, self._ranking.root
        logged = {event.finding.summary for event in (*ranking.logs.ending, *ranking.logs.survived) if event.finding}
        unexplained = not observed.ended_by_signal and all(e.match and not e.cause and e.line for e in ranking.errors)
        for report in self._reports:
            finding = report.finding
            if report.recovered or finding.severity != "error" or finding.summary in logged:
                continue
            if unexplained or (root and root.has(Trait.SYMPTOM) and explains_symptom(report, root, observed.reports)):
                # Scripts often fall back from a failed load, but rarely continue after a failed save.
                is_sure = (unexplained and report.save_path is not None) or finding.confidence != "certain"
                self._add(finding if is_sure else replace(finding, confidence="likely"))
                return

    def _weigh_fork_hazard(self) -> None:
        """An unsafe fork matters only if a worker then died or the job stalled."""
        root, hazards = self._ranking.root, self._observed.fork_hazards
        if root is None or not hazards:
            return
        hazard = replace(max(reversed(hazards), key=lambda h: h.confidence != "possible"), severity="error")
        if root.has(Trait.DEAD_WORKER):
            self._add(replace(hazard, evidence=(*hazard.evidence, evidence_for(root))))
        elif root.has(Trait.STALL):
            self._add(replace(hazard, confidence="possible"))


def _without_memory_kill(event: FailureEvent) -> FailureEvent | None:
    """Return the event without an OOM kill among its alternatives, or None if that is its own cause."""
    if event.match is None or not suggests_memory_kill(event):
        return event
    if causes.has(event.match.cause, Trait.MEMORY_KILL):
        return None
    others = tuple(cause for cause in event.match.alternatives if not causes.has(cause, Trait.MEMORY_KILL))
    return replace(event, match=event.match._replace(sign=event.match.sign._replace(or_else=others)))
