"""The journal of what the job did to its files, which outlives a SIGKILL. All of the job's processes append to it.

Each line is a JSON list of a kind, a path and these values. It is written before the operation that it describes.

    append    offset, length, CRC-32, the first bytes in hex
    cancel    (the last append did not happen as recorded)
    change    the fingerprint before it, the name of a copy of the old file or null, whether it only creates the file
              in order to append, the call site if the set-up creates the file, whether this is not the
              training loop's thread
    done      the fingerprint after the change
    output    (the training loop writes to this path)
    undone    an offset in the journal, from which on the path's records have been rolled back
    attempt   (in place of the path is the id of a launch)
    snapshot  (in place of the path is an id, which the snapshot holds too)
    wandb     (in place of the path is the id of a run) the number of a call of `log`, its data, step and commit
"""

import json
import os
import shutil
import stat
import sys
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torchward.record.messages import notice
from torchward.resume.files import posix, scope
from torchward.storage import places, syscalls

LARGEST_COPY = 64 << 20
"""A larger file is not copied before it changes, since that could fill the disk. The resumed job writes it again."""

FOLDER = "folder"
"""The fingerprint of every folder."""

_COPIED_PER_SNAPSHOT = 512 << 20
_SNAPSHOTS_WITH_COPIES = 4
_SAMPLE_BYTES = 1 << 16
_PREFIX_BYTES = 16

Record = list[Any]
Fingerprint = list[int] | str | None


def fingerprint(path: str, size: int | None = None) -> Fingerprint:
    """Summarize what is at `path`, or its first `size` bytes. Times are left out, since a copy has other ones."""
    try:
        info = os.lstat(path)
        if stat.S_ISLNK(info.st_mode):
            return f"link to {os.readlink(path)}"
        if not stat.S_ISREG(info.st_mode):
            return FOLDER if stat.S_ISDIR(info.st_mode) else "special"
        if not (size := info.st_size if size is None else size):
            return [0, 0]
        with open(path, "rb", 0) as file:
            sample = min(size, _SAMPLE_BYTES)
            return [size, zlib.crc32(file.read(sample) + posix.pread(file.fileno(), sample, size - sample))]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return "unreadable"


@dataclass
class FileHistory:
    """What a journal says about the job's files.

    Attributes:
        created: The paths that the job created, each with its call site if the set-up did so.
        removed: The paths that the job has deleted and not created again.
        outputs: The paths that the training loop wrote to.
        recent: For each path, its records since a snapshot.
    """

    created: dict[str, int | None] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)
    outputs: set[str] = field(default_factory=set)
    recent: dict[str, list[Record]] = field(default_factory=dict)


