"""`torchward drill`: take one snapshot of a job, start the job again, and see whether it resumes."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from torchward.findings.units import count, format_size, format_time
from torchward.record import events
from torchward.resume.files.overlay import CatchUpPhase, Overlay
from torchward.supervisor.context import RunContext, Signalled
from torchward.supervisor.display import Display
from torchward.supervisor.options import CannotStart, RunOptions
from torchward.supervisor.process.attempt import Attempt
from torchward.supervisor.resume import messages
from torchward.supervisor.resume.resumable import ResumableRun

RESUMES, DOES_NOT_RESUME = 0, 1


def drill(options: RunOptions, display: Display, timeout: float) -> int:
    """Run the drill and return its exit code. The snapshot and the record go to a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="torchward-drill-", ignore_cleanup_errors=True) as folder:
        context = RunContext(replace(options, record=os.path.join(folder, "record")), display)
        context.resume = resume = ResumableRun(context, os.path.join(folder, "snapshots"))
        try:
            resume.check()
            resumes, heading, lines = _stop_and_resume(context, resume, timeout)
        except Signalled as stop:
            return 128 + stop.number
        except CannotStart as error:
            context.console.say(str(error))
            return DOES_NOT_RESUME
        verdict = "this job resumes" if resumes else "this job does not resume"
        context.console.print(context.masker.mask(messages.block(f"{verdict}: {heading}", lines)))
    return RESUMES if resumes else DOES_NOT_RESUME


def _stop_and_resume(context: RunContext, resume: ResumableRun, timeout: float) -> tuple[bool, str, list[str]]:
    """Return whether the job resumes, the reason, and further lines for the user."""
    steps = count(context.options.drill_steps or 0, "step")
    context.console.say(f"drill: running {steps}, then taking a snapshot. The job's writes are held back.")
    attempt = _attempt(context, resume, 1, timeout)
    if snapshot := resume.saved:
        context.console.say(f"drill: starting the job again, from {messages.place(snapshot.step, snapshot.position)}")
        attempt = _attempt(context, resume, 2, timeout)
        if isinstance(resumed := resume.verdict, events.Resumed):
            lines = [
                *resumed.notes,
                f"A snapshot is {format_size(snapshot.bytes)}. It takes {snapshot.seconds:.2f} s to write, and pauses "
                f"training for {snapshot.paused_seconds:.2f} s.",
                f"Starting again and replaying took {format_time(attempt.seconds)}.",
                f"To use it: {context.command_with('--resume', 'state')}",
            ]
            return resumed.verdict != "unverified", messages.proof(resumed), lines
    if isinstance(refusal := resume.verdict, events.ResumeRefused):
        return False, refusal.reason, refusal.differences
    if resume.unavailable:
        return False, resume.unavailable, []
    goal = (
        "it had resumed" if snapshot else "a snapshot was taken" if resume.found_loop else "a training loop was found"
    )
    if attempt.killed:
        return False, f"{format_time(timeout)} passed before {goal}", ["To wait longer, give --timeout."]
    hints = ["Try fewer steps, with --steps."] if resume.found_loop and not (snapshot or attempt.exit_code) else []
    return False, f"it exited with code {attempt.exit_code} before {goal}", hints


def _attempt(context: RunContext, resume: ResumableRun, number: int, timeout: float) -> Attempt:
    resume.before_attempt()
    attempt = Attempt(context, number)
    attempt.wait(timeout)
    # New files are really created. A job that has crashed or was interrupted has not deleted them itself.
    for log in list(Path(resume.folder).rglob("held-*/log")):
        with (overlay := Overlay(str(log.parent))).locked():
            overlay.enter(CatchUpPhase.REFUSED)
    if attempt.received:
        raise Signalled(attempt.received[-1].number)
    return attempt
