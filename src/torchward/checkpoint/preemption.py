"""Holding the signals that ask a job to stop until it has finished and saved its step."""

import functools
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from torchward.checkpoint import dead_workers, internals
from torchward.checkpoint.distributed.ranks import world_size
from torchward.record import channel, events

STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGINT") if hasattr(signal, name)
)

_SIGNAL_DELAY_SECONDS = (
    1.0  # Where a job's processes are signalled one by one, a worker may die before the job is told.
)
_READER_EXIT_MILLISECONDS = 100
_WARM_UP_STEPS = 2  # The first ones compile and fill caches.
_HEADROOM, _SHORTEST_WAIT_SECONDS = 1.25, 1.0  # With these, `run` is told only a few times.
_FIRST_CTRL_C = b"\ntorchward: finishing this step to save it. Press Ctrl-C again to stop at once.\n"

_Handler = Callable[[int, FrameType | None], Any] | int

_set_handler, _get_handler = signal.signal, signal.getsignal
_holders: list["SignalHolder"] = []
_original_handlers: dict[int, _Handler] = {}
_was_signalled = False  # Never reset: the dead workers stay on torch's list while the job winds down.


class CtrlCExit(SystemExit, KeyboardInterrupt):
    """Ends a job after Ctrl-C. `except KeyboardInterrupt` catches it; uncaught, it exits without a traceback."""


def exit_for(number: int) -> SystemExit:
    """Return the exception that ends the process with the usual exit code for a signal."""
    return (CtrlCExit if number == signal.SIGINT else SystemExit)(128 + number)


class SignalHolder:
    """Records the stop signals instead of letting them act. Python delivers signals only to the main thread.

    Attributes:
        on_signal: Called first for each signal. It returns False if it has dealt with the signal itself.
        held: The different signals since `start`, in order.
        ctrl_c_count: How often Ctrl-C was pressed since `start`. The second one is not held.
    """

    def __init__(self, on_signal: Callable[[int], bool] = lambda _: True) -> None:
        self.on_signal = on_signal
        self.held: list[int] = []
        self.ctrl_c_count = 0
        self._is_polled = self._has_let_go = False
        self._steps, self._stepped_at, self._longest_wait = 0, 0.0, 0.0

    @property
    def received(self) -> int | None:
        """The signal that the job is stopping for: the first, unless the ranks have agreed on another."""
        return self.held[0] if self.held else None

    @received.setter
    def received(self, number: int) -> None:
        if not self.held:
            channel.send(events.StopSignalSeen(number))
        self.held = [number, *(other for other in self.held if other != number)]

    def note_step(self, patience: float = float("inf")) -> None:
        """Measure how long a signal may wait, so that `run` asks in time. It waits no longer than `patience`."""
        now = time.monotonic()
        wait, self._stepped_at, self._steps = min(now - self._stepped_at, patience), now, self._steps + 1
        if self._has_let_go and self._steps > _WARM_UP_STEPS:
            self._has_let_go = False
            channel.send(events.StopSignalOutlived())
        if self._steps > _WARM_UP_STEPS and wait > self._longest_wait:
            self._longest_wait = max(wait * _HEADROOM, _SHORTEST_WAIT_SECONDS)
            self._tell_run()

    def start(self, *, polled: bool = True) -> None:
        """Start holding signals. A signal that is ignored, as SIGHUP is under `nohup`, stays ignored.

        Args:
            polled: Whether the job is known to look at `received` after each step. Until it is, Ctrl-C and the job's
                own handlers for SIGHUP and SIGUSR2 are left alone, since they would otherwise be put off for hours.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        if self not in _holders:
            _holders.append(self)
            _tolerate_dead_workers()
        for number in set(STOP_SIGNALS) - _original_handlers.keys():
            handler = signal.getsignal(number)
            # None stands for a handler that was set from C, which Python could not put back.
            if handler not in (None, signal.SIG_IGN) and (
                polled or number.name in ("SIGTERM", "SIGUSR1") or not callable(handler)
            ):
                _original_handlers[number] = handler
                _set_handler(number, _hold)
        if polled and not self._is_polled:
            self._is_polled, self._steps = True, 0
            self._tell_run()

    def stop(self, *, call_handler: bool = True) -> int | None:
        """Put the job's handlers back, call its own handlers for the signals that were held, and return the first."""
        received, held, self.held, self.ctrl_c_count = self.received, self.held, [], 0
        if self in _holders and threading.current_thread() is threading.main_thread():
            _holders.remove(self)
            self._is_polled, self._has_let_go, self._steps = False, bool(held), 0
            self._tell_run()
            if not _holders:
                handlers = {number: _original_handlers.get(number) for number in held}
                _restore_handlers()
                for number, handler in handlers.items():
                    if call_handler and callable(handler) and handler is not signal.default_int_handler:
                        handler(number, None)
        return received

    def _tell_run(self) -> None:
        active = any(holder._is_polled for holder in _holders)
        ranks = world_size() if active else 1  # At exit, torch may be gone.
        rank = channel.current_rank() if ranks > 1 else 0
        channel.send(events.SavesOnRequest(active, self._longest_wait, rank or 0, ranks))


