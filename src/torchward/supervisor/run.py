"""`run` from start to end: the checks, the attempts, and the last word."""

from __future__ import annotations

import os
import signal
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchward.findings import Finding, root_cause
from torchward.findings.finding import as_warning
from torchward.findings.text import shell_path
from torchward.findings.units import format_time
from torchward.guard.launch import unprotected
from torchward.record import SCHEMA, events
from torchward.supervisor.checkpoints.interrupted_writes import job_folders, recover_files
from torchward.supervisor.context import RunContext, Signalled
from torchward.supervisor.display import Display
from torchward.supervisor.options import OWN_FAILURE, CannotStart, RunOptions
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.process.output import lost_output
from torchward.supervisor.process.signals import interrupt_the_shell, name_of
from torchward.supervisor.restarts import FailedAttempt, pause_before_restart, reason_not_to_restart
from torchward.supervisor.schedulers import Scheduler, scheduler_for
from torchward.supervisor.stopping import stop_of

if TYPE_CHECKING:
    from torchward.supervisor.checkpoints.checkpoint_dir import CheckpointFolder
    from torchward.supervisor.outcome import AttemptOutcome


def supervise(options: RunOptions, display: Display) -> int:
    """Run the job under protection, and return the exit code for `run`."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a file of ours could become standard error.
        pass
    os.close(spare)
    run = _Run(RunContext(options, display))
    exit_code = run.to_end()
    run.leave()
    if run.ended_by == signal.SIGINT:
        interrupt_the_shell()
    return exit_code


class _Run:
    def __init__(self, context: RunContext) -> None:
        self.ended_by: int | None = None
        self._context, self._options, self._console = context, context.options, context.console
        self._folder: CheckpointFolder | None = None
        self._outcomes: list[AttemptOutcome] = []
        self._saved: list[str] = []
        self._failures: list[FailedAttempt] = []
        self._scheduler = Scheduler(context)
        with self._with_scheduler():
            self._scheduler = scheduler_for(context)

    def leave(self) -> None:
        with self._with_scheduler():
            self._scheduler.leave()

    def _with_scheduler(self) -> AbstractContextManager[None]:
        return self._console.optional("working with the scheduler")

    def to_end(self) -> int:
        try:
            if self._options.resume:
                from torchward.supervisor.resume.resumable import ResumableRun

                self._context.resume = ResumableRun(self._context, self._options.resume)
                if (exit_code := self._context.resume.check()) is not None:
                    return self._finish(exit_code, [], notify=bool(exit_code))
            recover_files(self._context, first=True)
            self._check_first()
            while True:
                resumes_from = self._prepare_folder()
                if self._context.resume:
                    self._context.resume.before_attempt()
                if self._outcomes:
                    self._protect_earlier_work()
                if number := self._context.pause(0):
                    raise Signalled(number)
                attempt, outcome = self._attempt()
                if outcome.exit_code == 0 or not self._should_restart(attempt, outcome, resumes_from):
                    self.ended_by = attempt.died_of
                    return self._conclude(attempt, outcome)
                self._back_off(attempt, outcome)
        except Signalled as stop:
            self.ended_by = stop.number
            return self._finish(128 + stop.number, self._outcomes[-1].findings if self._outcomes else [])
        except CannotStart as refusal:
            self._context.record.note("not-started", text=str(refusal))
            self._finish(refusal.exit_code, refusal.findings, notify=True, error=str(refusal))
            self._console.say(str(refusal))
            self._show(refusal.findings[:1])
            return refusal.exit_code

    def _check_first(self) -> None:
        options = self._options
        with self._console.optional("the quick checks"):
            from torchward.doctor import quick_checks

            if sentence := unprotected(options.command):
                self._console.say(sentence)
            warnings = quick_checks(options.checkpoint_dir, options.spill_dir, options.command, options.without)
            self._context.warn(warnings, notify=False)
        with self._with_scheduler():
            self._scheduler.start()

    def _prepare_folder(self) -> object:
        """Returns what tells the newest checkpoint from any later one."""
        if self._options.checkpoint_dir is None:
            return None
        from torchward.supervisor.checkpoints.checkpoint_dir import CheckpointFolder

        self._folder = self._folder or CheckpointFolder(self._options.checkpoint_dir, self._context)
        return self._folder.prepare()

    def _attempt(self) -> tuple[Attempt, AttemptOutcome]:
        context, number = self._context, len(self._outcomes) + 1
        context.searches.clear()
        attempt = Attempt(context, number)
        from torchward.supervisor.outcome import outcome_of  # Not before the job has started.

        def poll() -> None:
            with self._with_scheduler():
                self._scheduler.poll(attempt)

        attempt.wait(on_poll=poll)
        stop = stop_of(attempt)
        with self._with_scheduler():
            stop = self._scheduler.explain(attempt, stop)
        context.record.note("attempt-ended", attempt=number, exit_code=attempt.exit_code)
        recover_files(context, first=False)
        resume = context.resume
        self._saved += [save.path for save in attempt.seen.finished if not (resume and resume.holds(save.path))]
        if context.earlier_work is not None:
            context.earlier_work.conclude(saved=bool(attempt.seen.finished))
        self._outcomes.append(outcome := outcome_of(attempt, context, stop))
        if resume:
            resume.after_attempt(outcome, signalled=bool(attempt.received))
        if outcome.exit_code:
            self._warn_of_mismatch(attempt, outcome)
        return attempt, outcome

    def _warn_of_mismatch(self, attempt: Attempt, outcome: AttemptOutcome) -> None:
        with self._console.optional("comparing the last saves"):
            from torchward.supervisor.checkpoints.last_good import mismatched_pair

            if (sentence := mismatched_pair(attempt.seen)) and outcome.findings:
                outcome.findings[0] = replace(outcome.findings[0], details=(*outcome.findings[0].details, sentence))
            elif sentence:
                self._console.say(sentence)

    def _protect_earlier_work(self) -> None:
        context = self._context
        if context.resume and context.resume.start:  # The job does not start over, and looks after its files itself.
            from torchward.guard.keep import EARLIER_VARIABLE

            context.earlier_work, context.environment[EARLIER_VARIABLE] = None, ""
            return
        with self._console.optional("keeping the earlier attempt's checkpoints"):
            from torchward.supervisor.checkpoints.earlier_work import EarlierWork

            folders = [folder for folder, _ in job_folders(self._options, guess=True)]
            context.earlier_work = EarlierWork(self._saved, folders, self._outcomes[0].started, self._console)
            context.environment |= context.earlier_work.environment()

    def _should_restart(self, attempt: Attempt, outcome: AttemptOutcome, resumes_from: object) -> bool:
        resume = self._context.resume
        if not self._options.restarts or (resume and resume.is_refused):
            return False
        saved = bool(attempt.seen.finished)
        if resume and resume.newest():
            saved = resume.has_progressed()
        elif self._folder is not None and not outcome.stopped:
            saved = self._folder.newest_good() != resumes_from
        self._failures.append(FailedAttempt(outcome.findings, outcome.stopped, saved, outcome.ordinary_bug))
        reason = reason_not_to_restart(self._failures)
        if reason is None and len(self._failures) > self._options.restarts:
            reason = f"--restarts {self._options.restarts} is used up"
        if reason is not None and not outcome.interrupted:
            self._console.say(f"not restarting: {reason}")
        return reason is None

    def _back_off(self, attempt: Attempt, outcome: AttemptOutcome) -> None:
        with self._console.optional("the report"):
            self._explain(attempt, outcome)
        self._context.notify(outcome.findings, exit_code=outcome.exit_code, restarting=True)
        pause = pause_before_restart(self._failures)
        self._console.say(f"restart {len(self._failures)} of {self._options.restarts} in {format_time(pause)}")
        deadline = time.monotonic() + pause
        while (left := deadline - time.monotonic()) > 0:
            if number := self._context.pause(left):
                raise Signalled(number)

    def _conclude(self, attempt: Attempt, outcome: AttemptOutcome) -> int:
        from torchward.supervisor.outcome import add_resume_step

        add_resume_step(attempt, self._context, outcome)
        with self._with_scheduler():
            self._scheduler.decide(attempt, outcome)
        goes_on = self._scheduler.requeues
        trouble = bool(outcome.exit_code or outcome.findings) and not (outcome.interrupted or goes_on)
        exit_code = outcome.exit_code
        with self._console.optional("the report"):
            exit_code = self._finish(exit_code, outcome.findings, notify=trouble)
            if (
                outcome.findings
                and not self._stopped_cleanly(attempt, outcome)
                and (folder := self._context.record.folder)
            ):
                self._console.say(f"for the whole run: torchward report {shell_path(folder)}")
            self._explain(attempt, outcome)
            if self._scheduler.last_word:
                self._console.say(self._scheduler.last_word)
            if self._context.resume and not goes_on:
                self._context.resume.say_how_to_continue(outcome)
        return exit_code

    def _finish(self, exit_code: int, findings: list[Finding], *, notify: bool = False, error: str = "") -> int:
        """Write the report before the last word is printed: that frees its reserve, and the log may be on that disk."""
        lost = lost_output(self._context, job_failed=bool(exit_code))
        if lost:
            findings = [*findings, *lost] if exit_code else [*lost, *findings]
            exit_code, notify = exit_code or OWN_FAILURE, True
        attempts = [{"attempt": number, **outcome.to_dict()} for number, outcome in enumerate(self._outcomes, start=1)]
        earlier = [w for w in self._context.warnings.values() if all(w.cause != f.cause for f in findings)]
        exception = attempts[-1]["exception"] if attempts else None
        more: dict[str, Any] = {"resume": self._context.resume.report} if self._context.resume else {}
        last = self._outcomes[-1] if self._outcomes else None
        if last and last.stop and last.stop.reason:
            more["stopped"] = {"reason": last.stop.reason, "requeued": self._scheduler.requeues}
        with self._with_scheduler():
            if self._context.resume and isinstance(refused := self._context.resume.verdict, events.ResumeRefused):
                error = f"refused to resume: {refused.reason}"
            self._scheduler.report(findings, error or (exception and exception["text"]))
        self._context.record.finish(
            {
                "schema": SCHEMA,
                "findings": [finding.to_dict() for finding in (*findings, *map(as_warning, earlier))],
                "exception": exception,
                "exit_code": exit_code,
                "attempts": attempts,
                **more,
            }
        )
        self._show(lost)
        if notify or (self._options.notify_on == "end" and attempts and not exit_code):
            self._context.notify(findings, exception=exception, exit_code=exit_code, restarting=False, **more)
        while self._context.notifier.busy() and not self._context.pause(0.05):
            pass
        return exit_code

    def _stopped_cleanly(self, attempt: Attempt, outcome: AttemptOutcome) -> bool:
        """Whether the job answered a request to stop with a save, so that no more than the reason needs to be said."""
        saved = self._context.resume and self._context.resume.saved
        has_reason = outcome.stop and outcome.stop.reason
        if not (saved.signal if saved else has_reason and attempt.seen.stopping.has_saved_since_signal):
            return False
        from torchward import causes

        found = [finding.cause for finding in outcome.findings if finding.confidence != "possible"]
        return outcome.stopped and all(causes.has(cause, causes.Trait.STOP_REQUEST) for cause in found)

    def _explain(self, attempt: Attempt, outcome: AttemptOutcome) -> None:
        if self._context.resume and self._context.resume.is_refused:
            return
        if self._stopped_cleanly(attempt, outcome):
            if outcome.stop and outcome.stop.reason and outcome.findings:
                self._console.say(outcome.findings[0].summary)
            return
        if attempt.stacks is not None:
            from torchward.supervisor.watch.progress import stacks

            self._console.print(stacks.as_text(attempt.stacks))
        root = root_cause(outcome.findings)
        name = attempt.died_of and name_of(attempt.died_of)
        if name and name != "SIGPIPE" and not outcome.findings and not outcome.interrupted:  # As a shell would say.
            self._console.say(f"the job died of {name}, and nothing shows a failure of the machine")
        self._show([f for f in outcome.findings if root is None or f is root or f.severity == "warning"])
        diagnosis = outcome.diagnosis
        if diagnosis and diagnosis.exception and outcome.ordinary_bug and not outcome.stopped:
            last_lines = attempt.log.tail.decode(errors="replace").splitlines()[-3:]
            if not any(line.startswith(diagnosis.exception.type) for line in last_lines):  # Else Python has said it.
                self._console.print(f"torchward: {self._context.display.describe_bug(diagnosis)}")

    def _show(self, findings: list[Finding]) -> None:
        """The best last, where the eye falls."""
        for finding in reversed(findings):
            self._console.show(finding)
