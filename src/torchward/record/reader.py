"""Reads the record of a run that has finished, is still running, or was cut off in the middle of a line."""

import errno
import json
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Literal

from torchward.findings import Finding
from torchward.record import SCHEMA, folders
from torchward.record.limits import Entry
from torchward.record.tail import TAIL_LINES
from torchward.record.validation import is_valid

LARGEST_RECORD = 64_000_000
_LONGEST_HEADER = 4_000_000

State = Literal["running", "finished", "abandoned"]
"""An `abandoned` run has no report: `run` itself was killed, or the machine went down."""


class UnreadableRecord(Exception):
    """The record cannot be found or read. The message is one line for the user."""


@dataclass(frozen=True)
class RecordedRun:
    """A recorded run. `entries` are ordered by time, `ended` is the last one's, and `report` is None until the end."""

    path: str
    command: tuple[str, ...]
    directory: str | None
    host: str
    started: float
    ended: float
    state: State
    report: dict[str, Any] | None
    entries: tuple[Entry, ...]

    def of_kind(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry["kind"] == kind]

    @property
    def exit_code(self) -> int | None:
        return self.report["exit_code"] if self.report else None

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
        """The last lines of standard output, if that went to a file of its own."""
        return self._last_lines("stdout")

    def _last_lines(self, kind: str) -> list[str]:
        return [line for entry in self.of_kind(kind) for line in entry["text"].split("\n")][-TAIL_LINES:]


def find_journal(path: str | None) -> str:
    """Find the journal for `path`, which is a journal, a report or a folder. Without `path`, find the latest run's."""
    if path is None:
        root = folders.default_root()
        if not os.path.isdir(root) or (journal := _latest_under(root)) is None:
            raise UnreadableRecord("no run has been recorded yet: start one with `torchward run -- COMMAND`")
        return journal
    if os.path.isdir(path):
        if (journal := _latest_under(path)) is None:
            raise UnreadableRecord(f"{path} holds no record of a run")
        return journal
    if not os.path.exists(path):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return (_journal_of_report(path) if path.endswith(".json") else None) or path


def read_run(path: str) -> RecordedRun:
    """Read a journal, skipping lines that are damaged or of a kind that this release does not know."""
    with open(path, "rb") as file:
        header = _header(path, file.readline(_LONGEST_HEADER))
        data = file.read(LARGEST_RECORD + 1)
    if len(data) > LARGEST_RECORD:
        raise UnreadableRecord(f"{path} is over {LARGEST_RECORD // 1_000_000} MB, too large for a record")
    entries = sorted((e for e in _entries(data) if e["time"] >= header["time"]), key=itemgetter("time"))
    report = next((entry["report"] for entry in entries if entry["kind"] == "finished"), None)
    return RecordedRun(
        path=path,
        command=tuple(header["command"]),
        directory=header["directory"],
        host=header["host"],
        started=header["time"],
        ended=entries[-1]["time"] if entries else header["time"],
        state="finished" if report else "running" if _is_live(path, header["host"]) else "abandoned",
        report=report,
        entries=tuple(entries),
    )


def _latest_under(folder: str) -> str | None:
    for place in (folder, *reversed(folders.run_folders(folder))):
        with suppress(FileNotFoundError, NotADirectoryError):  # Another `run` may be pruning.
            if journals := [journal for journal in folders.journals_in(place) if os.path.getsize(journal)]:
                return journals[-1]
    return None


def _journal_of_report(path: str) -> str | None:
    with open(path, "rb") as file:
        report = _parse_json(file.read(LARGEST_RECORD))
    for journal in reversed(folders.journals_in(os.path.dirname(path) or os.curdir)):
        with suppress(OSError, UnreadableRecord):
            if report is not None and read_run(journal).report == report:
                return journal
    return None


def _header(path: str, line: bytes) -> Entry:
    header = _parse_json(line)
    if isinstance(header, dict) and header.get("kind") == "run":
        if isinstance(schema := header.get("schema"), int) and schema > SCHEMA:
            raise UnreadableRecord(f"{path} was written by a later torchward (format {schema}): upgrade to read it")
        if is_valid(header):
            return header
    raise UnreadableRecord(f"{path} is not a record of `torchward run`: give its folder, or its run-*.jsonl file")


def _entries(data: bytes) -> Iterator[Entry]:
    return (entry for line in data.splitlines() if line.startswith(b"{") and is_valid(entry := _parse_json(line)))


def _parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _is_live(path: str, host: str) -> bool:
    if not os.path.isfile(path):
        return False
    locked = folders.is_locked(path)
    if locked or (locked is False and host == socket.gethostname()):
        return locked
    return not folders.is_stale(path)