@functools.cache
def intercept_new_handlers() -> None:
    """While signals are held, have a handler that the job sets wait its turn like one that it had set before."""

    @functools.wraps(_set_handler)
    def set_handler(number: int, handler: Any) -> Any:
        if number not in _original_handlers or threading.current_thread() is not threading.main_thread():
            return _set_handler(number, handler)
        previous = _original_handlers.pop(number)
        if handler == signal.SIG_IGN:
            _set_handler(number, handler)
        else:
            _original_handlers[number] = handler
        return previous

    signal.signal = set_handler  # type: ignore[assignment]
    signal.getsignal = lambda number: _original_handlers.get(number, _get_handler(number))  # type: ignore[assignment]


def is_signal_held() -> bool:
    return any(holder.received is not None for holder in _holders)


def may_have_caused(error: Exception) -> bool:
    """Return whether a held signal may explain `error`. After a broken read from workers, wait briefly for one."""
    if dead_workers.came_from_read(error):
        _wait_for_signal()
    return is_signal_held()


def _hold(number: int, frame: FrameType | None) -> None:
    global _was_signalled
    _was_signalled = True
    if not all(holder.on_signal(number) for holder in tuple(_holders)):
        return
    for holder in _holders:
        holder.received = holder.received or number
        if number not in holder.held:  # submitit ignores the SIGTERM of a preemption, and acts on the SIGUSR2 after it.
            holder.held.append(number)
        holder.ctrl_c_count += number == signal.SIGINT
    dead_workers.prevent_hangs()
    if number == signal.SIGINT and any(holder.ctrl_c_count > 1 for holder in _holders):
        raise KeyboardInterrupt
    if signal.Signals(number).name in ("SIGINT", "SIGHUP"):
        _discard_output_if_closed()
    if number == signal.SIGINT and os.environ.get("LOCAL_RANK", "0") == "0":
        with suppress(OSError):
            os.write(2, _FIRST_CTRL_C)
    dead_workers.interrupt_read()


def _discard_output_if_closed() -> None:
    """Keep `print` from failing the step once the terminal has closed, or Ctrl-C has ended `| tee`."""
    if sys.platform != "win32" and hasattr(select, "poll"):
        outputs = select.poll()
        for fd in (1, 2):
            outputs.register(fd, 0)
        for fd, flags in outputs.poll(_READER_EXIT_MILLISECONDS):
            if flags & (select.POLLERR | select.POLLHUP):
                with suppress(OSError), open(os.devnull, "wb") as null:
                    os.dup2(null.fileno(), fd)


@functools.cache
def _tolerate_dead_workers() -> None:
    """torchrun signals a loader's workers too, and torch's SIGCHLD handler then raises wherever the job is.

    That handler can run before `_hold` or at any line of it, so it has to be wrapped before the signal arrives.
    """

    def raise_unless_signalled(raise_for_dead_worker: Callable[[], None]) -> None:
        if any(frame.f_code is _hold.__code__ for frame, _ in traceback.walk_stack(sys._getframe())):
            return
        try:
            if not _was_signalled:
                raise_for_dead_worker()
                return
        except RuntimeError as death:
            if any(f"signal: {signal.strsignal(number)}" in str(death) for number in STOP_SIGNALS):
                _wait_for_signal()
            if not _was_signalled:
                raise
        dead_workers.interrupt_read()

    internals.wrap(internals.RAISE_FOR_DEAD_WORKER, raise_unless_signalled)


def _wait_for_signal() -> None:
    deadline = time.monotonic() + _SIGNAL_DELAY_SECONDS
    while _holders and not _was_signalled and time.monotonic() < deadline:
        time.sleep(0.01)


def _restore_handlers() -> None:
    while _original_handlers:
        number, handler = _original_handlers.popitem()
        if _get_handler(number) is _hold:
            _set_handler(number, handler)


def _reset_in_child() -> None:
    """A forked child has no step to finish, and `terminate()` must be able to end it."""
    global _was_signalled
    _was_signalled = False
    _holders.clear()
    _restore_handlers()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_in_child)
