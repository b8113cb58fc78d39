"""Sending the job's progress to `run`. A step only notes its number and its loss, and a thread does the rest."""

import atexit
import multiprocessing.util
import os
import signal
import sys
from _thread import start_new_thread
from collections.abc import Sequence
from threading import RLock
from time import monotonic, sleep, time
from types import ModuleType
from typing import Any

from torchward.findings.interruptions import is_interruption
from torchward.guard.imports import when_imported
from torchward.guard.progress import losses
from torchward.guard.safety import contained, report_unprotected
from torchward.record import channel, events, save_report
from torchward.resume import steps

REPORT_SECONDS = 1.0

_PROTECTS = "the watch on training steps"


class _Reporter:
    """The state of one process."""

    def __init__(self) -> None:
        self._lock = RLock()  # Re-entrant, since a signal handler may save.
        self._losses = losses.Losses()
        self._last: tuple[int, float] | None = None  # The number of the last step, and its monotonic time.
        self._sent: tuple[int, float] | None = None
        self._is_started = self._is_over = False

    def on_step(self, outputs: Sequence[Any]) -> None:
        if self._is_over:
            return
        try:
            is_first, self._last = self._last is None, (steps.count, monotonic())
            if outputs:
                with self._lock:
                    self._losses.add(steps.count, outputs[0])
            if is_first:
                self.send_steps()
                self.start()
        except Exception as error:
            if is_interruption(error):
                raise
            self._is_over = True
            report_unprotected(_PROTECTS, error)

    def start(self) -> None:
        """Start the thread. It is not a `threading.Thread`, because a job may count those, or join them all."""
        if not self._is_started:
            self._is_started = True
            atexit.register(lambda: _reporter.finish())
            if multiprocessing.parent_process() is not None:  # A forked child runs no `atexit` function.
                multiprocessing.util.Finalize(None, self.finish, exitpriority=0)
            start_new_thread(self._run, ())

    def send_steps(self) -> None:
        with self._lock:
            if (last := self._last) is None or last == (sent := self._sent):
                return
            self._sent = last
            self._losses.collect()
            step, at = last
            seconds = (at - sent[1]) / (step - sent[0]) if sent and step > sent[0] else None
            loss, since = self._losses.latest, self._losses.non_finite_since
            channel.send(events.Steps(step, time() - (monotonic() - at), seconds, loss, since, channel.current_rank()))

    def finish(self) -> None:
        with contained(_PROTECTS), self._lock:
            if not self._is_over:
                self._is_over = True
                self.send_steps()

    def _run(self) -> None:
        with contained(_PROTECTS):
            if sys.platform != "win32":
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            while True:
                sleep(REPORT_SECONDS)
                with self._lock:
                    if self._is_over:
                        return
                    self.send_steps()


_reporter = _Reporter()


def install(torch: ModuleType) -> None:
    if channel.descriptor() is None:
        return
    losses.remember_scalers()
    save_report.before_save.append(_send_before_save)
    steps.watch(lambda outputs: _reporter.on_step(outputs), when_imported)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_reset_in_child)


def _send_before_save() -> None:
    with contained(_PROTECTS):
        _reporter.send_steps()


def _reset_in_child() -> None:
    global _reporter
    _inherited.append(_reporter)  # Freeing its pinned memory would call CUDA, which a forked child cannot do.
    _reporter = _Reporter()


_inherited: list[_Reporter] = []
