"""How an attempt ended, in findings."""

import signal
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torchward import causes
from torchward.findings import Evidence, Finding, Fix, root_cause
from torchward.findings.finding import Confidence, Severity, as_warning
from torchward.findings.units import count
from torchward.host.platforms import current_platforms
from torchward.supervisor.context import RunContext, Signalled
from torchward.supervisor.process import signals
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.ranking import ranked

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis

_SIGKILLED = 137


@dataclass
class Outcome:
    """`stopped` says that a person or a scheduler ended the job, and `interrupted` that it was a person."""

    started: float
    seconds: float
    exit_code: int
    findings: list[Finding] = field(default_factory=list)
    diagnosis: "Diagnosis | None" = None
    stopped: bool = False
    interrupted: bool = False

    @property
    def ordinary_bug(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.exception is not None and not root_cause(self.findings)

    def to_dict(self) -> dict[str, Any]:
        bug = self.diagnosis.exception if self.diagnosis and self.ordinary_bug else None
        return {
            "started": round(self.started, 3),
            "seconds": round(self.seconds, 3),
            "exit_code": self.exit_code,
            "findings": [finding.to_dict() for finding in self.findings],
            "exception": bug.to_dict() if bug else None,
        }


def judge(attempt: Attempt, context: RunContext) -> Outcome:
    outcome = Outcome(attempt.started, attempt.seconds, attempt.exit_code)
    number = attempt.stopped_by.number if attempt.stopped_by else _signal_to_job(attempt)
    outcome.interrupted = number in signals.FROM_THE_KEYBOARD
    outcome.stopped = number is not None or any(r.number not in signals.ADVANCE_WARNINGS for r in attempt.received)
    if attempt.exit_code or attempt.log.mentions_sigterm:
        with context.console.optional("reading the job's log"):
            outcome.diagnosis = attempt.log.diagnose()
            outcome.interrupted |= outcome.diagnosis.interrupted and number is None
            outcome.stopped |= outcome.diagnosis.interrupted
    with context.console.optional("the diagnosis"):
        preemption = None if outcome.interrupted else number
        outcome.findings = (_failure if attempt.exit_code else _success)(attempt, context, outcome, preemption)
    if attempt.exit_code and (root := root_cause(outcome.findings)):
        outcome.stopped |= root.cause == "preempted"  # Only the log knows of a cancel that went to `srun` or to a rank.
        with context.console.optional("looking for the last good checkpoint"):
            _add_last_good(attempt, context, outcome)
    return outcome


def _signal_to_job(attempt: Attempt) -> int | None:
    """A signal that asks a job to stop, and that someone else sent to the job alone."""
    number = attempt.exit_code - 128
    return number if number in signals.PASSED_ON and attempt.stacks is None else None


def _success(attempt: Attempt, context: RunContext, outcome: Outcome, number: int | None) -> list[Finding]:
    findings = []
    if failed := attempt.seen.failed_saves:
        note = f"The job exited 0, but {count(len({save.path for save in failed}), 'save')} had failed."
        if finding := next((save.finding for save in reversed(failed) if save.finding), None):
            findings.append(replace(as_warning(finding), details=(note, *finding.details)))
        else:
            context.console.say(f"warning: {note} {failed[-1].path} was not written.")
    logged = outcome.diagnosis.findings if outcome.diagnosis else []
    if number is None and any(finding.cause == "preempted" for finding in logged):
        number = signal.SIGTERM
    if number is not None:
        summary = f"The job exited 0, but only after {signals.name_of(number)}: it may not have finished."
        findings.append(_preempted(summary, number, "likely", "warning"))
    return findings


def _failure(attempt: Attempt, context: RunContext, outcome: Outcome, number: int | None) -> list[Finding]:
    seen, diagnosis = attempt.seen, outcome.diagnosis
    logged = list(diagnosis.findings) if diagnosis else []
    live = [as_warning(f.finding) if f.outlived else f.finding for f in seen.faults if f.finding]
    if attempt.stacks is not None:
        from torchward.supervisor.watch.stacks import hang_finding

        hang = hang_finding(attempt.stacks, context.options.hang_timeout or 0, causes.Situation(current_platforms()))
        echoes = ("preempted", "oom-killed", "peer-lost", "worker-crash")  # Of our own SIGTERM and SIGKILL.
        logged = [hang, *(finding for finding in logged if finding.cause not in echoes)]
    elif outcome.interrupted:
        return [as_warning(finding) for finding in ranked([], live, [], otherwise_explained=True)]
    if context.monitor is not None and not attempt.killed:
        logged = context.monitor.explain_kill(attempt.exit_code, logged)
    if number is not None and attempt.stacks is None:
        logged = _with_preemption(logged, _stop(attempt, number))
    acquittal = context.monitor.acquittal if context.monitor else None
    killed = bool(acquittal) or attempt.exit_code == _SIGKILLED
    findings = ranked(logged, live, seen.forks, otherwise_explained=killed or bool(diagnosis and diagnosis.exception))
    if killed and not root_cause(findings):
        summary = acquittal or "The job was killed by SIGKILL, which leaves no word of who sent it."
        guess = causes.finding("preempted", summary, confidence="possible", catalogue_fixes=False)
        others = [finding for finding in findings if finding.cause != guess.cause]
        findings = sorted([*others, guess], key=lambda finding: finding.severity != "error")
        outcome.diagnosis = None  # What the survivors raised is no bug.
    return findings


def _stop(attempt: Attempt, number: int) -> Finding:
    """Only a signal that `run` got is known to have come from outside, and any program may exit with 128+N."""
    name = signals.name_of(number)
    if attempt.stopped_by:
        return _preempted(f"The job was stopped from outside, by {name}.", number, "certain", "error")
    if attempt.died_of:
        return _preempted(f"The job died of {name}, which was sent to it and not to `run`.", number, "likely", "error")
    summary = f"The job exited with {attempt.exit_code}, as one does that was stopped by {name}."
    guess = _preempted(summary, number, "likely" if number == signal.SIGTERM else "possible", "error")
    return replace(guess, evidence=())


def _with_preemption(logged: list[Finding], stop: Finding) -> list[Finding]:
    """The signal explains dead workers and lost peers. It does not explain a disk that was full at the last save."""
    root = root_cause(logged)
    if root is not None and root.cause == "preempted":
        return logged
    if root is not None and stop.confidence == "possible":
        return logged
    if root is None or root.cause in ("peer-lost", "worker-crash") or root.confidence != "certain":
        return [stop, *logged]
    return [*logged, stop]


def _preempted(summary: str, number: int, confidence: Confidence, severity: Severity) -> Finding:
    name = signals.name_of(number)
    return causes.finding(
        "preempted",
        summary,
        confidence=confidence,
        severity=severity,
        situation=causes.Situation(current_platforms(), message=name),
        evidence=[Evidence("signal", name)],
    )


def _add_last_good(attempt: Attempt, context: RunContext, outcome: Outcome) -> None:
    """Not after a signal: verifying a large checkpoint would use up the time that a scheduler allows."""
    if outcome.stopped:
        return
    from torchward.supervisor.last_good import last_good

    try:
        sentence = last_good(context, attempt.seen)
    except Signalled:
        outcome.stopped = True
    else:
        if sentence is not None:
            outcome.findings[0] = replace(outcome.findings[0], fixes=(*outcome.findings[0].fixes, Fix(sentence)))
