"""Reads the record of a run that has finished, is still running, or was cut off in the middle of a line."""

import json
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal

from torchward import causes
from torchward.findings import Finding
from torchward.host.memory import boot_id
from torchward.record import SCHEMA, folders, index
from torchward.record.limits import Entry
from torchward.record.reading.validation import is_valid, is_valid_invocation
from torchward.record.tail import SHOWN_LINES, TAIL_LINES

LARGEST_RECORD = 64_000_000
_LONGEST_HEADER = 4_000_000
_PROGRESS = re.compile(rb'{"kind":"progress","time":[\d.]+,"attempt":(\d+)')
_BEFORE_LIMIT, _AFTER_LIMIT = 15, 300  # The last entry is some seconds old, and Slurm kills a job a little late.
_SILENT_SECONDS = 30
_LONGEST_STOP_SECONDS = 600
_STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")

State = Literal["running", "finished", "abandoned"]
"""An `abandoned` run has no report: `run` itself was killed, or the machine went down."""


class UnreadableRecord(Exception):
    """The record cannot be found or read. The message is one line for the user."""


@dataclass(frozen=True)
class RecordedRun:
    """A recorded run. `entries` are ordered by time, `ended` is the last one's, and `report` is None until the end.

    `invocation` says how `run` was started. It is empty in the records of release 0.1.
    """

    path: str
    command: tuple[str, ...]
    directory: str | None
    host: str
    started: float
    ended: float
    state: State
    report: dict[str, Any] | None
    entries: tuple[Entry, ...]
    invocation: dict[str, Any]

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry["kind"] == kind]

    @property
    def exit_code(self) -> int | None:
        return self.report["exit_code"] if self.report else None

    @property
    def scheduled(self) -> dict[str, Any]:
        """The fields of `host.scheduled_job.ScheduledJob`, or none outside a scheduler."""
        return self.invocation.get("scheduled") or {}

    @property
    def node(self) -> str:
        return str(self.scheduled.get("node", self.host))

    @property
    def stopped(self) -> dict[str, Any]:
        """The report's `reason` and `requeued`, if it knows who stopped the job."""
        if self.state == "abandoned" and self.ends_at_time_limit:
            return {"reason": "time limit", "requeued": False}
        stopped = self.report and self.report.get("stopped")
        return stopped if isinstance(stopped, dict) else {}

    @property
    def ends_at_time_limit(self) -> bool:
        return any(-_BEFORE_LIMIT < self.ended - e["at"] < _AFTER_LIMIT for e in self.of_kind("time-limit")[-1:])

    @property
    def was_stopped(self) -> bool:
        """Whether a person or a scheduler ended the last attempt."""
        since = max((entry["time"] for entry in self.of_kind("attempt-started")), default=0)
        since = max(since, self.ended - _LONGEST_STOP_SECONDS)  # A job may also handle a signal, and go on.
        signalled = any(e["name"] in _STOP_SIGNALS and e["time"] >= since for e in self.of_kind("signal"))
        errors = [finding for finding in self.findings if finding.severity == "error" or not self.exit_code]
        return bool(self.stopped) or signalled or any(has_trait(f, causes.Trait.STOP_REQUEST) for f in errors[:1])

    @property
    def has_finished(self) -> bool:
        """Whether the job ran to its end. Some jobs also exit 0 when they are stopped."""
        return self.exit_code == 0 and not self.was_stopped

    @property
    def has_one_output(self) -> bool:
        """Whether standard output and error went to the same file or pipe."""
        return bool(self.of_kind("one-output"))

    def relative(self, path: str) -> str:
        """Shorten a path that lies in the job's working folder."""
        return path.removeprefix(self.directory + os.sep) if self.directory else path

    @property
    def findings(self) -> list[Finding]:
        """The findings of the report, or the warnings so far if the run has not finished."""
        found = self.report["findings"] if self.report else [entry["finding"] for entry in self.of_kind("finding")]
        return [Finding.from_dict(finding) for finding in found]

    @property
    def log(self) -> list[str]:
        """The last lines of standard error. They include standard output if both went to one file or pipe."""
        return self._last_lines("log")

    @property
    def stdout(self) -> list[str]:
        """The last lines of standard output, unless they are at the end of `log`.

        What Python printed stands in where the output was not relayed, died in the buffer of a killed process, or
        shares a file with a long traceback.
        """
        relayed, printed = self._last_lines("stdout"), self._last_lines("printed")
        last = next(filter(None, map(str.strip, reversed(printed))), "")
        was_written = any(last in line for line in (*relayed, *self.log[-SHOWN_LINES:]))
        return printed if last and not was_written and not (relayed and self.exit_code == 0) else relayed

    def _last_lines(self, kind: str) -> list[str]:
        return [line for entry in self.of_kind(kind) for line in entry["text"].split("\n")][-TAIL_LINES:]


