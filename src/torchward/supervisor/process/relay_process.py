"""The relay process, which copies one of the job's output streams to its destination and to `run`.

It is a separate process so that the job can go on writing after `run` has exited or been killed. It ends when the last
writer has closed the stream. `relay.py` runs this file as a script, so it imports only the standard library.
"""

import os
import select
import stat
import struct
import sys
import time
from collections import deque

BUFFER_BYTES = 16_000_000
"""How much output waits in memory while its disk is full. Beyond this, the oldest is dropped."""

PIPE_BYTES = 1 << 20

REQUEST = struct.Struct("?I")
"""From `run`: whether to drop the buffer, and the length of a message from torchward that follows."""

REPORT = struct.Struct("?QQiI")
"""To `run`: whether this answers a request, bytes buffered, bytes dropped, errno, and the length of the output."""

_CHUNK_BYTES = 1 << 16
_RETRY_SECONDS = 0.2


class _Destination:
    """Where the output goes. What a regular file cannot take is buffered, and written as soon as it can."""

    def __init__(self, fd: int) -> None:
        self.buffered = self.dropped = 0  # Only the job's own bytes count, not torchward's messages.
        self.error = 0
        self.failing_since = 0.0
        self.reader_gone = False
        self.fd = fd
        self._is_file = stat.S_ISREG(os.fstat(fd).st_mode)
        self._chunks: deque[tuple[bytearray, bool]] = deque()
        self._mid_line = False

    @property
    def pending(self) -> bool:
        return bool(self._chunks)

    def add(self, data: bytes, *, from_job: bool) -> None:
        if not from_job and self._mid_line:
            data = b"\n" + data
        self._mid_line = not data.endswith(b"\n")
        if self._chunks and self._chunks[-1][1] == from_job and len(self._chunks[-1][0]) < _CHUNK_BYTES:
            self._chunks[-1][0].extend(data)
        else:
            self._chunks.append((bytearray(data), from_job))
        self.buffered += len(data) * from_job

    def flush(self) -> None:
        while self._chunks:
            chunk, from_job = self._chunks[0]
            try:
                written = os.write(self.fd, chunk)
            except BlockingIOError:  # Another program has made the shared descriptor non-blocking.
                select.select([], [self.fd], [])
                continue
            except OSError as error:
                if self._is_file:
                    self.error = error.errno or 0
                    self.failing_since = self.failing_since or time.monotonic()
                    return
                self.reader_gone = isinstance(error, ConnectionError)
                written = len(chunk)
            self.buffered -= written * from_job
            del chunk[:written]
            if not chunk:
                self._chunks.popleft()
        self.failing_since = 0.0

    def drop_oldest(self, keep: int) -> None:
        while self._chunks and (self.buffered > keep or not keep):
            chunk, from_job = self._chunks.popleft()
            self.buffered -= len(chunk) * from_job
            self.dropped += len(chunk) * from_job


