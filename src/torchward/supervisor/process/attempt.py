"""One start of the job, watched until it and its processes have ended."""

import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchward.findings.units import format_time
from torchward.supervisor.context import RunContext
from torchward.supervisor.observations import Observations, Save
from torchward.supervisor.process import process_tree, signals, start
from torchward.supervisor.process.log import JobLog
from torchward.supervisor.process.relay import Relay
from torchward.supervisor.watch.activity import Activity

if TYPE_CHECKING:
    from psutil import Process

    from torchward.supervisor.watch.stacks import Stack

LONGEST_QUIET_SAVE_SECONDS = 1800
"""Added to `--hang-timeout` during a save. It is not for ever, since a save on many ranks is a collective too."""

_TICK_SECONDS = 0.2
_SETTLE_SECONDS = 1.0  # For processes that end by themselves once their parent has: trackers, torch_shm_manager.
_LAST_CHANCE_SECONDS = 2.0  # Between SIGTERM and SIGKILL, where no save is at stake.
_STACKS_SECONDS = 3.0


@dataclass(frozen=True)
class Received:
    """A signal to `run`. It is `shared` if it went to the whole process group."""

    number: int
    at: float
    shared: bool


@dataclass(frozen=True)
class _Held:
    signal: Received
    saves: Sequence[Save]


