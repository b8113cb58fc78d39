"""Python stacks from a process that dies of a signal, on standard error, and from a hung one, when `run` asks."""

import faulthandler
import functools
import os
import signal
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

from torchward.guard.safety import contained
from torchward.record import channel

_STDERR = 2  # The descriptor itself: notebooks and experiment trackers replace `sys.stderr`.
_FATAL = ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL")


def install(torch: ModuleType) -> None:
    taken = _signals_taken()
    # A JVM or a Go library lives on handling SIGSEGV. On Windows, faulthandler reports exceptions that are handled.
    if sys.platform != "win32" and not any(getattr(signal, name) in taken for name in _FATAL):
        if not faulthandler.is_enabled():
            faulthandler.enable(_STDERR)
    if sys.platform == "linux":
        # The low real-time signals are the ones that libraries pick, and the top two belong to debuggers.
        free = [number for number in range(signal.SIGRTMIN + 8, signal.SIGRTMAX - 2) if number not in taken]
        if free and _dump_on(free[-1]):
            os.register_at_fork(after_in_child=functools.partial(_dump_on_again, free[-1]))


def guard_workers(signal_handling: Any) -> None:
    """torch sets handlers of its own in a worker. Set after them, faulthandler prints and passes the signal on."""
    stock = signal_handling._set_worker_signal_handlers

    def set_handlers() -> None:
        faulthandler.disable()
        stock()
        with contained("the stacks of dead workers"):
            faulthandler.enable(_STDERR)

    if sys.platform != "win32":
        signal_handling._set_worker_signal_handlers = set_handlers


def _dump_on(number: int) -> bool:
    if (descriptor := channel.descriptor()) is None:
        return False
    faulthandler.register(number, descriptor)
    return channel.send("stacks", signal=number)


def _dump_on_again(number: int) -> None:
    with contained("the stacks of hung processes"):
        if signal.getsignal(number) is signal.SIG_DFL:  # Else the job has since taken that signal.
            _dump_on(number)


def _signals_taken() -> set[int]:
    """The signals that are caught or ignored. Only the kernel knows of a handler that was set from C."""
    taken: set[int] = {number for number in signal.valid_signals() if signal.getsignal(number) is not signal.SIG_DFL}
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for mask in [int(line.split()[1], 16) for line in status if line.startswith((b"SigCgt", b"SigIgn"))]:
            taken.update(bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1)
    return taken