class _Copier:
    def __init__(self, source: int, destination: int, reports: int, wait_for_space: float) -> None:
        self.source_open = True
        self.destination = _Destination(destination)
        self._source, self._reports, self._wait_for_space = source, reports, wait_for_space

    @property
    def holds_job(self) -> bool:
        """Whether to stop reading, so that the job waits for space and loses no output."""
        return self.destination.buffered > BUFFER_BYTES and self._may_wait()

    def copy(self) -> int:
        try:
            data = os.read(self._source, PIPE_BYTES)  # All there is, so that no write of the job is split in two.
        except OSError:  # A pty reports the end of its input as EIO.
            data = b""
        self.source_open = bool(data)
        if data:
            self.destination.add(data, from_job=True)
            self.flush()
            self.report(data)
        return len(data)

    def drain(self) -> None:
        """Copy what the job has written so far, but do not keep up with a process that is still writing."""
        copied = 0
        while self.source_open and copied < PIPE_BYTES and _readable([self._source], 0):
            copied += self.copy()

    def lend_file(self, listener: int) -> None:
        """Send the destination's descriptor to a process of the same user. See `guard/stdio.py` for the other end."""
        if sys.platform == "linux":
            import socket
            from contextlib import suppress

            with suppress(OSError), socket.socket(fileno=os.dup(listener)) as server, server.accept()[0] as link:
                _, uid, _ = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if uid in (os.geteuid(), 0):
                    self.drain()
                    error = self.destination.error if self.destination.pending else 0
                    socket.send_fds(link, [b"%d" % error], [self.destination.fd])

    def answer(self, message: bytes, *, drop_buffer: bool) -> None:
        """Write what the job has written so far, and then `message`."""
        self.drain()
        if message:
            self.destination.add(message, from_job=False)
        self.flush()
        if drop_buffer:
            self.destination.drop_oldest(keep=0)
        if self.source_open:
            self.report(is_answer=True)

    def flush(self) -> None:
        self.destination.flush()
        if not self._may_wait():
            self.destination.drop_oldest(keep=BUFFER_BYTES)

    def report(self, data: bytes = b"", *, is_answer: bool = False) -> None:
        state = self.destination
        try:
            write_all(
                self._reports, REPORT.pack(is_answer, state.buffered, state.dropped, state.error, len(data)) + data
            )
        except OSError:  # `run` is gone.
            return

    def _may_wait(self) -> bool:
        return time.monotonic() - self.destination.failing_since < self._wait_for_space


def serve(
    source: int, destination: int, requests: int, reports: int, listener: int, wait_for_space: float, is_stdout: bool
) -> None:
    """Copy until `source` ends, or until standard output loses its reader, as it does with `| head`.

    `requests` and `reports` are pipes from and to `run`. `listener` is the socket for `lend_file`, or -1.
    """
    copier = _Copier(source, destination, reports, wait_for_space)
    watched = [requests] if listener < 0 else [requests, listener]
    if is_stdout and _is_write_end_of_pipe(destination):
        watched.append(destination)
    while copier.source_open and not (is_stdout and copier.destination.reader_gone):
        timeout = _RETRY_SECONDS if copier.destination.pending else None
        ready = _readable(watched if copier.holds_job else [source, *watched], timeout)
        if destination in ready:  # The write end of a pipe is "readable" once it has no reader.
            return
        if requests in ready:
            if header := read_exactly(requests, REQUEST.size):
                drop_buffer, length = REQUEST.unpack(header)
                copier.answer(read_exactly(requests, length), drop_buffer=drop_buffer)
            else:
                watched.remove(requests)
        elif listener in ready:
            copier.lend_file(listener)
        elif source in ready:
            copier.copy()
        else:
            copier.flush()
            copier.report()
    copier.flush()


def read_exactly(fd: int, size: int) -> bytes:
    """Read `size` bytes. Returns none if the pipe ends first."""
    parts = []
    while size:
        if not (part := os.read(fd, size)):
            return b""
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])


if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _is_write_end_of_pipe(fd: int) -> bool:
        return False

    def _readable(fds: list[int], timeout: float | None) -> list[int]:
        """Poll the pipes, since `select` takes only sockets here."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (ready := list(filter(_has_data_or_ended, fds))) and time.monotonic() < deadline:
            time.sleep(0.005)
        return ready

    def _has_data_or_ended(fd: int) -> bool:
        try:
            return _winapi.PeekNamedPipe(msvcrt.get_osfhandle(fd))[0] != 0
        except OSError:
            return True

else:
    import fcntl

    def _is_write_end_of_pipe(fd: int) -> bool:
        return stat.S_ISFIFO(os.fstat(fd).st_mode) and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY

    def _readable(fds: list[int], timeout: float | None) -> list[int]:
        return select.select(fds, [], [], timeout)[0]


if __name__ == "__main__":
    os.chdir("/")  # Keep no file system busy.
    serve(0, 1, int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]), sys.argv[5] == "stdout")
    os._exit(0)
