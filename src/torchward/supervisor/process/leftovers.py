"""The processes that are still running after the job's first process has failed or been stopped."""

import signal
import time
from collections.abc import Callable, Sequence

from psutil import Process

from torchward.supervisor.context import RunContext
from torchward.supervisor.process import process_tree, signals
from torchward.supervisor.process.forwarding import KILL_DELAY_SECONDS, LONGEST_SAVE_SECONDS, Received, SignalForwarder
from torchward.supervisor.process.ranks import RankFinder

_SETTLE_SECONDS = 1.0  # Resource trackers and torch_shm_manager exit by themselves once their parent has.
_SILENT_WAIT_SECONDS = 10.0
_LISTED_PIDS = 8


class Leftovers:
    """`poll_until(condition, seconds)` handles signals and events while it waits, and `saving()` tells of a save."""

    def __init__(
        self,
        context: RunContext,
        forwarder: SignalForwarder,
        poll_until: Callable[[Callable[[], bool], float], None],
        saving: Callable[[], bool],
        grace: float | None,
    ) -> None:
        self._console, self._processes, self._grace = context.console, context.processes, grace
        self._forwarder, self._poll_until, self._saving = forwarder, poll_until, saving
        self._earlier_signals = len(forwarder.received)
        self._save_seconds = LONGEST_SAVE_SECONDS if self._grace is None else self._grace

    def pass_on(self, stop: Received, exit_code: int, ranks: RankFinder) -> None:
        """Send `stop` to the processes that never got it, and wait for them. Only `--grace` or Ctrl-C ends the wait.

        A wrapper such as `bash train.sh`, or `torchrun` on SIGUSR1, dies of a signal without passing it on. What the
        job started in answer to the signal, such as an upload, is neither signalled nor waited for.
        """
        if stop.number not in signals.FROM_THE_KEYBOARD:
            self._poll_until(lambda: self._signalled_again() or not self._saving(), self._save_seconds)
        only_ranks = stop.number in signals.ADVANCE_WARNINGS and exit_code != 128 + stop.number  # The job handled it.
        signalled: set[tuple[Process, Received]] = set()

        def finished() -> bool:
            latest = self._forwarder.received[-1] if self._signalled_again() else stop
            members = self._processes.members()
            awaited = self._awaited(latest.number, ranks.ranks_and_workers(members), [] if only_ranks else members)
            for process in process_tree.roots(awaited):
                if (process, latest) not in signalled and not (
                    latest.shared and process_tree.in_our_group(process.pid)
                ):
                    signalled.add((process, latest))
                    process_tree.send([process], latest.number)
            if awaited and time.monotonic() - started > _SILENT_WAIT_SECONDS:
                self._console.say_once("waiting for the job's remaining processes to stop; --grace sets a limit")
            return not awaited or (latest is not stop and latest.number in signals.FROM_THE_KEYBOARD)

        started = time.monotonic()
        self._poll_until(finished, float("inf") if self._grace is None else self._grace)

    def end_all(self) -> None:
        self._end(self._processes.members)

    def end_ranks_and_workers(self, ranks: RankFinder) -> None:
        """End what would hold on to GPUs, ports and memory. Any other program goes on, as it would without `run`."""
        self._poll_until(lambda: not self._processes.members(), _SETTLE_SECONDS)
        if ended := self._end(lambda: ranks.ranks_and_workers(self._processes.members())):
            pids = ", ".join(map(str, ended[:_LISTED_PIDS])) + (", ..." if len(ended) > _LISTED_PIDS else "")
            self._console.say(f"ended the ranks and workers that the job left running (pid {pids})")
        self._processes.release(self._processes.members())

    def _signalled_again(self) -> bool:
        return len(self._forwarder.received) > self._earlier_signals

    def _awaited(self, number: int, own: Sequence[Process], others: Sequence[Process]) -> list[Process]:
        """Select the processes that signal `number` is meant for. `own` are the job's ranks and workers."""
        earlier = set(self._forwarder.signalled_processes)
        others = [process for process in others if process in earlier and process not in own]
        if number in signals.FROM_THE_KEYBOARD:  # Background programs ignore it, and daemons have left the terminal.
            own, others = [], [*own, *(process for process in others if process_tree.in_our_group(process.pid))]
        return [*own, *(p for p in others if number == signal.SIGTERM or not process_tree.ignores(p.pid, number))]

    def _end(self, select: Callable[[], Sequence[Process]]) -> list[int]:
        """Send SIGTERM and then SIGKILL, each after any save in progress. Returns the pids that were signalled."""

        def wait_for_saves() -> None:
            self._poll_until(lambda: not self._saving() or self._signalled_again() or not select(), self._save_seconds)

        wait_for_saves()
        process_tree.send(ended := select(), signal.SIGTERM)
        if ended:
            self._poll_until(lambda: not select(), KILL_DELAY_SECONDS)
            wait_for_saves()

            def kill_remaining() -> bool:
                process_tree.send(remaining := select(), None)
                return not remaining

            self._poll_until(kill_remaining, KILL_DELAY_SECONDS)
        return [process.pid for process in ended]
