"""One start of the job, supervised until it has ended."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torchward.findings import Finding
from torchward.findings.units import format_time
from torchward.guard.progress import HANG_TIMEOUT_VARIABLE
from torchward.resume.protocol import REFUSED_EXIT_CODE
from torchward.supervisor.context import RunContext
from torchward.supervisor.observations import Observations, SaveInProgress
from torchward.supervisor.process import process_tree, signals
from torchward.supervisor.process.forwarding import LONGEST_SAVE_SECONDS, Received, SignalForwarder
from torchward.supervisor.process.output import JobOutput
from torchward.supervisor.process.start import start_job

if TYPE_CHECKING:
    from torchward.supervisor.process.ranks import RankFinder
    from torchward.supervisor.watch.progress.stacks import Stack
    from torchward.supervisor.watch.progress.stalls import StallWatch

HANG_GRACE_SECONDS = 30.0
"""The time between SIGTERM and SIGKILL for a hung job, unless `--grace` is given."""

_TICK_SECONDS = 0.2
_STACKS_SECONDS = 3.0
_EXIT_SECONDS = 30.0  # For a job that has been refused, or has done its part of a drill.


class Attempt:
    """Starts the job, or raises `CannotStart`. After `wait`, the public attributes say how it ended.

    Attributes:
        log: The job's standard error.
        seen: What the guard reported from inside the job.
        received: The signals that asked `run` to stop the job.
        stopped_by: The signal that ended the job, if `run` got one.
        stacks: The job's stacks, if it was ended as hung.
        hang: The finding for that, or for a hang for which another node's `run` ended the job.
        verdict: What the ranks show of a job that failed by itself.
        killed: Whether `run` killed the job because it did not stop in time.
    """

    def __init__(self, context: RunContext, number: int) -> None:
        self.started, self.seconds = time.time(), 0.0
        self.seen = Observations()
        self.stopped_by: Received | None = None
        self.stacks: list[Stack] | None = None
        self.hang: Finding | None = None
        self.verdict: Finding | None = None
        self.killed = False
        self._context, self._console, self._grace = context, context.console, context.options.grace
        self._ranks: RankFinder | None = None
        self._stalls: StallWatch | None = None
        self._ended_wrapper, self._deadline = False, float("inf")
        self._exited = threading.Event()
        if context.options.record:  # It may be on the job's disk, so reserve the report's space before the job starts.
            context.record.tick()
        context.before_start()
        self._output = JobOutput(context)
        with ExitStack() as cleanup:
            self._job_signals: deque[int] = cleanup.enter_context(signals.catch_for_job())
            environment = context.environment | self._output.environment
            if context.options.hang_timeout:
                environment[HANG_TIMEOUT_VARIABLE] = str(context.options.hang_timeout)
            self._process = start_job(context.options.command, environment, self._output.descriptors)
            self._cleanup = cleanup.pop_all()
        self._forwarder = SignalForwarder(context, self._process)
        self._cleanup.callback(self._forwarder.close)
        self.log, self.received = self._output.log, self._forwarder.received
        threading.Thread(target=self._await_exit, name="waiter", daemon=True).start()
        context.note_attempt(number, self.pid)
        self._output.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_code(self) -> int:
        """The job's exit code as a shell gives it. A job that was ended as hung has failed, even if it exited 0."""
        if self._context.resume and self._context.resume.is_refused:  # Whatever a launcher has made of the job's own.
            return REFUSED_EXIT_CODE
        if self.died_of:
            return 128 + self.died_of
        return self._process.returncode or (0 if self.stacks is None else 128 + signal.SIGTERM)

    @property
    def died_of(self) -> int | None:
        return -self._process.returncode if self._process.returncode < 0 else None

    def wait(self, limit: float = float("inf"), on_poll: Callable[[], None] = lambda: None) -> None:
        """Supervise the job until it has ended, and deal with what it leaves running. Kill it after `limit` seconds."""
        self._deadline = time.monotonic() + limit
        with self._cleanup:
            with self._console.optional("watching the job"):
                self._watch(on_poll)
            while not self._exited.wait(_TICK_SECONDS):  # Only after a bug in the watch: signals still have to work.
                for received in self._forwarder.take(self._context.signals, self._job_signals):
                    self._forwarder.forward(received, saves=[])
                self._forwarder.check(saves=[])
            self.seconds = time.time() - self.started
            with self._console.optional("watching the job"):
                self._poll(0)
                self.stopped_by = self._forwarder.stopping_signal(self.exit_code)
                self._handle_leftovers()
                self._read_events(0)
        self._output.finish()
        if self._stalls is not None:
            with self._console.optional("comparing the job's ranks"):
                is_stopped = bool(self.stopped_by or self.killed) and self.hang is None
                self.verdict = self._stalls.finish(failed=bool(self.exit_code), stopped=is_stopped)
                self.hang = self._stalls.hang

    def _watch(self, on_poll: Callable[[], None]) -> None:
        if not self._exited.is_set() or self._process.returncode:
            self._context.watch(self.pid)
        while not self._exited.is_set():
            self._poll()
            on_poll()
            if time.monotonic() >= self._forwarder.kill_at and not self._exited.is_set():
                grace = HANG_GRACE_SECONDS if self._grace is None else self._grace
                self._console.say(f"killing the job: it has not ended within --grace ({format_time(grace)})")
                self._kill()
            elif time.monotonic() >= self._deadline:
                self._kill()
            elif self._context.resume and self._context.resume.is_over and not self._ended_wrapper:
                self._end_wrapper()
            elif self.stacks is None and (self._stalls or self._context.options.hang_timeout):
                with self._console.optional("watching for stalls"):
                    if self._stall_watch().check() and not self._exited.is_set():
                        self._end_as_hung()

    def _await_exit(self) -> None:
        self._process.wait()
        self._exited.set()
        self._context.listener.wake()

    def _poll(self, timeout: float = _TICK_SECONDS) -> None:
        """Wait up to `timeout` for a signal or an event, and handle all that have come."""
        context = self._context
        self._read_events(0 if context.signals or self._job_signals else timeout)
        self._output.check()
        for received in self._forwarder.take(context.signals, self._job_signals):
            self._read_events(0)
            self._forwarder.forward(received, self._saves_that_hold_signals())
        self._forwarder.check(self._saves_that_hold_signals())
        self._forwarder.reach_training_processes(self.seen)
        context.processes.reap(self.pid)
        if self.seen.peers:
            with self._console.optional("identifying the job's ranks"):
                self._rank_finder().observe(peer.pid for peer in self.seen.peers)
        if context.monitor is not None and not self._exited.is_set():
            context.warn(context.monitor.sample())

    def _poll_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            self._poll(_TICK_SECONDS / 2)

    def _read_events(self, timeout: float) -> None:
        for peer, event in self._context.listener.poll(timeout):
            with self._console.optional("an event from the guard"):
                self.seen.take(peer, event)
                self._context.on_event(peer, event)
            with self._console.optional("watching for stalls"):
                self._stall_watch().take(peer, event)

    def _active_saves(self) -> list[SaveInProgress]:
        return [save for save in self.seen.saves if not save.stalled]

    def _saves_that_hold_signals(self) -> list[SaveInProgress]:
        """A job that is writing a snapshot needs the signal at once, to stop training and take the last one."""
        resume = self._context.resume
        return [save for save in self._active_saves() if not (resume and resume.holds(save.path))]

    def _end_wrapper(self) -> None:
        """Keep a shell script from going on to its next line. A Python launcher ends by itself with its ranks."""
        self._ended_wrapper, self._deadline = True, time.monotonic() + _EXIT_SECONDS
        if all(peer.pid != self.pid for peer in self.seen.peers):
            self._process.terminate()

    def _rank_finder(self) -> "RankFinder":
        from torchward.supervisor.process.ranks import RankFinder  # It needs psutil, which would delay the job's start.

        self._ranks = self._ranks or RankFinder()
        return self._ranks

    def _kill(self) -> None:
        self._forwarder.kill_at = self._deadline = float("inf")
        self.killed = True
        with self._console.optional("ending the job's other processes"):
            process_tree.send(self._context.processes.members(), None)
        self._process.kill()

    def _stall_watch(self) -> "StallWatch":
        if self._stalls is None:
            from torchward.supervisor.watch.progress.stalls import (
                StallWatch,  # A job that never imports torch needs none.
            )

            self._stalls = StallWatch(self._context, self.seen, self._output)
        return self._stalls

    def _end_as_hung(self) -> None:
        from torchward.supervisor.watch.progress import stacks

        processes = self._context.processes.members()
        self.seen.stacks = stacks.request(processes, self.seen.stack_signals)
        self._poll_until(lambda: all(self.seen.stacks.values()), _STACKS_SECONDS)
        self._poll_until(lambda: False, _TICK_SECONDS)  # The first line of a dump has come. Wait for the rest.
        self.stacks = stacks.collect(processes, self.seen.stacks)
        self._context.record.note("stacks", text=stacks.in_full(self.stacks))
        with self._console.optional("comparing the job's ranks"):
            self.hang = self._stall_watch().declare_hang(self.stacks)
        self._process.terminate()
        grace = HANG_GRACE_SECONDS if self._grace is None else self._grace
        self._forwarder.kill_at = min(self._forwarder.kill_at, time.monotonic() + grace)

    def _handle_leftovers(self) -> None:
        stop, hung = self.stopped_by, self.stacks is not None
        if self._ended_wrapper:
            self._poll_until(lambda: not self.seen.peers, _EXIT_SECONDS)
        elif not self.exit_code and not (stop and (stop.number == signal.SIGTERM or self.seen.training)):
            return  # The job succeeded, and may have left processes running on purpose.
        from torchward.supervisor.process.leftovers import Leftovers

        grace = HANG_GRACE_SECONDS if hung and self._grace is None else self._grace
        leftovers = Leftovers(
            self._context, self._forwarder, self._poll_until, lambda: bool(self._active_saves()), grace
        )
        if stop and not self.killed and not hung:
            leftovers.pass_on(stop, self.exit_code, self._rank_finder())
            deadline = min(self._forwarder.kill_at, time.monotonic() + LONGEST_SAVE_SECONDS)
            self._poll_until(lambda: not self.seen.training, deadline - time.monotonic())
        if hung or (stop and self._grace is not None):
            leftovers.end_all()
        else:
            leftovers.end_ranks_and_workers(self._rank_finder())
