"""The job's standard error: passed on unchanged, and read on the way."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torchward.supervisor.process.console import STDERR, Console

if sys.platform != "win32":
    import fcntl
    import select
    import termios

_CHUNK = 1 << 16
_TERMINAL_TICK_SECONDS = 0.2
_LONGEST_DRAIN = 1 << 20  # What a pipe can hold: anything past it was written after the job's end.


class Relay:
    """Give `job_end` to the job as its standard error: a pty if ours is a terminal, so that progress bars work."""

    def __init__(self, console: Console, read: Callable[[bytes], None]) -> None:
        self._console, self._read = console, read
        self._source, self.job_end = _open_terminal() or os.pipe()
        self._stop_source, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._pass_on, name="relay", daemon=True)
        self._heard_at = float("-inf")
        self._writing = self._ended = False
        self._size = b""
        self.resize()

    def start(self) -> None:
        os.close(self.job_end)
        self._thread.start()

    def heard_since(self, moment: float) -> bool:
        """Whether the job has written since then, or is being held up by whoever reads our own standard error."""
        return self._writing or self._heard_at >= moment

    def resize(self) -> None:
        if sys.platform != "win32":
            with suppress(OSError):
                if (size := fcntl.ioctl(STDERR, termios.TIOCGWINSZ, bytes(8))) != self._size:
                    self._size = fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def finish(self) -> None:
        """Pass on what the job wrote, without waiting for processes that it left to close their end."""
        os.close(self._stop)
        self._thread.join(1.0 if sys.platform == "win32" else None)
        if not self._ended and sys.platform != "win32":
            # A daemon that the job started would die of SIGPIPE at its next write, if nobody read it.
            with suppress(OSError):
                subprocess.Popen(["cat"], stdin=self._source, stdout=STDERR, stderr=subprocess.DEVNULL, cwd="/")
        if not self._thread.is_alive():
            os.close(self._source)
        os.close(self._stop_source)

    def _pass_on(self) -> None:
        drained, tick = 0, _TERMINAL_TICK_SECONDS if os.isatty(self._source) else None
        while drained <= _LONGEST_DRAIN:
            stopping = False
            if sys.platform != "win32":
                ready = select.select([self._source, self._stop_source], [], [], tick)[0]
                if tick:
                    self.resize()  # A job that is suspended or in the background gets no SIGWINCH.
                    _pass_keys(self._source)
                if not ready:
                    continue
                if self._source not in ready:
                    return
                stopping = self._stop_source in ready
            try:
                data = os.read(self._source, _CHUNK)
            except OSError:  # A pty's way to say that the other end is closed.
                data = b""
            if not data:
                self._ended = True
                return
            self._writing = True
            self._console.pass_on(data)
            with self._console.optional("reading the job's log"):
                self._read(data)
            self._heard_at, self._writing = time.monotonic(), False
            drained += len(data) * stopping


def _pass_keys(pty: int) -> None:
    """`less` and `more` read keys from standard error's terminal, which they first take out of line mode.

    The real terminal stays in line mode: whatever reads it next would take a changed mode for the one to restore.
    """
    if sys.platform == "win32":
        return
    with suppress(OSError, termios.error):
        if not termios.tcgetattr(pty)[3] & termios.ICANON and os.tcgetpgrp(STDERR) == os.getpgrp():
            keyboard = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
            try:
                keys = os.read(keyboard, _CHUNK)
            finally:
                os.close(keyboard)
            if select.select([], [pty], [], 0)[1]:
                os.write(pty, keys.removesuffix(b"\n") or keys)


def _open_terminal() -> tuple[int, int] | None:
    if sys.platform == "win32" or not os.isatty(STDERR):
        return None
    try:
        source, job_end = os.openpty()
    except OSError:
        return None
    attributes = termios.tcgetattr(job_end)
    attributes[1] &= ~termios.OPOST  # The real terminal turns LF into CR LF; twice would change the bytes.
    termios.tcsetattr(job_end, termios.TCSANOW, attributes)
    return source, job_end
