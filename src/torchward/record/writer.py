"""Writes the record of a run. Once the record is open, no error in writing it reaches the caller."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal

from torchward.findings.debug import debug
from torchward.record import SCHEMA, folders, index
from torchward.record.journal import Journal
from torchward.record.limits import (
    LONGEST_COMMAND,
    LONGEST_LIST,
    LONGEST_STACKS,
    LONGEST_TEXT,
    Entry,
    apply_limits,
    shorten,
)
from torchward.record.masking import Masker
from torchward.record.report_file import ReservedReport, rename_old_report
from torchward.record.tail import OutputTail
from torchward.storage import syscalls, tempfiles
from torchward.storage.failure import NO_SPACE

# These kinds are frequent, so they are written in batches. The interval grows with the age of the run.
_BATCHED = frozenset({"sample", "checkpoint", "progress"})
_SHORTEST_BATCH, _LONGEST_BATCH, _BATCHES_PER_AGE = 0.5, 5.0, 100
_SAVES_PER_SECOND = 20  # So many are written at once, since a kill often comes just after a save.
_MOST_TRIED = 10  # Folders that the job saves in.
_NEVER_MASKED = frozenset({"kind", "cause", "confidence", "severity", "verdict", "gauges"})  # Fixed words.


class RecordWriter:
    """Writes the record of one run to `folder`, or to a new folder under `root` or the user's state folder.

    Raises OSError if the folder cannot be made or written. A full disk is no error, since it may have room later.
    `arguments` are all of `run`'s, which end in `command`; their secrets are masked too. `invocation` goes into the
    first line as it is. With it, `runs` lists the record wherever that is kept.

    Attributes:
        run: This run's stamp, which is in the name of every file that it writes.
        common_folder: The folder that the `run`s of several nodes have in common, if any file system is shared.
    """

    folder: str | None = None
    common_folder: str | None = None
    _journal: Journal | None = None
    _reserve: ReservedReport | None = None

    def __init__(
        self,
        folder: str | None,
        command: Sequence[str],
        arguments: Sequence[str] = (),
        invocation: Entry | None = None,
        root: str | None = None,
    ) -> None:
        self._init_in_memory(command, arguments)
        self._invocation = invocation
        self.folder = self._new_default_folder(root) if folder is None else _make_folder(os.path.abspath(folder))
        self.common_folder = os.path.dirname(self.folder) if folder is None else self.folder
        tempfiles.sweep(self.folder)
        rename_old_report(self.folder)
        self._journal = Journal(os.path.join(self.folder, folders.journal_name(self.run)), self._header())
        try:
            self._reserve = ReservedReport(self.folder)
            self._journal.flush()
        except OSError as error:
            if error.errno not in NO_SPACE:
                raise OSError(error.errno, error.strerror, self.folder) from None
        self._add_to_index(self._journal)

    @classmethod
    def nowhere(cls, arguments: Sequence[str]) -> "RecordWriter":
        """Return a writer that discards everything, for a run whose record cannot be opened."""
        record = cls.__new__(cls)
        record._init_in_memory(arguments, arguments)
        return record

    @property
    def journal_path(self) -> str | None:
        return self._journal.path if self._journal else None

    def _init_in_memory(self, command: Sequence[str], arguments: Sequence[str]) -> None:
        self._started, self._clock_at_start = time.time(), time.monotonic()
        self.run = folders.unique_stamp(self._started)
        self._masker = Masker(arguments or command, os.environ)
        self._command = self._masker.command[-len(command) :]
        self._tails = {"log": OutputTail(), "stdout": OutputTail(), "printed": OutputTail()}
        self._pending: list[Entry] = []
        self._tried: set[str] = set()
        self._next_batch = self._next_save = 0.0
        self._lock = threading.RLock()

    def note(self, kind: str, **keys: object) -> None:
        """Add an entry of `kind` with the current time."""
        with self._locked_and_never_raising():
            if self._journal is not None:
                count = {"count": 1} if kind == "checkpoint" else {}  # Old ones are merged, and their counts added.
                self._pending.append({"kind": kind, "time": self._now(), **keys, **count})
                if kind == "checkpoint" and time.monotonic() >= self._next_save:
                    self._next_batch, self._next_save = 0.0, time.monotonic() + 1 / _SAVES_PER_SECOND
                if kind in _BATCHED:
                    self.tick()
                else:
                    self._flush(self._journal)

    def log(self, data: bytes, kind: Literal["log", "stdout", "printed"] = "log") -> None:
        """Add to the job's standard error, to a standard output that goes elsewhere, or to what Python printed."""
        with self._locked_and_never_raising():
            self._tails[kind].add(data)
            self.tick()

    def tick(self) -> None:
        """Write the pending batch if it is due. Call this often, or a quiet job's last lines are never written."""
        with self._locked_and_never_raising():
            if self._journal is not None and time.monotonic() >= self._next_batch:
                self._flush(self._journal)

    def move_to_volume(self, saved_in: str) -> None:
        """If the record would be lost with the container, move it to the volume of a folder that the job saves in."""
        with self._locked_and_never_raising():
            if self._journal is None or self.common_folder != folders.default_root():
                return
            if saved_in in self._tried or len(self._tried) >= _MOST_TRIED:
                return
            self._tried.add(saved_in)
            if root := folders.lasting_root(["", saved_in]):
                old, folder = self._journal.path, self._new_default_folder(root)
                self._reserve, self.folder, self.common_folder = ReservedReport(folder), folder, root
                self._journal.move(folder)
                self._flush(self._journal)
                self._add_to_index(self._journal)
                syscalls.unlink(old)

    def finish(self, report: Mapping[str, Any]) -> str | None:
        """End the record, and return the path of its report. If `folder` has no room, the record moves elsewhere."""
        path = None
        with self._locked_and_never_raising():
            journal, self._journal = self._journal, None
            if journal is None:
                return None
            path, written = self._publish(self.masked(report))
            journal.add([*self._take(final=True), {"kind": "finished", "time": self._now(), "report": written}])
            self.folder = os.path.dirname(path or journal.path)
            journal.close(self.folder)
            self._add_to_index(journal)  # It may have moved, or the state folder may have had no room.
        return path

    def masked(self, value: Any, longest: int = LONGEST_TEXT) -> Any:
        """Convert `value` to JSON types. Each text is masked before it is shortened, so no secret is cut in two."""
        if isinstance(value, Mapping):
            return {key: item if key in _NEVER_MASKED else self.masked(item, longest) for key, item in value.items()}
        if isinstance(value, list | tuple):
            half = LONGEST_LIST // 2
            return [self.masked(item, longest) for item in (*value[:half], *value[half:][-half:])]
        if value is None or isinstance(value, int | float):
            return value
        return shorten(self._masker.mask(str(value)), longest)

    @contextmanager
    def _locked_and_never_raising(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception as error:
                debug("the record could not be written: %r", error)

    def _now(self) -> float:
        """Return the Unix time, advanced by the monotonic clock so that it never goes back."""
        return round(self._started + time.monotonic() - self._clock_at_start, 3)

    def _header(self) -> Entry:
        folder = None
        with suppress(OSError):
            folder = self._masker.mask(os.getcwd())
        return {
            "kind": "run",
            "schema": SCHEMA,
            "time": round(self._started, 3),
            "command": [shorten(argument, LONGEST_TEXT) for argument in self._command[:LONGEST_COMMAND]],
            "directory": folder,
            "host": socket.gethostname(),
            "platform": sys.platform,
            **({"invocation": self._invocation} if self._invocation else {}),
        }

    def _add_to_index(self, journal: Journal) -> None:
        if self._invocation and os.path.dirname(os.path.dirname(journal.path)) != folders.default_root():
            with suppress(OSError):
                index.add(journal.path)

    def _flush(self, journal: Journal) -> None:
        now = time.monotonic()
        age = now - self._clock_at_start
        self._next_batch = now + min(max(age / _BATCHES_PER_AGE, _SHORTEST_BATCH), _LONGEST_BATCH)
        journal.add(self._take())
        journal.flush()

    def _take(self, *, final: bool = False) -> list[Entry]:
        pending, self._pending = self._pending, []
        entries = [
            self.masked(e, LONGEST_STACKS if e["kind"] == "stacks" else LONGEST_TEXT) for e in apply_limits(pending)
        ]
        for kind, tail in self._tails.items():
            if lines := tail.take(final=final):
                lines = self._masker.mask("\n".join(lines)).split("\n")
                text = "\n".join(shorten(line, LONGEST_TEXT) for line in lines)
                entries.append({"kind": kind, "time": self._now(), "text": text})
        return entries

    def _new_default_folder(self, root: str | None = None) -> str:
        root = _make_folder(root or folders.default_root())
        with suppress(OSError):
            folders.prune(root)
            index.sweep_live_files(root)
        return _make_folder(os.path.join(root, self.run))

    def _publish(self, report: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
        if self._reserve is not None:
            with suppress(OSError):
                return self._reserve.publish(report)
        for place in (partial(_make_folder, self.folder or ""), self._new_default_folder, _new_temporary_folder):
            try:
                return ReservedReport(place(), size=0).publish(report)
            except OSError as error:
                debug("trying another folder for the report: %s", error)
        return None, report


def _make_folder(folder: str) -> str:
    syscalls.makedirs(folder, mode=0o700, exist_ok=True)
    return folder


def _new_temporary_folder() -> str:
    import tempfile

    syscalls.mkdir(folder := os.path.join(tempfile.gettempdir(), f"torchward-{os.urandom(8).hex()}"), 0o700)
    return folder
