"""How a job's processes tell `run` what they see. A socket carries it, since a file would fail with the disk.

Each process has its own connection, opened by its first event. It carries lines: a JSON object is an event, and any
other line is part of a stack dump. The first event is `hello`, with the `token`, `pid` and `rank`. The others:

| `event`         | keys                        | means                                                               |
| --------------- | --------------------------- | ------------------------------------------------------------------- |
| `guarding`      | `python`, `torch`           | the guard is active in this process                                 |
| `stacks`        | `signal`                    | that signal makes this process write its stacks to `descriptor()`   |
| `save-started`  | `path`                      | the job is not hung, and a signal should let it finish              |
| `save-stalled`  |                             | it waits for space, so a signal need not wait for it                |
| `save-resumed`  |                             | it writes again                                                     |
| `save-finished` | `path`, `bytes`, `seconds`  | a checkpoint is whole; the files of a folder are reported as one    |
| `save-failed`   | `path`, `finding` or null   | it is not; if the job now fails, this may be why                    |
| `trouble`       | `finding`                   | the job goes on, or waits, but `--notify` should run                |
| `finding`       | `finding`                   | seen live (a damaged file, a bad sample); counts if the job fails   |
| `fork`          | `finding`                   | a fork was unsafe; counts only if a worker then dies                |
| `notice`        | `text`                      | `run` prints it once, however many processes send it                |

Paths are absolute, and a `finding` is `Finding.to_dict()`. `run` passes over events and keys that it does not know.
"""

import json
import os
import socket
import sys
import threading
from contextlib import suppress

ADDRESS_VARIABLE = "_TORCHWARD_CHANNEL"
"""`TOKEN ADDRESS`: an abstract Unix socket's name on Linux, else a port on the loopback interface."""

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_PATIENCE_SECONDS = 2.0  # If `run` has stopped reading, the job goes on without it.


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
        link = socket.socket(socket.AF_UNIX if sys.platform == "linux" else socket.AF_INET)
        try:
            link.settimeout(_PATIENCE_SECONDS)
            link.connect(f"\0{address}" if sys.platform == "linux" else ("127.0.0.1", int(address)))
            _write(link, {"event": "hello", "token": token, "pid": os.getpid(), "rank": current_rank()})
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


def _start_afresh() -> None:
    global _connection
    if _connection.socket is not None and _connection._still_ours():
        _connection.socket.close()
    _connection = _Connection()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_start_afresh)


def _write(link: socket.socket, event: dict[str, object]) -> None:
    link.sendall(json.dumps(event).encode() + b"\n", getattr(socket, "MSG_NOSIGNAL", 0))


def send(event: str, **keys: object) -> bool:
    """Tell `run` of an event. Never raises. False where no `run` is listening, as after `protect()`."""
    with _connection.lock:
        if (link := _connection.get()) is None:
            return False
        try:
            _write(link, {"event": event, **keys})
        except OSError:
            _connection.release()
            return False
        return True


def descriptor() -> int | None:
    """This process's connection, for `faulthandler`. A forked child has to ask again."""
    with _connection.lock:
        link = _connection.get()
        return None if link is None else link.fileno()


def current_rank() -> int | None:
    """This process's rank: the process group's if there is one, else the launcher's."""
    with suppress(AttributeError, KeyError, RuntimeError, ValueError):
        if (distributed := sys.modules["torch.distributed"]).is_initialized():
            return int(distributed.get_rank())
    return next((int(value) for name in _RANK_VARIABLES if (value := os.environ.get(name, "")).isdecimal()), None)
