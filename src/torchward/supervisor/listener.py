"""The other end of `record.channel`: receives the events of the job's processes, without a thread."""

import os
import selectors
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from torchward.record import events

LONGEST_LINE = 1 << 20
_READS_PER_POLL = 64


@dataclass(eq=False)
class Peer:
    """One connected process of the job."""

    pid: int = 0
    rank: int | None = None
    unread: bytes = field(default=b"", repr=False)
    unfinished_stack_line: bytes = field(default=b"", repr=False)


Message = tuple[Peer, events.JobEvent]


class Listener:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._woken, self.waker = socket.socketpair()
        self._woken.setblocking(False)
        self.waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ)
        self._token = os.urandom(16).hex()
        self._server: socket.socket | None = None

    def listen(self) -> str:
        """Start to accept processes, and return the value of `channel.ADDRESS_VARIABLE` for them."""
        address = f"torchward-{os.urandom(8).hex()}"
        family = socket.AF_INET
        if sys.platform == "linux":
            family = socket.AF_UNIX
        server = socket.socket(family)
        server.bind(f"\0{address}" if sys.platform == "linux" else ("127.0.0.1", 0))
        server.listen(socket.SOMAXCONN)
        server.setblocking(False)
        self._server = server
        self._selector.register(server, selectors.EVENT_READ)
        return f"{self._token} {address if sys.platform == 'linux' else server.getsockname()[1]}"

    def wake(self) -> None:
        """End a `poll` early, from any thread."""
        with suppress(OSError):
            self.waker.send(b"\0")

    def poll(self, timeout: float) -> Iterator[Message]:
        """Wait up to `timeout` for anything to happen, then yield what has arrived."""
        for _ in range(_READS_PER_POLL):
            if not (ready := self._selector.select(timeout)):
                return
            timeout = 0
            for key, _ in ready:
                if key.fileobj is self._woken:
                    self._woken.recv(4096)
                elif key.fileobj is self._server:
                    self._accept(self._server)
                elif isinstance(key.fileobj, socket.socket):
                    yield from self._receive(key.fileobj, key.data)

    def _accept(self, server: socket.socket) -> None:
        try:
            self._selector.register(server.accept()[0], selectors.EVENT_READ, Peer())
        except (BlockingIOError, ConnectionError):
            pass
        except OSError:  # Out of descriptors. Later processes are refused at once, and go on without us.
            self._selector.unregister(server)
            server.close()

    def _receive(self, link: socket.socket, peer: Peer) -> Iterator[Message]:
        try:
            data = link.recv(1 << 16)
        except OSError:
            data = b""
        *lines, peer.unread = (peer.unread + data).split(b"\n")
        for line in lines:
            line = _untangle(peer, line)
            event = events.decode(line)
            if peer.pid:
                if event is not None:
                    yield peer, event
            elif isinstance(event, events.Hello) and event.token == self._token:
                peer.pid, peer.rank = event.pid, event.rank
                yield peer, event
            else:
                data = b""
                break
        if not data or len(peer.unread) > LONGEST_LINE:
            self._selector.unregister(link)
            link.close()
            if peer.pid:
                yield peer, events.Disconnected()


def _untangle(peer: Peer, line: bytes) -> bytes:
    """faulthandler writes a line in many pieces, so another thread's event may land in the middle of it."""
    if line.startswith(b"{"):
        return line
    start, brace, rest = line.partition(b'{"event": ')
    peer.unfinished_stack_line = (peer.unfinished_stack_line + start)[:LONGEST_LINE]
    if brace:
        return brace + rest
    line, peer.unfinished_stack_line = peer.unfinished_stack_line, b""
    return line
