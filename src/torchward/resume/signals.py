"""Holding a stop signal until a snapshot has been taken, and then letting it do what it would have done."""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from torchward.checkpoint import preemption
from torchward.record import channel
from torchward.resume import frameworks, refusal

_QUIET_SECONDS = 60.0
_PASS_ON_SECONDS = 0.01
_PR_SET_PDEATHSIG, _PR_GET_PDEATHSIG = 1, 2


class StopSignals:
    """The stop signals of one training process.

    Args:
        on_signal: Called from the handler, for the first signal that is held.
        before_death: Called before a signal is passed on that ends the process without running its exit handlers.
    """

    def __init__(self, on_signal: Callable[[], None], before_death: Callable[[], None]) -> None:
        self._holder = preemption.SignalHolder(self._on_held)
        self.note_step = self._holder.note_step
        self._on_signal, self._before_death = on_signal, before_death
        self._timer: threading.Timer | None = None
        self._is_overdue = False
        self._is_holding = False
        self._quiet_until = 0.0

    @property
    def received(self) -> int | None:
        return self._holder.received

    @property
    def is_cancelled(self) -> bool:
        """Whether Ctrl-C has been pressed a second time."""
        return self._holder.ctrl_c_count > 1

    @property
    def has_own_handler(self) -> bool:
        handler = signal.getsignal(self.received or signal.SIGTERM)
        return callable(handler) and handler is not signal.default_int_handler

    @property
    def is_handler_urgent(self) -> bool:
        """Whether the script's own handler might save something, so that it must not wait long."""
        return self.has_own_handler and not frameworks.only_sets_flag(signal.getsignal(self.received or signal.SIGTERM))

    def hold(self) -> bool:
        """Start holding signals. Return False soon after the script's own handler has run.

        That handler may have set a flag such as `stop_requested`, and no snapshot must have it.
        """
        if not self._is_holding and time.monotonic() >= self._quiet_until:
            preemption.intercept_new_handlers()
            self._holder.start()
            _end_with_parent_by_sigterm()
            self._is_holding = True
        return self._is_holding

    def adopt(self, number: int) -> None:
        """Hold a signal that this process or another rank has received."""
        if self.received is None:
            self._holder.received = number
            self._on_signal()

    def set_deadline(self, seconds: float | None, before: Callable[[], None] = lambda: None) -> None:
        """Pass the held signal on after so long, whatever the job is doing. `before` runs first, in another thread."""

        def expire() -> None:
            before()
            if (number := self.received) and self._timer is threading.current_thread():
                self._is_overdue = True
                os.kill(os.getpid(), number)

        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if seconds is None else threading.Timer(seconds, expire)
        if self._timer is not None:
            self._timer.daemon = True
            self._timer.start()

    def release(self, *, can_raise: bool = True) -> None:
        """Stop holding signals, and pass on those that were held. A finalizer cannot raise a handler's exception."""
        self.set_deadline(None)
        is_cancelled, is_own, held = self.is_cancelled, self.has_own_handler, self._holder.held
        number, self._is_holding, self._is_overdue = self._holder.stop(call_handler=False), False, False
        if number is None or is_cancelled:
            return
        self._quiet_until = time.monotonic() + (_QUIET_SECONDS if is_own else 0)
        refusal.flush_output()
        frameworks.prevent_hang_on_sigterm(signal.getsignal(signal.SIGTERM))
        for number in held:
            if is_fatal := signal.getsignal(number) == signal.SIG_DFL:
                self._before_death()
                channel.send_last()
            if can_raise or is_fatal:
                signal.raise_signal(number)
            else:
                threading.Timer(_PASS_ON_SECONDS, os.kill, (os.getpid(), number)).start()

    def _on_held(self, number: int) -> bool:
        if self._is_overdue:
            self.release()
            return False
        self.adopt(number)
        return True


def _end_with_parent_by_sigterm() -> None:
    """A rank of `mp.spawn` gets SIGINT as each thread of its parent ends. That would count as Ctrl-C pressed twice."""
    if sys.platform == "linux":
        prctl, number = ctypes.CDLL(None).prctl, ctypes.c_int()
        if prctl(_PR_GET_PDEATHSIG, ctypes.byref(number), 0, 0, 0) == 0 and number.value == signal.SIGINT:
            prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM), 0, 0, 0)
