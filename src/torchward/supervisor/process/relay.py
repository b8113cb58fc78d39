"""Starts a relay process for each output stream that needs one, and exchanges messages with it."""

import atexit
import os
import queue
import select
import socket
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.supervisor.process import relay_process, signals, terminal
from torchward.supervisor.process.process_tree import ProcessTree
from torchward.supervisor.process.relay_process import PIPE_BYTES, REPORT, REQUEST, read_exactly, write_all

STDOUT, STDERR = 1, 2


def open_relays(processes: ProcessTree, wait_for_space: float, *, with_stdout: bool) -> dict[int, "Relay"]:
    """Return the relay for each of the job's output descriptors that gets one.

    Standard error always does, since the diagnosis reads it. Standard output shares that relay if both lead to the same
    file, pipe or socket, which keeps their order. Otherwise it gets its own if it is a file, whose disk can fill, or a
    pipe. A terminal is left alone: curses and shells set its modes and its foreground group through standard output.
    """
    stdout = os.fstat(STDOUT)
    is_file = with_stdout and stat.S_ISREG(stdout.st_mode)
    is_pipe = with_stdout and (stat.S_ISFIFO(stdout.st_mode) or stat.S_ISSOCK(stdout.st_mode))
    # Pipes have no inode number on Windows, and sockets have none on macOS.
    if (is_file or is_pipe) and stdout.st_ino and os.path.samestat(stdout, os.fstat(STDERR)):
        return dict.fromkeys((STDERR, STDOUT), Relay(STDOUT, processes, wait_for_space))
    has_own = is_file or (is_pipe and stat.S_ISFIFO(stdout.st_mode))
    return {fd: Relay(fd, processes, wait_for_space) for fd in ((STDERR, STDOUT) if has_own else (STDERR,))}