class Attempt:
    """Starts the job, or raises `CannotStart`. After `wait`, the public attributes say how it ended."""

    def __init__(self, context: RunContext, number: int) -> None:
        self.started, self.seconds = time.time(), 0.0
        self.log = JobLog()
        self.seen = Observations()
        self.received: list[Received] = []
        self.stopped_by: Received | None = None
        self.stacks: list[Stack] | None = None
        self.killed = False
        self._context, self._console, self._grace = context, context.console, context.options.grace
        self._held: list[_Held] = []
        self._kill_at = float("inf")
        self._ended = threading.Event()
        self._relay = Relay(context.console, self._read)
        self._process = start.start(context.options.command, context.environment, self._relay.job_end)
        self._witness = signals.Witness(self.pid)
        if self._witness.pid is not None:
            context.processes.exclude(self._witness.pid)
        threading.Thread(target=self._await_exit, name="waiter", daemon=True).start()
        context.record.note("attempt-started", attempt=number, pid=self.pid)
        self._relay.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def exit_code(self) -> int:
        """The job's. One that was ended as hung has failed, even if it answered SIGTERM with 0."""
        code = start.exit_code(self._process.returncode)
        return 128 + signal.SIGTERM if code == 0 and self.stacks is not None else code

    @property
    def died_of(self) -> int | None:
        return -self._process.returncode if self._process.returncode < 0 else None

    def wait(self) -> None:
        with self._console.optional("watching the job"):
            self._watch()
        while not self._ended.wait(_TICK_SECONDS):  # Only if the watch has failed.
            if (number := self._context.pause(0)) and not self._witness.saw(number):
                self._process.send_signal(number)
        self.seconds = time.time() - self.started
        with self._console.optional("watching the job"):
            self._pump(0)
            self.stopped_by = self._stopping_signal()
            if self.exit_code or self.stopped_by:
                self._end_leftovers()
            self._hear(0)
        self._context.processes.forget(self._witness.pid or 0)
        self._witness.dismiss()
        self._relay.finish()

    def _watch(self) -> None:
        if not self._ended.is_set():
            self._context.watch(self.pid)
        timeout = self._context.options.hang_timeout
        activity = Activity(timeout) if timeout else None
        while not self._ended.is_set():
            self._pump()
            if time.monotonic() >= self._kill_at:
                self._kill_job()
            elif timeout and activity and activity.due() and self.stacks is None:
                with self._console.optional("--hang-timeout"):
                    self._watch_for_hang(activity, timeout)

    def _await_exit(self) -> None:
        self._process.wait()
        self._ended.set()
        self._context.listener.wake()

    def _read(self, data: bytes) -> None:
        self._context.record.log(data)
        self.log.add(data)

    def _pump(self, timeout: float = _TICK_SECONDS) -> None:
        """Wait for something to happen, and deal with all that has."""
        context = self._context
        self._hear(0 if context.signals else timeout)
        while context.signals:
            self._on_signal(context.signals.popleft())
        for held in list(self._held):
            late = time.monotonic() >= held.signal.at + self._grace
            if late or not any(save in held.saves for save in self._saves()):
                self._held.remove(held)
                self._deliver(held.signal, _LAST_CHANCE_SECONDS if late else self._grace)
        context.processes.reap(self.pid)
        if context.monitor is not None and not self._ended.is_set():
            context.warn(context.monitor.sample())

    def _pump_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._pump(_TICK_SECONDS / 4)

    def _hear(self, timeout: float) -> None:
        for peer, event in self._context.listener.poll(timeout):
            with self._console.optional("an event from the guard"):
                self.seen.take(peer, event)
                self._context.on_event(peer, event)

    def _saves(self) -> list[Save]:
        return [save for save in self.seen.saves if not save.stalled]

    def _on_signal(self, number: int) -> None:
        if number == signals.WINDOW_CHANGE:
            self._relay.resize()
            return
        received = Received(number, time.monotonic(), self._witness.saw(number))
        repeated = any(earlier.number == number for earlier in self.received)
        self.received.append(received)
        self._context.record.note("signal", name=signals.name_of(number))
        self._hear(0)
        can_wait = not (received.shared or repeated or number in signals.FROM_THE_KEYBOARD)
        if can_wait and (saves := self._saves()):
            self._held.append(_Held(received, saves))
        else:
            self._held = [held for held in self._held if held.signal.number != number]
            self._deliver(received, self._grace)

    def _deliver(self, received: Received, grace: float) -> None:
        if not (received.shared and process_tree.in_our_group(self.pid)):
            self._process.send_signal(received.number)
        if received.number == signal.SIGTERM:
            self._kill_at = min(self._kill_at, time.monotonic() + grace)

    def _kill_job(self) -> None:
        self._kill_at = float("inf")
        if not self._ended.is_set():
            self.killed = True
            self._console.say(f"killing the job: it has not ended within --grace ({format_time(self._grace)})")
            with self._console.optional("ending the job's other processes"):
                process_tree.send(self._context.processes.members(), None)
            self._process.kill()

    def _watch_for_hang(self, activity: Activity, timeout: float) -> None:
        processes = self._context.processes.members()
        activity.look(processes, heard=self._relay.heard_since(activity.looked_at))
        if self.seen.saves:
            timeout += LONGEST_QUIET_SAVE_SECONDS + self._context.options.wait_for_space
        if activity.still_seconds < timeout or self._ended.is_set():
            return
        from torchward.supervisor.watch import stacks

        self.seen.stacks = stacks.request(processes, self.seen.stack_signals)
        self._pump_until(lambda: all(self.seen.stacks.values()), _STACKS_SECONDS)
        self._pump_until(lambda: False, _TICK_SECONDS)
        self.stacks = stacks.collect(processes, self.seen.stacks)
        self._context.record.note("stacks", text=stacks.in_full(self.stacks))
        self._process.terminate()
        self._kill_at = min(self._kill_at, time.monotonic() + self._grace)

    def _stopping_signal(self) -> Received | None:
        """The signal that the job's end is put down to. A job may outlive any but SIGTERM, as `pdb` does Ctrl-C."""
        for received in reversed(self.received):
            recent = time.monotonic() - received.at <= 2 * self._grace + _LAST_CHANCE_SECONDS
            if recent or received.number == signal.SIGTERM or self.exit_code == 128 + received.number:
                return received
        return None

    def _leftovers(self) -> list["Process"]:
        """After a plain failure, a daemon that has left our session and is no torch process (tmux, ssh) is spared."""
        members = self._context.processes.members()
        if self.stopped_by or self.stacks is not None:
            return members
        guarded = {peer.pid for peer in self.seen.peers}
        return [process for process in members if process.pid in guarded or process_tree.in_our_session(process.pid)]

    def _end_leftovers(self) -> None:
        """A wrapper (`bash train.sh`, or `torchrun` on SIGUSR1) may die of a signal that its children never get."""
        signals_so_far = len(self.received)

        def over() -> bool:
            return len(self.received) > signals_so_far or not self._leftovers()

        stop = self.stopped_by
        if stop is not None and stop.number not in signals.FROM_THE_KEYBOARD and not self.killed:
            self._pump_until(lambda: over() or not self._saves(), self._grace)
            missed = [
                p
                for p in process_tree.heads(self._leftovers())
                if not (stop.shared and process_tree.in_our_group(p.pid))
            ]
            process_tree.send(missed, stop.number)
            self._pump_until(over, self._grace)
        else:
            self._pump_until(over, _SETTLE_SECONDS)
            self._pump_until(lambda: over() or not self._saves(), self._grace)
        process_tree.send(self._leftovers(), signal.SIGTERM)
        self._pump_until(over, _LAST_CHANCE_SECONDS)
        self._pump_until(lambda: over() or not self._saves(), self._grace)
        deadline = time.monotonic() + _LAST_CHANCE_SECONDS
        while (leftovers := self._leftovers()) and time.monotonic() < deadline:
            process_tree.send(leftovers, None)
            self._pump(_TICK_SECONDS / 4)
