"""Catching the signals that are sent to `run`, so that they can be passed on to the job."""

import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress


def _named(names: str) -> frozenset[int]:
    """Return the signals among `names` that this platform has."""
    return frozenset(getattr(signal, name) for name in names.split() if hasattr(signal, name))


FROM_THE_KEYBOARD = _named("SIGINT SIGQUIT SIGBREAK")
ADVANCE_WARNINGS = _named("SIGUSR1 SIGUSR2 SIGXCPU")
"""A scheduler sends these ahead of time. A job may handle one and continue."""

STOP_REQUESTS = FROM_THE_KEYBOARD | ADVANCE_WARNINGS | _named("SIGTERM SIGHUP")
"""The signals with which people and schedulers ask a job to stop."""

SNAPSHOT_REQUESTS = _named("SIGTERM SIGUSR1 SIGUSR2 SIGHUP SIGINT")
"""Under `--resume`, a job answers these with a snapshot."""

SUSPENDING = _named("SIGTSTP SIGTTIN SIGTTOU")
CONTINUE: int | None = getattr(signal, "SIGCONT", None)
CATCHABLE = frozenset(signal.valid_signals()) - _named("SIGKILL SIGSTOP")

NOT_FATAL = SUSPENDING | _named("SIGCONT SIGWINCH SIGURG SIGINFO")

# `run` can cause these itself, and a Python handler cannot tell those from the ones that another process sent. After a
# real SIGSEGV it would even loop for ever. On Linux they are blocked, and `sigwaitinfo` picks out the sent ones.
_SELF_INFLICTED = _named("SIGSEGV SIGBUS SIGFPE SIGILL SIGTRAP SIGSYS SIGABRT SIGPIPE SIGXFSZ SIGCHLD")

_ignored_at_start: set[int] = set()
_blocked_at_start: set[int] = set()
_for_job_only: deque[int] = deque(maxlen=1000)


def name_of(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def catch(wake_fd: int) -> deque[int]:
    """Queue the signals that would end `run`, and write to `wake_fd` for each. Call this before starting any thread.

    A signal that is ignored, as SIGHUP is under `nohup`, stays ignored, and the job inherits that.
    """
    fatal: deque[int] = deque()
    # Python ignores SIGPIPE and SIGXFSZ by itself, and `subprocess` restores their defaults.
    _ignored_at_start.update(n for n in CATCHABLE - _named("SIGPIPE SIGXFSZ") if signal.getsignal(n) is signal.SIG_IGN)
    for number in CATCHABLE - NOT_FATAL - _SELF_INFLICTED - _ignored_at_start:
        signal.signal(number, lambda number, frame: fatal.append(number))
    signal.set_wakeup_fd(wake_fd, warn_on_full_buffer=False)
    if sys.platform != "win32":
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it were ignored, the kernel would discard the exit code.
        awaited = _SELF_INFLICTED | _ignored_at_start if sys.platform == "linux" else frozenset()
        _blocked_at_start.update(signal.pthread_sigmask(signal.SIG_SETMASK, awaited))
        if awaited:
            threading.Thread(target=_await_blocked, args=(awaited, wake_fd), name="signals", daemon=True).start()
    return fatal


def _await_blocked(numbers: Iterable[int], wake_fd: int) -> None:
    if sys.platform != "linux":
        return
    while True:
        info = signal.sigwaitinfo(numbers)
        # A positive code means that the kernel sent it: for SIGCHLD, on behalf of one of our own children.
        if info.si_pid != os.getpid() and not (info.si_signo == signal.SIGCHLD and info.si_code > 0):
            _for_job_only.append(info.si_signo)
            with suppress(OSError):
                os.write(wake_fd, b"\0")


@contextmanager
def catch_for_job() -> Iterator[deque[int]]:
    """Queue the remaining signals, which matter only while a job runs. At other times they keep their usual effect."""
    _for_job_only.clear()
    numbers = NOT_FATAL - _ignored_at_start
    for number in numbers:
        signal.signal(number, lambda number, frame: _for_job_only.append(number))
    try:
        yield _for_job_only
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def was_ignored_at_start(number: int) -> bool:
    return number in _ignored_at_start


def child_setup(*, inherit: bool = True) -> Callable[[], None] | None:
    """Return a `preexec_fn` that ignores and blocks the signals that `run` started with, or none without `inherit`."""
    if sys.platform == "win32":
        return None

    def set_up() -> None:
        for number in _ignored_at_start:
            signal.signal(number, signal.SIG_IGN if inherit else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, _blocked_at_start if inherit else ())

    return set_up


@contextmanager
def all_blocked() -> Iterator[None]:
    """Block every signal in this thread. A process that it starts meanwhile inherits that."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, CATCHABLE)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def raise_with_default_action(number: int) -> None:
    handler = signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, handler)


def interrupt_the_shell() -> None:
    """Die of SIGINT, as the job did. A shell takes a plain exit code of 130 as handled, and continues its loop."""
    if sys.platform != "win32" and os.getsid(0) != os.getpid():  # A session leader has no shell above it.
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            if os.tcgetpgrp(terminal.fileno()) == os.getpgrp():
                raise_with_default_action(signal.SIGINT)