class FileJournal:
    """The journal in `folder`, and the copies of files as they were before the job changed them."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.copies = os.path.join(folder, "copies")
        self.loop_thread: int | None = None
        self._path = os.path.join(folder, "journal")
        self._fd: int | None = None
        self._outputs: set[str] = set()
        self._restorable: dict[str, bool] = {}  # The paths that have changed since the last snapshot.
        self._copied_bytes = 0
        self._snapshot_times: list[int] = []

    def add(self, kind: str, path: str, *values: object) -> None:
        record = kind, scope.portable(path), *values
        try:
            if self._fd is None:
                syscalls.makedirs(self.folder, 0o700, True)
                self._fd = syscalls.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            syscalls.write(self._fd, f"\n{json.dumps(record)}".encode())  # The newline ends a line that was cut.
        except OSError as error:
            if error.errno is None:  # A signal handler's `TimeoutError`.
                raise
            text = f"Cannot write {self._path} ({error.strerror}), so a resume may repeat rows in the job's logs."
            notice(text, "file journal")

    def append(self, path: str, offset: int, data: memoryview) -> None:
        self._note_output(path)
        self.add("append", path, offset, len(data), zlib.crc32(data), data[:_PREFIX_BYTES].hex())

    def before_change(self, path: str, *, appends: bool = False, moved_from: str | None = None) -> None:
        """Record that `path` is about to be created, overwritten or deleted, and copy it if it is the first time."""
        if scope.is_private(path):
            return
        self._note_output(path)
        before, copy = fingerprint(path), None
        if moved_from is not None and not self._restorable.get(moved_from, True):
            before = before or "moved"  # This is the only copy of a large file, so a rollback must not take it away.
        elif path not in self._restorable and before not in (None, FOLDER):
            copy = self._copy(path)
        self._restorable.setdefault(path, before in (None, FOLDER) or copy is not None)
        site = scope.call_site(path) if before is None and self.loop_thread is None else None
        self.add("change", path, before, copy, appends, site, threading.get_ident() != self.loop_thread)

    def after_change(self, path: str) -> None:
        if not scope.is_private(path):
            self.add("done", path, fingerprint(path))

    def _note_output(self, path: str) -> None:
        if self.loop_thread is not None and path not in self._outputs:
            self._outputs.add(path)
            self.add("output", path)

    def _copy(self, path: str) -> str | None:
        with suppress(OSError):
            if (size := os.lstat(path).st_size) <= min(LARGEST_COPY, _COPIED_PER_SNAPSHOT - self._copied_bytes):
                self._copied_bytes += size
                return self.keep_copy(path)
        return None

    def keep_copy(self, path: str, same_as: str | None = None) -> str | None:
        """Copy a file for the next few snapshots, and return the copy's name. `same_as` is an earlier copy of it."""
        copy = os.path.join(self.copies, f"{time.time_ns()}-{os.getpid()}")
        if same_as is not None:
            with suppress(OSError):
                syscalls.hard_link(os.path.join(self.copies, same_as), copy)
                return os.path.basename(copy)
        with suppress(OSError):
            size = os.lstat(path).st_size
            if os.path.isdir(self.copies) and (size <= _SAMPLE_BYTES or size <= places.spare_room(self.copies)):
                shutil.copy2(path, copy, follow_symlinks=False)
                return os.path.basename(copy)
        return None

    def mark_snapshot(self) -> str:
        """Mark the point to which a resume from this moment has to roll back, and return the mark's id."""
        self._restorable.clear()
        self._copied_bytes = 0
        self._snapshot_times = [*self._snapshot_times, time.time_ns()][-_SNAPSHOTS_WITH_COPIES:]
        with suppress(OSError, ValueError):
            if self._fd is not None and not os.fstat(self._fd).st_nlink:  # The set-up has deleted the folder.
                self._fd = None
            syscalls.makedirs(self.copies, 0o700, True)
            for name in os.listdir(self.copies) if len(self._snapshot_times) == _SNAPSHOTS_WITH_COPIES else ():
                if int(name.partition("-")[0]) < self._snapshot_times[0]:
                    syscalls.unlink(os.path.join(self.copies, name))
        self.add("snapshot", mark := os.urandom(8).hex())
        return mark

    def offset_of(self, mark: str) -> int:
        """Nothing is to be rolled back if the snapshot was taken with another journal, as on another machine."""
        return next((offset for offset, record in self.records() if record == ["snapshot", mark]), sys.maxsize)

    def read(self, since: int | None = None, *, before_attempt: str | None = None) -> FileHistory:
        """Read the journal. `recent` gets the records from the offset `since` on."""
        history, seen = FileHistory(), set()
        recent: dict[str, list[tuple[int, Record]]] = defaultdict(list)
        for offset, record in self.records(since):
            kind, path = record[:2]
            if kind == "attempt" and path == before_attempt:
                break
            path = os.path.join(scope.root, path)
            if kind == "output":
                history.outputs.add(path)
            elif kind == "undone":
                recent[path] = [earlier for earlier in recent[path] if earlier[0] < record[2]]
                history.removed.discard(path)
            elif kind == "cancel":
                del recent[path][-1:]
            elif kind == "change" and path not in seen:
                seen.add(path)
                if record[2] is None:
                    history.created[path] = record[5]
            elif kind == "done":
                (history.removed.add if record[2] is None else history.removed.discard)(path)
            if kind in ("append", "change", "done") and since is not None and offset >= since:
                recent[path].append((offset, record))
        history.recent = {path: [record for _, record in records] for path, records in recent.items() if records}
        return history

    def records(self, since: int | None = None) -> Iterator[tuple[int, Record]]:
        """Yield each record with its offset. Appends, which are most of them, are left out before `since`."""
        offset = 0
        with suppress(FileNotFoundError), open(self._path, "rb") as file:
            for line in file:
                if not line.startswith(b'["append"') or (since is not None and offset >= since):
                    with suppress(ValueError):
                        yield offset, json.loads(line)
                offset += len(line)
