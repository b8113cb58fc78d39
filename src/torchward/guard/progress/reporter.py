"""Sending the job's progress to `run`. A step only notes its number and its loss, and a thread does the rest.

The thread starts at the first step or process group, or under `--hang-timeout` at `import torch`.
"""

import atexit
import multiprocessing.util
import os
import signal
import sys
from _thread import start_new_thread
from threading import RLock
from time import monotonic, sleep, time
from types import ModuleType
from typing import Any

from torchward.guard.imports import when_imported
from torchward.guard.progress import HANG_TIMEOUT_VARIABLE, internals, losses
from torchward.guard.progress.main_thread import MainThread
from torchward.guard.progress.rank import Rank
from torchward.guard.safety import contained
from torchward.record import channel, events, save_report
from torchward.resume import steps

_REPORT_SECONDS = 1.0
_EXIT_SECONDS = 2.0
_PROTECTS = "the watch on training steps"


class _Reporter:
    """The state of one process."""

    def __init__(self) -> None:
        # Both are re-entrant, since a signal handler may save. A step takes neither.
        self._send_lock, self._lock = RLock(), RLock()
        self._sent: tuple[int, float] | None = None
        self._main_thread: MainThread | None = None
        self._rank: Rank | None = None
        self._is_over = False

    def on_first_step(self) -> None:
        with contained(_PROTECTS):
            if not self._is_over:
                self.send_steps()
                self.start()

    def on_default_group(self, group: Any) -> None:
        with contained("the watch on ranks"):
            self._leave()
            if group is not None and group.size() > 1:
                self._rank = Rank(group, self.start(), _hang_timeout())

    def start(self) -> MainThread:
        """Start the thread. It is not a `threading.Thread`, because a job may count those, or join them all."""
        if self._main_thread is None:
            self._main_thread = MainThread()
            atexit.register(lambda: _reporter.finish())
            start_new_thread(self._run, (self._main_thread,))
        if multiprocessing.parent_process() is not None:  # A forked child runs no `atexit` function.
            multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
        return self._main_thread

    def send_steps(self) -> bool:
        """Report the steps since the last report, and return whether there were any."""
        with self._send_lock:
            if (last := _losses.last_step) is None or last == (sent := self._sent):
                return False
            self._sent = last
            _losses.collect()
            loss, since = _losses.latest, _losses.non_finite_since
        step, at = last
        seconds = (at - sent[1]) / (step - sent[0]) if sent and step > sent[0] else None
        channel.send(events.Steps(step, time() - (monotonic() - at), seconds, loss, since, channel.current_rank()))
        return True

    def finish(self) -> None:
        with contained(_PROTECTS):
            if not self._is_over:
                self._is_over = True
                _send_last_steps()
                self._leave()

    def _leave(self) -> None:
        """Wait for the thread to come out of torch, which aborts the process if it is there when Python ends."""
        rank, self._rank = self._rank, None
        if is_free := self._lock.acquire(timeout=_EXIT_SECONDS):
            self._lock.release()
        if rank is not None:
            rank.leave(failed=_is_failing(), in_full=is_free)

    def _run(self, main_thread: MainThread) -> None:
        with contained(_PROTECTS):
            if sys.platform != "win32":
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while not self._is_over:
                report_at = monotonic() + _REPORT_SECONDS
                while (left := report_at - monotonic()) > 0:
                    self._sample(left)
                with self._lock:
                    if not self._is_over and not self.send_steps():
                        channel.send(main_thread.position())
                    if (rank := self._rank) is not None:
                        rank.report()

    def _sample(self, seconds: float) -> None:
        """Take a rank's next sample. Any other process only sleeps for `seconds`."""
        if (rank := self._rank) is None:
            sleep(seconds)
            return
        tick, due = rank.next_tick()
        sleep(min(max(0.0, due - time()), _REPORT_SECONDS))
        with self._lock:
            if rank is self._rank:
                rank.sample(tick, due)


_reporter = _Reporter()
_losses = losses.Losses(lambda: _reporter.on_first_step())


def install(torch: ModuleType) -> None:
    if channel.descriptor() is None:
        return
    losses.remember_scalers()
    save_report.before_save.append(_send_before_save)
    channel.last_events.append(_send_last_steps)
    steps.watch(_losses.on_step, when_imported)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_reset_in_child)
    if _hang_timeout():
        _reporter.start()


def watch_ranks(c10d: ModuleType) -> None:
    if channel.descriptor() is not None:
        internals.on_default_group(c10d, lambda group: _reporter.on_default_group(group))
        if _hang_timeout():
            internals.on_rendezvous(c10d, _start_before_joining)


def _start_before_joining() -> None:
    """A forked rank has no thread yet, and `run` has to see that it waits for the others."""
    with contained(_PROTECTS):
        _reporter.start()


def _hang_timeout() -> float | None:
    return float(os.environ.get(HANG_TIMEOUT_VARIABLE) or 0) or None


def _is_failing() -> bool:
    """Whether an exception is on its way out of the process, or has been printed as its end."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    return bool(error.code) if isinstance(error, SystemExit) else error is not None


def _send_before_save() -> None:
    with contained(_PROTECTS):
        _reporter.send_steps()


def _send_last_steps() -> None:
    with contained(_PROTECTS):
        _reporter.send_steps()
        channel.send(events.StepsEnded())


def _reset_in_child() -> None:
    global _reporter
    _losses.reset()
    _reporter = _Reporter()
