"""The pty that stands in for a terminal as the job's standard error, so that colors and progress bars work."""

import os
import select
import sys
from contextlib import suppress

from torchward.findings.debug import debug

_OUTPUT_MODES, _LOCAL_MODES = 1, 3  # Positions in the list that `termios.tcgetattr` returns.


def open_pty(terminal: int) -> tuple[int, int] | None:
    """Return the master and the job's end of a new pty, or None if `terminal` is not a terminal."""
    if sys.platform == "win32" or not os.isatty(terminal):
        return None
    import termios

    try:
        master, job_end = os.openpty()
    except OSError as error:
        debug("standard error is a pipe, since no pty could be opened: %s", error)
        return None
    attributes = termios.tcgetattr(job_end)
    attributes[_OUTPUT_MODES] &= ~termios.OPOST  # The real terminal already turns LF into CR LF.
    termios.tcsetattr(job_end, termios.TCSANOW, attributes)
    copy_size(terminal, master)
    return master, job_end


def copy_size(terminal: int, master: int) -> None:
    if sys.platform != "win32":
        import fcntl
        import termios

        with suppress(OSError):
            fcntl.ioctl(master, termios.TIOCSWINSZ, fcntl.ioctl(terminal, termios.TIOCGWINSZ, bytes(8)))


def forward_keys(terminal: int, master: int) -> None:
    """Pass typed keys to a pager. `less` and `more` take standard error's terminal out of line mode and read from it.

    The real terminal stays in line mode. Otherwise the next program to use it would restore the changed mode.
    """
    if sys.platform == "win32":
        return
    import termios

    with suppress(OSError, termios.error):
        if not termios.tcgetattr(master)[_LOCAL_MODES] & termios.ICANON and os.tcgetpgrp(terminal) == os.getpgrp():
            keyboard = os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK)
            try:
                keys = os.read(keyboard, 4096)
            finally:
                os.close(keyboard)
            if select.select([], [master], [], 0)[1]:
                os.write(master, keys.removesuffix(b"\n") or keys)