def has_trait(finding: Finding, traits: causes.Trait) -> bool:
    """Whether the finding's cause has any of `traits`. A record may name a cause that this release does not have."""
    return (
        finding.confidence != "possible" and finding.cause in causes.catalogue() and causes.has(finding.cause, traits)
    )


def find_journal(path: str) -> str:
    """Find the journal for `path`, which is a journal or a report. Of a folder, it is the run that started last."""
    if os.path.isdir(path):
        if not (journals := [journal for journal in index.journals_under(path) if os.path.getsize(journal)]):
            raise UnreadableRecord(f"{path} holds no record of a run")
        return max(journals, key=os.path.basename)
    return (_journal_of_report(path) if path.endswith(".json") else None) or path


def read_header(path: str) -> RecordedRun:
    """Read only how a run was started, from the first line of its journal."""
    with open(path, "rb") as file:
        return _started(path, file.readline(_LONGEST_HEADER))


def read_run(path: str, *, brief: bool = False) -> RecordedRun:
    """Read a journal, skipping lines that are damaged or of a kind that this release does not know.

    `brief` skips most of the lines: superseded progress, and the samples unless they must show how the run ended.
    """
    with open(path, "rb") as file:
        run = _started(path, file.readline(_LONGEST_HEADER))
        data = file.read(LARGEST_RECORD + 1)
    if len(data) > LARGEST_RECORD:
        raise UnreadableRecord(f"{path} is over {LARGEST_RECORD // 1_000_000} MB, too large for a record")
    lines = data.splitlines()
    if brief:
        lines = list(_in_brief(lines, with_samples=b'\n{"kind":"finished"' not in data))
    entries = sorted((e for e in _entries(lines) if e["time"] >= run.started), key=itemgetter("time"))
    report = next((entry["report"] for entry in entries if entry["kind"] == "finished"), None)
    run = replace(run, ended=entries[-1]["time"] if entries else run.started, report=report, entries=tuple(entries))
    return replace(run, state="finished" if report else "running" if _is_live(run) else "abandoned")


def _in_brief(lines: list[bytes], *, with_samples: bool) -> Iterator[bytes]:
    progress: dict[bytes, bytes] = {}
    for line in lines:
        if match := _PROGRESS.match(line):
            progress[match[1] + line[-1:]] = line  # A line that is cut short must not replace a whole one.
        elif with_samples or not line.startswith(b'{"kind":"sample"'):
            yield line
    yield from progress.values()


def _journal_of_report(path: str) -> str | None:
    with open(path, "rb") as file:
        report = _parse_json(file.read(LARGEST_RECORD))
    for journal in reversed(folders.journals_in(os.path.dirname(path) or os.curdir)):
        with suppress(OSError, UnreadableRecord):
            if report is not None and read_run(journal).report == report:
                return journal
    return None


def _started(path: str, line: bytes) -> RecordedRun:
    header = _parse_json(line)
    if isinstance(header, dict) and header.get("kind") == "run":
        if isinstance(schema := header.get("schema"), int) and schema > SCHEMA:
            raise UnreadableRecord(f"{path} was written by a later torchward (format {schema}): upgrade to read it")
        if is_valid(header):
            invocation = header["invocation"] if is_valid_invocation(header.get("invocation")) else {}
            command, at = tuple(header["command"]), header["time"]
            return RecordedRun(
                path, command, header["directory"], header["host"], at, at, "running", None, (), invocation
            )
    raise UnreadableRecord(f"{path} is not a record of `torchward run`: give its folder, or its run-*.jsonl file")


def _entries(lines: list[bytes]) -> Iterator[Entry]:
    return (entry for line in lines if line.startswith(b"{") and is_valid(entry := _parse_json(line)))


def _parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _is_live(run: RecordedRun) -> bool:
    """A free lock proves nothing across machines. A container has a name of its own, but its machine's kernel."""
    if not os.path.isfile(run.path):
        return False
    locked = folders.is_locked(run.path)
    is_here = run.host == socket.gethostname() or any(e["boot"] == boot_id() != "" for e in run.of_kind("memory"))
    if locked or (locked is False and is_here):
        return locked
    return not folders.is_stale(run.path) and not (run.ends_at_time_limit and time.time() - run.ended > _SILENT_SECONDS)
