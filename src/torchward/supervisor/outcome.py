"""Collect what was observed during an attempt, and ask the ranker in `diagnosis` how it ended."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from torchward import causes
from torchward.diagnosis.rank.observations import GuardReport, MemoryFacts, RunObservations, StopSignal
from torchward.findings import Finding, Fix, root_cause
from torchward.findings.units import count
from torchward.host.platforms import current_platforms
from torchward.supervisor.context import RunContext, Signalled
from torchward.supervisor.process import signals
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.stopping import Stop

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis


@dataclass
class AttemptOutcome:
    """How an attempt ended. `stopped` means that a person or a scheduler ended it; `interrupted`, that a person did."""

    started: float
    seconds: float
    exit_code: int
    findings: list[Finding] = field(default_factory=list)
    diagnosis: "Diagnosis | None" = None
    stopped: bool = False
    interrupted: bool = False
    stop: Stop | None = None

    @property
    def ordinary_bug(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.exception is not None

    def to_dict(self) -> dict[str, Any]:
        bug = self.diagnosis.exception if self.diagnosis else None
        return {
            "started": round(self.started, 3),
            "seconds": round(self.seconds, 3),
            "exit_code": self.exit_code,
            "findings": [finding.to_dict() for finding in self.findings],
            "exception": bug.to_dict() if bug else None,
        }


def outcome_of(attempt: Attempt, context: RunContext, stop: Stop | None) -> AttemptOutcome:
    """Return the outcome of an attempt that has ended."""
    outcome = AttemptOutcome(attempt.started, attempt.seconds, attempt.exit_code, stop=stop)
    if context.resume and context.resume.is_refused:
        return outcome
    stop_signal = stop.number if stop else None
    if stop and stop.is_unfinished:
        outcome.exit_code = outcome.exit_code or 128 + stop.number
    outcome.interrupted = stop_signal in signals.FROM_THE_KEYBOARD
    outcome.stopped = stop_signal is not None or any(r.number not in signals.ADVANCE_WARNINGS for r in attempt.received)
    failed_saves = attempt.seen.failed_saves
    got_sigkill = attempt.died_of is not None and signals.name_of(attempt.died_of) == "SIGKILL"
    memory = context.monitor.memory_facts(got_sigkill) if context.monitor and not attempt.killed else None
    is_troubled = attempt.exit_code or stop_signal or failed_saves or (memory and memory.kill)
    if is_troubled or attempt.log.mentions_sigterm:  # Else skip the imports.
        with context.console.optional("the diagnosis"):
            outcome.diagnosis = _diagnose(attempt, context, outcome, memory)
            outcome.findings = list(outcome.diagnosis.findings)
            outcome.interrupted |= outcome.diagnosis.interrupted
            outcome.stopped |= outcome.interrupted
    if not outcome.exit_code and failed_saves and not any(save.finding for save in failed_saves):
        failed = count(len({save.path for save in failed_saves}), "save")
        context.console.say(
            f"warning: The job exited 0, but {failed} had failed. {failed_saves[-1].path} was not written."
        )
    if root := root_cause(outcome.findings):
        # Only the log shows a cancellation that was sent to `srun` or to one rank.
        outcome.stopped |= causes.has(root.cause, causes.Trait.STOP_REQUEST)
    return outcome


def _diagnose(
    attempt: Attempt, context: RunContext, outcome: AttemptOutcome, memory: MemoryFacts | None
) -> "Diagnosis":
    from torchward.diagnosis.reader import diagnose

    platforms, seen = current_platforms(), attempt.seen
    logs, stop = [], None
    with context.console.optional("reading the job's log"):
        logs.append(attempt.log.close())
    if request := outcome.stop:
        stop = StopSignal(signals.name_of(request.number), request.seen_by, request.reason)
    observed = RunObservations(
        outcome.exit_code,
        stop=stop,
        interrupted=outcome.interrupted,
        hang=attempt.hang,
        verdict=attempt.verdict,
        reports=tuple(GuardReport(f.finding, f.peer.rank, f.path, f.outlived) for f in seen.faults if f.finding),
        fork_hazards=tuple(seen.forks),
        memory=memory,
    )
    return diagnose(logs, platforms, observed)


def add_resume_step(attempt: Attempt, context: RunContext, outcome: AttemptOutcome) -> None:
    """When `run` will not start the job again, add the checkpoint to resume from as the first finding's last fix."""
    if not root_cause(outcome.findings) or (context.resume and context.resume.newest()):
        return
    with context.console.optional("looking for the last good checkpoint"):
        from torchward.supervisor.checkpoints.last_good import last_good

        try:
            sentence = last_good(context, attempt.seen, hurry=outcome.stopped)
        except Signalled:
            outcome.stopped = True
        else:
            if sentence is not None:
                outcome.findings[0] = replace(outcome.findings[0], fixes=(*outcome.findings[0].fixes, Fix(sentence)))
