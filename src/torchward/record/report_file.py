"""Writes `report.json`, even on a disk that the job has filled."""

import json
import os
from contextlib import suppress
from typing import Any

from torchward.record.folders import REPORT_NAME, unique_stamp
from torchward.storage import syscalls, tempfiles
from torchward.storage.sync import write_all

RESERVED_BYTES = 64 * 1024

_LARGEST_REPORT = 64 << 20
_KEYS = frozenset({"schema", "findings", "exit_code"})
_ABRIDGED_ITEMS = 3


class ReservedReport:
    """A temporary file that reserves an inode and space at the start. At the end it becomes the report."""

    def __init__(self, folder: str, size: int = RESERVED_BYTES) -> None:
        self.folder = folder
        self._path = tempfiles.temporary_path(folder)
        self._fd = syscalls.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
        with suppress(OSError):
            tempfiles.claim(self._fd)
        with suppress(OSError):
            write_all(self._fd, os.urandom(size))  # Zeros would take no room on a file system that compresses.

    def publish(self, report: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Write the report. Returns its path and its contents, which are abridged if the whole did not fit.

        The temporary file is gone even if this raises. Its unused space is then free for the journal's last entries.
        """
        try:
            try:
                self._write(report, spare=RESERVED_BYTES // 2)
            except OSError:
                self._write(report := _abridged(report), spare=0)
            finally:
                syscalls.close(self._fd)
            path = os.path.join(self.folder, REPORT_NAME)
            if not rename_old_report(self.folder):
                path = _dated_path(self.folder, os.stat(self._path).st_mtime)
            syscalls.replace(self._path, path)
        except OSError:
            with suppress(OSError):
                syscalls.unlink(self._path)
            raise
        return path, report

    def _write(self, report: dict[str, Any], spare: int) -> None:
        data = json.dumps(report, indent=2).encode() + b"\n"
        os.lseek(self._fd, 0, os.SEEK_SET)
        try:
            write_all(self._fd, data + bytes(spare))
        except OSError:  # A copy-on-write file system needs the old blocks freed before it can overwrite.
            syscalls.ftruncate(self._fd, 0)
            os.lseek(self._fd, 0, os.SEEK_SET)
            write_all(self._fd, data + bytes(spare))
        syscalls.ftruncate(self._fd, len(data))


def rename_old_report(folder: str) -> bool:
    """Rename an earlier run's report. Returns False if the name is still taken, as by a file of the user's own."""
    path = os.path.join(folder, REPORT_NAME)
    try:
        if _is_report(path):
            syscalls.rename(path, _dated_path(folder, os.stat(path).st_mtime))
    except OSError:  # Another node was quicker, or the file is another user's.
        pass
    return not os.path.lexists(path)


def _abridged(report: dict[str, Any]) -> dict[str, Any]:
    """Keep only the first findings and their first details, for a disk that has no room for the whole report."""

    def first_of(findings: list[dict[str, Any]], items: int) -> list[dict[str, Any]]:
        lists = ("evidence", "details", "fixes")
        return [finding | {key: finding.get(key, [])[:items] for key in lists} for finding in findings[: items or 1]]

    attempts = [attempt | {"findings": first_of(attempt["findings"], 0)} for attempt in report["attempts"]]
    return report | {"findings": first_of(report["findings"], _ABRIDGED_ITEMS), "attempts": attempts}


def _is_report(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        data = file.read(_LARGEST_REPORT)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.keys() >= _KEYS


def _dated_path(folder: str, when: float) -> str:
    return os.path.join(folder, f"report-{unique_stamp(when)}.json")
