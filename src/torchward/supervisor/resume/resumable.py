"""What `run` does for `--resume`: before the first attempt, while the job runs, and after each attempt."""

import errno
import os
import sys
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchward.checkpoint.layout import StoredStep, list_steps
from torchward.guard.launch import unprotected
from torchward.record import events
from torchward.resume import notes
from torchward.resume.loops import sources
from torchward.resume.protocol import REFUSED_EXIT_CODE, ResumeSettings
from torchward.storage import folders, locations, remote
from torchward.storage.lock import lock_folder
from torchward.supervisor.context import RunContext, Signalled
from torchward.supervisor.listener import Peer
from torchward.supervisor.options import CannotStart
from torchward.supervisor.resume import messages
from torchward.supervisor.resume.manifest import RunManifest, read_manifest, write_manifest

if TYPE_CHECKING:
    from torchward.supervisor.outcome import AttemptOutcome

_BUSY_SECONDS = 3.0  # The `run`s on the other nodes of this job also take the lock, each for a moment.


class ResumableRun:
    """A run with `--resume`. The public attributes describe the current attempt.

    Attributes:
        start: The newest snapshot when it began.
        saved: The last snapshot that it took.
        verdict: Whether it resumed or was refused, once that is known.
        unavailable: Why it takes no snapshots, if the job has said so.
    """

    def __init__(self, context: RunContext, folder: str) -> None:
        self._context, self._options, self._console = context, context.options, context.console
        self._name = self.folder = folder
        self._manifest = RunManifest.of(self._options.command, _hash_seed("0"))
        self.report: dict[str, Any] | None = None
        self._reset(None)

    def _reset(self, start: StoredStep | None) -> None:
        self.start = start
        self.saved: events.SnapshotSaved | None = None
        self.verdict: events.Resumed | events.ResumeRefused | None = None
        self.unavailable: str | None = None
        self.found_loop = self._asked_to_stop = False
        self._ranks: set[int] = set()
        self._has_torch = False
        self._stopped_at: int | None = None

    @property
    def is_refused(self) -> bool:
        return isinstance(self.verdict, events.ResumeRefused)

    @property
    def is_over(self) -> bool:
        """Whether the job is exiting on torchward's account, so that a shell script around it must not go on."""
        return self.is_refused or bool(self._options.drill_steps and (self.saved or self.verdict or self.unavailable))

    def check(self) -> int | None:
        """Compare the command with the one on record. Return `run`'s exit code if the job is not to be started.

        Raises:
            CannotStart: The folder cannot be used, or another job is using it.
        """
        if sys.platform == "win32":
            raise CannotStart("--resume needs Linux or macOS. On Windows, use WSL, or `torchward.Checkpoints`")
        if sentence := unprotected(self._options.command):
            raise CannotStart(f"not starting, since no snapshot could be taken. {sentence}")
        try:
            if locations.is_url(self.folder):
                self.folder = remote.local_path(self.folder) or self.folder.rstrip("/")
            else:
                self.folder = os.path.abspath(self.folder)
            if (exit_code := self._compare_command()) is None:
                self._claim_folder()
        except OSError as error:
            raise CannotStart(f"cannot use {self._name} for --resume: {error.strerror}") from None
        return exit_code

    def before_attempt(self) -> None:
        options = self._options
        self._reset(self.newest())
        settings = ResumeSettings(
            self.folder, options.save_every, options.accept_changes, options.drill_steps, os.urandom(8).hex()
        )
        self._context.environment |= {**settings.to_environment(), "PYTHONHASHSEED": self._manifest.hash_seed}

    def on_event(self, peer: Peer, event: events.JobEvent) -> None:
        match event:
            case events.Hello(rank=rank):
                self._has_torch = True
                self._ranks |= set() if rank is None else {rank}
            case events.LoopFound():
                self.found_loop = True
                if peer.rank is None:  # Lightning's rank 0 has no rank in its environment when it starts the others.
                    self._ranks.add(0)
                if self.start is None:
                    self._record_command()
            case events.StopSignalSeen():
                self._asked_to_stop = True
            case events.SnapshotsUnavailable(reason):
                self.unavailable = reason
                self._console.say_once(f"warning: no snapshots are being taken: {reason}")
            case events.UnsavedState():
                self._console.print_once(self._masked(messages.unsaved(event)))
            case events.SnapshotSaved():
                is_news = event.step != self._stopped_at if event.signal else not (self.saved or self.start)
                self._stopped_at = event.step if event.signal else None
                if is_news and not self._options.drill_steps:
                    self._console.say(messages.saved(event, self._name))
                self.saved = event
            case events.Resumed(step) if self.verdict is None or (self.verdict.step != step and not self.is_refused):
                self._set_verdict(event, event.verdict, messages.proof(event))
                self._record_command()
                if not self._options.drill_steps:
                    self._console.print(self._masked(messages.resumed(event)))
            case events.ResumeRefused() if not self.is_refused:
                self._set_verdict(event, "refused", event.reason)

    def after_attempt(self, outcome: "AttemptOutcome", *, signalled: bool) -> None:
        """Mark the run as finished if it has. A job that ended without a look at its snapshot has not resumed."""
        if outcome.exit_code or outcome.stopped or signalled or self._asked_to_stop or not self._has_first_rank:
            return
        if self.start and self._has_torch and not (self.verdict or self.found_loop or self.unavailable):
            self._refuse(self.start, "the job ended before it reached its training loop", [], can_accept=False)
            outcome.exit_code = REFUSED_EXIT_CODE
            return
        if not (self.found_loop or self.saved or self.verdict or self.unavailable):
            self._console.say("warning: no snapshots were taken: the job reported no training loop")
        self._manifest = replace(self._manifest, finished=True)
        self._record_command()

    def newest(self) -> StoredStep | None:
        """Return the snapshot that the job would try first."""
        with self._console.optional("listing the snapshots"):
            return _newest(self.folder)
        return None

    def has_progressed(self) -> bool:
        """Whether this attempt has added a snapshot. Only one node of a job hears of each, so look in the folder."""
        newest = self.newest()
        return bool(self.saved or (newest and (self.start is None or newest.step > self.start.step)))

    def holds(self, path: str) -> bool:
        """Whether a saved file is part of a snapshot. The job may save its own checkpoints in the same folder."""
        return path.startswith(tuple(locations.join(self.folder, name) for name in ("step-", "resume-", "script-")))

    def say_how_to_continue(self, outcome: "AttemptOutcome") -> None:
        """Print the refusal, or where an unfinished job will continue."""
        if isinstance(self.verdict, events.ResumeRefused):
            self._say_refusal(self.verdict)
        elif self._manifest.finished or not self._has_first_rank:
            return
        elif (newest := self.newest()) is None:
            if outcome.stopped or self.found_loop:
                self._console.say("no snapshot had been taken yet, so the same command starts from the beginning")
        elif outcome.ordinary_bug and not outcome.stopped:
            self._console.say(f"after a fix, add --accept-changes to continue from {messages.place(newest.step)}")
        else:
            self._console.say(f"to continue from {messages.place(newest.step)}, run the same command again")

    @property
    def _has_first_rank(self) -> bool:
        """Whether this `run` speaks for the job. With several nodes, that is the one above rank 0."""
        return not self._ranks or 0 in self._ranks

    def _compare_command(self) -> int | None:
        self.start = _newest(self.folder)
        try:
            recorded, problem = read_manifest(self.folder), "the record of its command is missing"
        except ValueError as error:
            recorded, problem = None, str(error)
        if recorded is not None:
            self._manifest = replace(self._manifest, hash_seed=_hash_seed(recorded.hash_seed))
            if recorded.is_for(self._options.command):
                self._manifest = replace(recorded, hash_seed=self._manifest.hash_seed, finished=False)
                return self._check_finished() if recorded.finished else None
        if self.start is None and not (recorded and recorded.finished):
            return None  # Nothing is at stake, as after a mistyped command.
        if self._options.accept_changes:
            if recorded is not None:
                heading = "accepting a changed command" + ("" if self.start else ", with no snapshot to continue from")
                self._console.print(messages.block(heading, recorded.differences(self._manifest)[:-1]))
            return None
        if recorded is None:
            refusal = self._refuse(self.start, problem, [], can_accept=True)
        else:
            reason = "the command line has changed" + (" since the run finished" if recorded.finished else "")
            refusal = self._refuse(self.start, reason, recorded.differences(self._manifest), can_accept=True)
        self._say_refusal(refusal)
        return REFUSED_EXIT_CODE

    def _check_finished(self) -> int | None:
        """A finished run is started again only to continue with source that has been edited since."""
        known = self.start and notes.read(self.folder, self.start.step)
        digests = known.sources if known else {}
        edited = [name for name in digests if sources.digest_on_disk(name) not in (None, digests[name])]
        if edited and self._options.accept_changes:
            return None
        self._console.say("this run has already finished. To run it again, give --resume another folder")
        if edited:
            self._console.say(f"{edited[0]} has changed since. To continue with it, add --accept-changes")
        return 0

    def _claim_folder(self) -> None:
        """Fail now if the folder is busy or cannot be written. The job takes the lock itself, for all its nodes."""
        folders.make_folder(self.folder)
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                lock = lock_folder(self.folder)
                break
            except OSError as error:
                if error.errno != errno.EBUSY or time.monotonic() > deadline:
                    raise
            if number := self._context.pause(0.2):
                raise Signalled(number)
        try:
            if self.start is None:
                write_manifest(self.folder, self._manifest)
        finally:
            lock.release()

    def _record_command(self) -> None:
        if self._has_first_rank:
            with self._console.optional(f"recording the run in {self._name}"):
                write_manifest(self.folder, self._manifest)

    def _refuse(
        self, snapshot: StoredStep | None, reason: str, differences: list[str], *, can_accept: bool
    ) -> events.ResumeRefused:
        step, path = (snapshot.step, snapshot.path) if snapshot else (None, None)
        known = snapshot and notes.read(self.folder, snapshot.step)
        weights = [[name] for name in known.weights] if known else []
        refusal = events.ResumeRefused(step, reason, differences, path, weights, can_accept)
        self._set_verdict(refusal, "refused", reason)
        return refusal

    def _set_verdict(self, event: events.Resumed | events.ResumeRefused, verdict: str, text: str) -> None:
        self.verdict, self.report = event, {"step": event.step, "verdict": verdict}
        self._context.record.note("resume", **self.report, text=text)

    def _say_refusal(self, refusal: events.ResumeRefused) -> None:
        accept = self._context.command_with("--accept-changes")
        self._console.print(self._masked(messages.refused(refusal, accept)))

    def _masked(self, text: str) -> str:
        return self._context.masker.mask(text)


def _newest(folder: str) -> StoredStep | None:
    return next(iter([stored for stored, _ in notes.candidates(folder)] or list_steps(folder)), None)


def _hash_seed(otherwise: str) -> str:
    """A fixed seed gives sets the same order in each attempt. The user's own choice comes first."""
    chosen = os.environ.get("PYTHONHASHSEED", "")
    return chosen if chosen.isdecimal() else otherwise
