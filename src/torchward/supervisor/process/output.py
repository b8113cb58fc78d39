"""What `run` does with the job's output: records it, keeps it for the diagnosis, and reports what a full disk lost."""

import errno
import os
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.findings import Finding
from torchward.findings.finding import as_warning
from torchward.findings.units import format_size
from torchward.guard.stdio import RELAYS_VARIABLE, STDOUT_VARIABLE
from torchward.host.platforms import current_platforms
from torchward.supervisor.context import RunContext
from torchward.supervisor.process.relay import STDERR, STDOUT, Relay, open_relays
from torchward.supervisor.process.relay_process import BUFFER_BYTES

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Log, LogReader

_BATCH_BYTES = 1 << 18
_TAIL_BYTES = 1 << 12
_RETRY_SECONDS = 0.2


class JobLog:
    """One attempt's standard error. It is parsed in batches, so a short job that succeeds never loads the parser."""

    def __init__(self) -> None:
        self.mentions_sigterm = False
        self.tail = b""
        self._unparsed = bytearray()
        self._reader: LogReader | None = None

    def add(self, data: bytes) -> None:
        recent = self.tail + data
        self.mentions_sigterm |= b"SIGTERM" in recent
        self.tail = recent[-_TAIL_BYTES:]
        self._unparsed += data
        if len(self._unparsed) >= _BATCH_BYTES:
            self._parse()

    def close(self) -> "Log":
        return self._parse().close()

    def _parse(self) -> "LogReader":
        batch, self._unparsed = bytes(self._unparsed), bytearray()
        if self._reader is None:
            from torchward.diagnosis.reader import LogReader

            self._reader = LogReader("stderr", current_platforms())
        self._reader.feed(batch)
        return self._reader


class JobOutput:
    """One attempt's output. Start the job with `descriptors` as its own 1 and 2, and with `environment` added."""

    def __init__(self, context: RunContext) -> None:
        console, options = context.console, context.options
        if not console.relays:
            with_stdout = "output" not in options.without
            console.relays = open_relays(context.processes, options.wait_for_space, with_stdout=with_stdout)
        self.log = JobLog()
        self.descriptors = {fd: relay.job_end for fd, relay in console.relays.items()}
        self._context = context
        self._stderr = console.relays[STDERR]
        self._relays = set(console.relays.values())
        names = " ".join(relay.socket_name for relay in self._relays if relay.socket_name)
        self.environment = {RELAYS_VARIABLE: names} if names else {}
        if "output" not in options.without:
            stdout = os.fstat(self.descriptors.get(STDOUT, STDOUT))
            self.environment[STDOUT_VARIABLE] = f"{stdout.st_dev} {stdout.st_ino}"
        self._warned: set[Relay] = set()
        self._log_lock = threading.Lock()
        self._log_error: Exception | None = None
        self._finished = False

    def start(self) -> None:
        record = self._context.record
        if self._context.console.relays.get(STDOUT) is self._stderr:
            record.note("one-output")
        for relay in self._relays:
            relay.listen(self._on_stderr if relay is self._stderr else lambda data: record.log(data, "stdout"))

    def active_since(self, moment: float) -> bool:
        return any(relay.active_since(moment) for relay in self._relays)

    def check(self) -> None:
        """Follow the terminal, and warn once of a file that takes no more output. Call this several times a second."""
        self._stderr.follow_terminal()  # A job that is suspended or in the background gets no SIGWINCH.
        for relay in self._relays - self._warned:
            if relay.buffered:
                self._warned.add(relay)
                with self._context.console.optional("the warning about the job's output"):
                    self._warn(relay)

    def finish(self) -> None:
        """Pass on what the job has written, without waiting for the processes that it left running."""
        for relay in self._relays:
            relay.flush()
        with self._log_lock:
            self._finished = True
        with self._context.console.optional("reading the job's log"):
            if self._log_error is not None:
                raise self._log_error

    def _on_stderr(self, data: bytes) -> None:
        self._context.record.log(data)
        with self._log_lock:
            try:
                if not self._finished:
                    self.log.add(data)
            except Exception as error:  # This thread cannot print, since it is the one that reads the relay's answers.
                self._log_error = error

    def _warn(self, relay: Relay) -> None:
        outlook = f"The job goes on, and up to {format_size(BUFFER_BYTES)} of its output waits in memory."
        warning = as_warning(_write_failure(relay, "The job's output cannot be written", outlook))
        if relay is self._stderr:  # Printed, the warning would only wait in the same buffer.
            self._context.record.note("finding", finding=warning.to_dict())
            self._context.notify([warning])
        else:
            self._context.warn([warning])


def lost_output(context: RunContext, *, job_failed: bool) -> list[Finding]:
    """Give up on the output that still cannot be written, and return a finding for each file that lost some.

    After a job that succeeded, first retry for `--wait-for-space`, or until a signal comes.
    """
    findings = []
    deadline = time.monotonic() + (0 if job_failed else context.options.wait_for_space)
    for relay in dict.fromkeys(context.console.relays.values()):
        while relay.flush() and relay.buffered and time.monotonic() < deadline:
            if context.pause(_RETRY_SECONDS):
                deadline = 0
        relay.flush(drop_buffer=True)
        if relay.dropped:
            problem = f"{relay.dropped:,} bytes of the job's output were dropped, since they could not be written"
            finding = _write_failure(relay, problem, "The end of the output is in the record of this run.")
            findings.append(as_warning(finding) if job_failed else finding)
    return findings


def _write_failure(relay: Relay, problem: str, detail: str) -> Finding:
    from torchward.storage.failure import WriteError

    path = "standard output" if relay.destination == STDOUT else "standard error"
    with suppress(OSError):
        path = os.readlink(f"/proc/self/fd/{relay.destination}")
    finding = WriteError(relay.error).describe(path) or WriteError(errno.EIO).describe(path)
    assert finding is not None
    summary = f"{problem} to {path}: {os.strerror(relay.error or errno.EIO)}."
    evidence = tuple(replace(item, source="output") for item in finding.evidence)
    return replace(finding, summary=summary, details=(detail, *finding.details), evidence=evidence)
