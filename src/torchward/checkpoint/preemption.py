"""Holding SIGTERM and SIGUSR1 until the job is between two steps."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchward.checkpoint import dead_workers

SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name))

_Handler = Callable[[int, FrameType | None], Any] | int

_watches: list["Watch"] = []
_replaced: dict[int, _Handler] = {}


class Watch:
    """`received` is the first signal since `start`. Only the main thread can take signals; elsewhere none comes."""

    def __init__(self) -> None:
        self.received: int | None = None

    def start(self) -> None:
        if self in _watches or threading.current_thread() is not threading.main_thread():
            return
        _watches.append(self)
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


def _note(number: int, frame: FrameType | None) -> None:
    for watch in _watches:
        watch.received = watch.received or number
    # torchrun and Slurm signal a DataLoader's workers too, and torch's SIGCHLD handler would then raise at whatever
    # line the job is on. It stays off: the dead workers are still on its list while the job winds down.
    if sys.platform != "win32" and getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, dead_workers.interrupt_reading)
    dead_workers.free_locks_from_now_on()


def _put_handlers_back() -> None:
    while _replaced:
        number, handler = _replaced.popitem()
        if signal.getsignal(number) is _note:
            signal.signal(number, handler)


def _leave_to_parent() -> None:
    """A forked child has no steps to finish, and `terminate()` has to end it."""
    _watches.clear()
    _put_handlers_back()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
