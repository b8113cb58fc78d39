"""Holding SIGTERM and SIGUSR1 until the job is between two steps."""

import functools
import importlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchward.checkpoint.state import dead_workers

SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))

_SECONDS_TO_FOLLOW = 1.0  # Slurm signals a job's processes one by one, so a worker may die first.

_Handler = Callable[[int, FrameType | None], Any] | int

_watches: list["Watch"] = []
_replaced: dict[int, _Handler] = {}
_was_signalled = False  # It stays so: the dead workers are still on torch's list while the job winds down.


class Watch:
    """`received` is the first signal since `start`. Only the main thread can take signals; elsewhere none comes."""

    def __init__(self) -> None:
        self.received: int | None = None

    def start(self) -> None:
        if self in _watches or threading.current_thread() is not threading.main_thread():
            return
        _watches.append(self)
        _outlast_workers()
        for number in SIGNALS:
            # None is a handler that was set from C, which Python could not put back.
            if (handler := signal.getsignal(number)) not in (None, _note):
                _replaced[number] = handler
                signal.signal(number, _note)

    def stop(self) -> int | None:
        """Give the signals back, and pass on to the job's own handler one that was held. Returns that signal."""
        if self in _watches and threading.current_thread() is threading.main_thread():
            _watches.remove(self)
            if not _watches:
                handler = _replaced.get(self.received or 0)
                _put_handlers_back()
                if callable(handler) and self.received is not None:
                    handler(self.received, None)
        received, self.received = self.received, None
        return received


def is_under_way() -> bool:
    return any(watch.received is not None for watch in _watches)


def may_explain(error: Exception) -> bool:
    """Whether a signal is held, once one has had time to follow a read from workers that broke."""
    if dead_workers.broke_reading(error):
        _wait_for_signal()
    return is_under_way()


def _note(number: int, frame: FrameType | None) -> None:
    global _was_signalled
    _was_signalled = True
    for watch in _watches:
        watch.received = watch.received or number
    dead_workers.expect_from_now_on()
    dead_workers.interrupt_reading()


@functools.cache
def _outlast_workers() -> None:
    """torchrun and Slurm signal a loader's workers too, and torch's SIGCHLD handler would raise wherever the job is.

    That handler can run before `_note` or at any line of it, so it has to be ready before the signal comes.
    """
    signal_handling: Any = importlib.import_module("torch.utils.data._utils.signal_handling")
    stock: Callable[[], None] = signal_handling._error_if_any_worker_fails

    def raise_unless_signalled() -> None:
        if any(frame.f_code is _note.__code__ for frame, _ in traceback.walk_stack(sys._getframe())):
            return
        try:
            if not _was_signalled:
                stock()
                return
        except RuntimeError as death:
            if any(f"signal: {signal.strsignal(number)}" in str(death) for number in SIGNALS):
                _wait_for_signal()
            if not _was_signalled:
                raise
        dead_workers.interrupt_reading()

    signal_handling._error_if_any_worker_fails = raise_unless_signalled


def _wait_for_signal() -> None:
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW
    while _watches and not _was_signalled and time.monotonic() < deadline:
        time.sleep(0.01)


def _put_handlers_back() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, handler)


def _leave_to_parent() -> None:
    """A forked child has no steps to finish, and `terminate()` has to end it."""
    global _was_signalled
    _was_signalled = False
    _watches.clear()
    _put_handlers_back()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
