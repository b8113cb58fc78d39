"""Dumping Python stacks: to standard error when a signal kills a process, and to `run` when a process hangs."""

import faulthandler
import functools
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from torchward.guard import internals
from torchward.guard.safety import contained
from torchward.record import channel, events

_STDERR = 2  # Not `sys.stderr`, which notebooks and experiment trackers replace.
_FATAL_SIGNALS = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")


def install(torch: ModuleType) -> None:
    in_use = _signals_in_use()
    # A JVM or a Go library needs its own SIGSEGV handler. On Windows, faulthandler reports handled exceptions too.
    if sys.platform != "win32" and not any(getattr(signal, name) in in_use for name in _FATAL_SIGNALS):
        if not faulthandler.is_enabled():
            faulthandler.enable(_STDERR)
    if sys.platform == "linux":
        # Libraries use the low real-time signals, and debuggers use the top two.
        free = [number for number in range(signal.SIGRTMIN + 8, signal.SIGRTMAX - 2) if number not in in_use]
        if free and _register_dump_signal(free[-1]):
            os.register_at_fork(after_in_child=functools.partial(_register_after_fork, free[-1]))


def guard_workers(signal_handling: Any) -> None:
    """Enable faulthandler after torch's own handlers in a DataLoader worker, so that it prints and then calls them."""

    def set_handlers(original: Callable[[], None]) -> None:
        faulthandler.disable()
        original()
        with contained("the stacks of dead workers"):
            faulthandler.enable(_STDERR)

    if sys.platform != "win32":
        internals.wrap_worker_signal_setup(signal_handling, lambda original: functools.partial(set_handlers, original))


def _register_dump_signal(number: int) -> bool:
    """Make this signal dump the stacks to `run`, and tell `run` its number. Return False if there is no `run`."""
    if sys.platform == "win32":
        return False
    if (descriptor := channel.descriptor()) is None:
        return False
    faulthandler.register(number, descriptor)
    return channel.send(events.StackSignal(number))


def _register_after_fork(number: int) -> None:
    with contained("the stacks of hung processes"):
        if signal.getsignal(number) is signal.SIG_DFL:  # Otherwise the job has since set its own handler.
            _register_dump_signal(number)


def _signals_in_use() -> set[int]:
    """Return the signals that are caught or ignored. Only the kernel knows about handlers that were set from C."""
    in_use: set[int] = {number for number in signal.valid_signals() if signal.getsignal(number) is not signal.SIG_DFL}
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for mask in [int(line.split()[1], 16) for line in status if line.startswith((b"SigCgt", b"SigIgn"))]:
            in_use.update(bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1)
    return in_use