class Relay:
    """Copies what the job writes to `job_end` to the descriptor `destination`, for all the attempts of one `run`.

    `job_end` is a pty if the destination is a terminal, and a pipe otherwise. `buffered` and `dropped` count the job's
    bytes that a file has not taken, and `error` is the errno of the last write that failed. `socket_name` is where
    the job can borrow that file, for the calls that a pipe does not support.
    """

    def __init__(self, destination: int, processes: ProcessTree, wait_for_space: float) -> None:
        self.destination = destination
        self.buffered = self.dropped = self.error = 0
        self._processes, self._wait_for_space = processes, wait_for_space
        pty = terminal.open_pty(destination)
        self._source, self.job_end = pty or os.pipe()
        self.socket_name: str | None = None
        self._listener = -1
        if sys.platform == "linux" and stat.S_ISREG(os.fstat(destination).st_mode):
            self._imitate_file()
        self._has_pty = pty is not None
        self._on_output: Callable[[bytes], None] | None = None
        self._output_at = float("-inf")
        self._answers: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._request_lock = threading.Lock()
        self._dropped_earlier = 0
        self._process = self._start_process()
        if self._process is None:
            self._start_thread()
        atexit.register(self._close)

    def listen(self, on_output: Callable[[bytes], None]) -> None:
        """Have a thread pass the job's output to `on_output`, which must neither raise nor print."""
        is_first, self._on_output = self._on_output is None, on_output
        if is_first:
            threading.Thread(target=self._read_reports, name="relay", daemon=True).start()

    def flush(self, message: bytes = b"", *, drop_buffer: bool = False) -> bool:
        """Pass on all that the job has written so far, and then `message`. Returns False if no relay runs."""
        if self._on_output is None:
            return False
        with self._request_lock:
            try:
                write_all(self._requests, REQUEST.pack(drop_buffer, len(message)) + message)
            except OSError:
                return False
            self._answers.get()
        return True

    def active_since(self, moment: float) -> bool:
        """Whether the job has written since `moment`, or may be blocked by a slow reader or a full disk."""
        if self._output_at >= moment or (self._wait_for_space and self.buffered > relay_process.BUFFER_BYTES):
            return True
        return sys.platform != "win32" and not select.select([], [self.destination], [], 0)[1]

    def follow_terminal(self) -> None:
        if self._has_pty:
            terminal.copy_size(self.destination, self._source)
            terminal.forward_keys(self.destination, self._source)

    def _imitate_file(self) -> None:
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError):  # Writes from several ranks mix in a full pipe, which they never do in a file.
                fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            name = f"torchward-{os.urandom(8).hex()}-{os.fstat(self._source).st_ino}"
            try:
                with socket.create_server(f"\0{name}", family=socket.AF_UNIX) as listener:
                    self.socket_name, self._listener = name, listener.detach()
            except OSError as error:
                debug("the job cannot seek in its output, since no socket could be opened: %s", error)

    def _start_process(self) -> subprocess.Popen[bytes] | None:
        if sys.platform == "win32":
            return None
        requests, reports = self._open_channel()
        folder, script = os.path.split(relay_process.__file__)
        stream = "stdout" if self.destination == STDOUT else "stderr"
        arguments = map(str, (requests, reports, self._listener, self._wait_for_space, stream))
        try:
            # It has to outlast the job. So it has its own session, it keeps every signal blocked (Slurm and systemd
            # signal all of a job's processes), and its command line does not match `pkill -f torchward`.
            with signals.all_blocked():
                process = subprocess.Popen(
                    [os.path.realpath(sys.executable), "-S", script, *arguments],
                    stdin=self._source,
                    stdout=self.destination,
                    stderr=subprocess.DEVNULL,
                    pass_fds=[fd for fd in (requests, reports, self._listener) if fd >= 0],
                    cwd=folder,
                    start_new_session=True,
                )
        except OSError as error:
            debug("relaying output in a thread, since no process could be started: %s", error)
            return None
        finally:
            os.close(requests)
            os.close(reports)
        self._processes.exclude(process.pid)
        return process

    def _start_thread(self) -> None:
        """Run the relay inside `run`. It does the same work there, but ends with `run`."""
        ends = self._open_channel()

        def serve() -> None:
            try:
                is_stdout = self.destination == STDOUT
                relay_process.serve(
                    self._source, self.destination, *ends, self._listener, self._wait_for_space, is_stdout
                )
            finally:
                for fd in ends:
                    os.close(fd)

        threading.Thread(target=serve, name="relay-copy", daemon=True).start()

    def _open_channel(self) -> tuple[int, int]:
        """Returns the relay's ends of the two pipes."""
        requests, self._requests = os.pipe()
        self._reports, reports = os.pipe()
        return requests, reports

    def _read_reports(self) -> None:
        while True:
            while header := read_exactly(self._reports, REPORT.size):
                is_answer, self.buffered, dropped, self.error, length = REPORT.unpack(header)
                self.dropped = self._dropped_earlier + dropped
                if (data := read_exactly(self._reports, length)) and self._on_output:
                    self._on_output(data)
                    self._output_at = time.monotonic()
                if is_answer:
                    self._answers.put(None)
            if not self._replace_if_killed():
                return

    def _replace_if_killed(self) -> bool:
        process, self._process = self._process, None
        status = process.wait() if process else 0
        if process:
            self._processes.forget(process.pid)
        self._answers.put(None)  # Release a request that will never be answered.
        with self._request_lock:
            self._answers = queue.SimpleQueue()
            if status:
                debug("relaying output in a thread, since the relay process ended with status %d", status)
                self.dropped = self._dropped_earlier = self.dropped + self.buffered
                self.buffered = 0
                self._start_thread()
            else:
                self._has_pty = False
                os.close(self._source)  # The job's next write fails with EPIPE, as it would without `run`.
        return bool(status)

    def _close(self) -> None:
        """Wait for the relay to end, unless a process that the job left running can still write to it."""
        os.close(self.job_end)
        self.flush(drop_buffer=True)
