"""Passing each signal on to the job exactly once, after any save in progress."""

import signal
import subprocess
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchward.supervisor.context import RunContext
from torchward.supervisor.observations import Observations, SaveInProgress
from torchward.supervisor.process import process_tree, signals
from torchward.supervisor.process.group_probe import GroupProbe

if TYPE_CHECKING:
    from psutil import Process

LONGEST_SAVE_SECONDS = 1800
"""How long `run` waits for a save. It is not for ever, since a save on many ranks is a collective and can hang."""

KILL_DELAY_SECONDS = 2.0
"""The time between SIGTERM and SIGKILL when no save is at stake."""

_SILENT_HOLD_SECONDS = 10.0
_SUSPEND_SECONDS = 10.0  # How long a job's handler for Ctrl-Z may take before it suspends the job.
_RECENT_SECONDS = 60.0
_WRAPPER_SECONDS = 2.0  # How long a shell script or a launcher may take to pass a signal on.


@dataclass(frozen=True)
class Received:
    """A signal that `run` caught. It is `shared` if it went to the whole process group."""

    number: int
    at: float
    shared: bool


class SignalForwarder:
    """Forwards signals during one attempt.

    Attributes:
        received: The signals that asked the job to stop, and at the end any other that it died of.
        signalled_processes: The job's processes at the time of the last such signal.
        kill_at: When the job's `--grace` runs out, on the monotonic clock.
    """

    def __init__(self, context: RunContext, job: subprocess.Popen[bytes]) -> None:
        self.received: list[Received] = []
        self.signalled_processes: list[Process] = []
        self.kill_at = float("inf")
        self._context, self._job, self._grace = context, job, context.options.grace
        self._probe = GroupProbe(job.pid, context.processes)
        self._others: dict[int, Received] = {}
        self._held: dict[Received, Sequence[SaveInProgress]] = {}
        self._suspending: Received | None = None
        self._on_their_way: deque[tuple[Received, float]] = deque()

    def take(self, *queues: deque[int]) -> list[Received]:
        """Empty `queues`, and find out which of their signals the job has had already."""
        now, numbers = time.monotonic(), []
        for queue in queues:
            numbers += [queue.popleft() for _ in range(len(queue))]
        shared = self._probe.sent_to_group(numbers) if numbers else set()
        return [Received(number, now, number in shared) for number in numbers]

    def forward(self, received: Received, saves: Sequence[SaveInProgress]) -> None:
        """Send a signal to the job now, or hold it until `saves` have ended."""
        number = received.number
        if number in signals.SUSPENDING or number == signals.CONTINUE:
            self._suspending = None if number == signals.CONTINUE else received
        if number not in signals.STOP_REQUESTS or signals.was_ignored_at_start(number):
            self._others[number] = received
            self._send(received)
            if number in signals.SUSPENDING and self._job.returncode is not None:  # There is no job left to follow.
                signals.raise_with_default_action(number)
            return
        repeated = any(earlier.number == number for earlier in self.received)
        self.received.append(received)
        self._held = {held: waits_for for held, waits_for in self._held.items() if held.number != number}
        if saves and not (received.shared or repeated or number in signals.FROM_THE_KEYBOARD):
            self._held[received] = saves
        else:
            self._ask_to_stop(received, self._grace)
        self._context.record.note("signal", name=signals.name_of(number))

    def check(self, saves: Sequence[SaveInProgress]) -> None:
        """Release the signals whose saves have ended, and follow a job that was suspended. Call this often."""
        for received, waits_for in list(self._held.items()):
            waited = time.monotonic() - received.at
            if not any(save in waits_for for save in saves):
                del self._held[received]
                self._ask_to_stop(received, self._grace)
            elif waited >= (LONGEST_SAVE_SECONDS if self._grace is None else self._grace):
                del self._held[received]
                self._ask_to_stop(received, None if self._grace is None else KILL_DELAY_SECONDS)
            elif waited >= _SILENT_HOLD_SECONDS:
                name = signals.name_of(received.number)
                self._context.console.say_once(f"{name} waits for a save to finish; send it again to pass it on now")
        request = self._suspending
        if request and time.monotonic() - request.at < _SUSPEND_SECONDS and process_tree.is_suspended(self._job.pid):
            self._suspending = None
            signals.raise_with_default_action(request.number)  # The shell gives a prompt once `run` stops too.

    def reach_training_processes(self, seen: Observations) -> None:
        """Signal the processes that take snapshots, if a wrapper such as `bash train.sh` has not. Call this often."""
        while self._on_their_way and time.monotonic() - self._on_their_way[0][1] >= _WRAPPER_SECONDS:
            received = self._on_their_way.popleft()[0]
            missed = {
                peer.pid
                for peer in seen.training | seen.stopping.ready
                if seen.signalled_at.get(peer, float("-inf")) < received.at - _WRAPPER_SECONDS
                and peer.pid != self._job.pid
                and not (received.shared and process_tree.in_our_group(peer.pid))
            }
            if missed:
                process_tree.send((p for p in self._context.processes.members() if p.pid in missed), received.number)

    def stopping_signal(self, exit_code: int) -> Received | None:
        """Return the signal that ended the job, if any. A job may outlive all but SIGTERM, as `pdb` does Ctrl-C."""
        if (other := self._others.get(exit_code - 128)) and other.number not in signals.NOT_FATAL:
            self.received.append(other)
            self._context.record.note("signal", name=signals.name_of(other.number))
            self._remember_processes()
        window = _RECENT_SECONDS if self._grace is None else 2 * self._grace + KILL_DELAY_SECONDS
        for received in reversed(self.received):
            recent = time.monotonic() - received.at <= window
            if recent or received.number == signal.SIGTERM or exit_code == 128 + received.number:
                return received
        return None

    def close(self) -> None:
        self._probe.close()

    def _ask_to_stop(self, received: Received, kill_after: float | None) -> None:
        self._remember_processes()
        self._send(received)
        if received.number in signals.SNAPSHOT_REQUESTS:
            self._on_their_way.append((received, time.monotonic()))
        if received.number == signal.SIGTERM and kill_after is not None:
            self.kill_at = min(self.kill_at, time.monotonic() + kill_after)

    def _remember_processes(self) -> None:
        with self._context.console.optional("listing the job's processes"):
            self.signalled_processes = self._context.processes.members()

    def _send(self, received: Received) -> None:
        has_it = received.shared and process_tree.in_our_group(self._job.pid)
        # A SIGCONT for the group can overtake the stop signal that `run` is still passing on.
        if not has_it or (received.number == signals.CONTINUE and process_tree.is_suspended(self._job.pid)):
            with suppress(OSError, ValueError):  # The job may be another user's, and Windows sends few signals.
                self._job.send_signal(received.number)
