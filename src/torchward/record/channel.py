"""How a job's processes send `events` to `run`. A socket carries them, because a file would fail with the disk.

Each process has its own connection, opened by its first event. It carries lines: a JSON object is an event, and any
other line is part of a stack dump.
"""

import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from torchward.record.events import Hello, JobEvent

ADDRESS_VARIABLE = "_TORCHWARD_CHANNEL"
"""`TOKEN ADDRESS`: an abstract Unix socket's name on Linux, else a port on the loopback interface."""

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_TIMEOUT_SECONDS = 2.0  # If `run` has stopped reading, the job goes on without it.


class _Connection:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # Re-entrant, since a signal handler may save.
        self.socket: socket.socket | None = None
        self.identity: os.stat_result | None = None
        self.tried = False

    def get(self) -> socket.socket | None:
        if self.socket is not None and not self._still_ours():
            self.socket.detach()
            self.socket, self.tried = None, False
        if not self.tried and (setting := os.environ.get(ADDRESS_VARIABLE)):
            self.tried = True
            with suppress(OSError, ValueError):
                token, address = setting.split()
                self._connect(token, address)
        return self.socket

    def _connect(self, token: str, address: str) -> None:
        family = socket.AF_INET
        if sys.platform == "linux":
            family = socket.AF_UNIX
        link = socket.socket(family)
        try:
            link.settimeout(_TIMEOUT_SECONDS)
            link.connect(f"\0{address}" if sys.platform == "linux" else ("127.0.0.1", int(address)))
            _write(link, Hello(token, os.getpid(), current_rank()))
        except BaseException:
            link.close()
            raise
        self.socket = link
        self.identity = None if sys.platform == "win32" else os.fstat(link.fileno())

    def _still_ours(self) -> bool:
        """A job may close every descriptor, and then open a file of its own under the same number."""
        try:
            return self.socket is not None and (
                self.identity is None or os.path.samestat(os.fstat(self.socket.fileno()), self.identity)
            )
        except OSError:
            return False

    def release(self) -> None:
        """Let go of the socket without closing its descriptor, which a stack dump may still be set to use."""
        if self.socket is not None:
            if self._still_ours():
                with suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)
            self.socket.detach()
            self.socket = None

    def __del__(self) -> None:
        if self.socket is not None:
            self.socket.detach()  # No ResourceWarning at exit: the kernel closes it.


_connection = _Connection()

last_events: list[Callable[[], None]] = []
"""What `send_last` calls."""


def _reset_in_child() -> None:
    global _connection
    if _connection.socket is not None and _connection._still_ours():
        _connection.socket.close()
    _connection = _Connection()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_in_child)


def _write(link: socket.socket, event: JobEvent) -> None:
    link.sendall(event.encode(), getattr(socket, "MSG_NOSIGNAL", 0))


def send(event: JobEvent) -> bool:
    """Send an event to `run`. Never raises. Returns False if no `run` is listening, as after `protect()`."""
    with _connection.lock:
        if (link := _connection.get()) is None:
            return False
        try:
            _write(link, event)
        except OSError:
            _connection.release()
            return False
        return True


def send_last() -> None:
    """Send what exit handlers would have sent. Call this before raising a signal that ends the process."""
    for send_own in last_events:
        send_own()


def has_room() -> bool:
    """Whether `run` keeps up. Events that can be spared must neither hold up the job nor crowd out the others."""
    if (fd := descriptor()) is None:
        return False
    if sys.platform == "win32":
        return bool(select.select([], [fd], [], 0)[1])
    (poll := select.poll()).register(fd, select.POLLOUT)
    return bool(poll.poll(0))


def descriptor() -> int | None:
    """Return this process's connection to `run`, opening it if need be. A forked child has to ask again."""
    with _connection.lock:
        link = _connection.get()
        return None if link is None else link.fileno()


def current_rank() -> int | None:
    """Return this process's rank: from the process group if there is one, else from the launcher's variables."""
    with suppress(AttributeError, KeyError, RuntimeError, ValueError):
        if (distributed := sys.modules["torch.distributed"]).is_initialized():
            return int(distributed.get_rank())
    return next((int(value) for name in _RANK_VARIABLES if (value := os.environ.get(name, "")).isdecimal()), None)
