"""The journal of one run: a file of JSON lines, which is appended to and is compacted whenever its size has doubled."""

import json
import os
from contextlib import suppress

from torchward.record.limits import Entry, apply_limits
from torchward.storage import syscalls, tempfiles
from torchward.storage.sync import write_all

_SMALLEST_COMPACTION = 256_000
_MOST_ENTRIES = 4_000  # The limit in memory, which matters while the disk is full.
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_OWNER_ONLY = 0o600


class Journal:
    """Also keeps the entries in memory, so a full disk only delays them. A file lock shows that the run is live."""

    def __init__(self, path: str, header: Entry) -> None:
        self.path = path
        self._header = header
        self._entries: list[Entry] = []
        self._unwritten: list[Entry] = []
        self._fd: int | None = None
        self._locked = False
        self._size = 0
        self._compact_at = _SMALLEST_COMPACTION

    def add(self, entries: list[Entry]) -> None:
        self._entries += entries
        self._unwritten += entries
        if len(self._entries) > _MOST_ENTRIES:
            self._entries, self._unwritten = apply_limits(self._entries), apply_limits(self._unwritten)

    def flush(self) -> None:
        """Append all new entries, or append none and raise OSError."""
        if self._size >= self._compact_at:
            with suppress(OSError):
                self._compact()
        if self._unwritten or self._fd is None:
            self._append(self._unwritten)
        self._unwritten = []

    def move(self, folder: str) -> None:
        """Start over in `folder` at the next flush, unless the file is already there."""
        path = os.path.join(folder, os.path.basename(self.path))
        if path != self.path or not os.path.exists(path):
            self._close_file()
            self.path, self._size, self._unwritten = path, 0, apply_limits(self._entries)

    def close(self, folder: str) -> None:
        """Write as many entries as fit, newest first and samples last. Start over if the file is not in `folder`."""
        self.move(folder)
        with suppress(OSError):
            self.flush()
        for entry in sorted(self._unwritten, key=lambda entry: (entry["kind"] == "sample", -entry["time"])):
            with suppress(OSError):
                self._append([entry])
        self._close_file()

    def _append(self, entries: list[Entry]) -> None:
        if self._fd is None:
            self._fd = syscalls.open(self.path, _APPEND, _OWNER_ONLY)
            self._size, self._locked = os.fstat(self._fd).st_size, False
        with suppress(OSError):  # A reader may hold the lock for an instant, so every append tries again.
            self._locked = self._locked or tempfiles.claim(self._fd)
        data = _encode(entries if self._size else [self._header, *entries])
        try:
            write_all(self._fd, data)
        except OSError:
            syscalls.ftruncate(self._fd, self._size)
            raise
        self._size += len(data)

    def _compact(self) -> None:
        """Replace the file with one that holds only the entries within the record's limits."""
        self._compact_at = self._size + _SMALLEST_COMPACTION  # Do not retry at once if this fails.
        self._entries = apply_limits(self._entries)
        data = _encode([self._header, *self._entries])
        temporary = tempfiles.temporary_path(os.path.dirname(self.path))
        fd = syscalls.open(temporary, _APPEND | os.O_EXCL, _OWNER_ONLY)
        try:
            try:
                write_all(fd, data)
            finally:
                syscalls.close(fd)
            self._close_file()  # Windows cannot replace a file that is open.
            syscalls.replace(temporary, self.path)
        except OSError:
            syscalls.unlink(temporary)
            raise
        self._unwritten, self._compact_at = [], max(_SMALLEST_COMPACTION, 2 * len(data))

    def _close_file(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                syscalls.close(fd)
            if not self._size:
                with suppress(OSError):
                    syscalls.unlink(self.path)


def _encode(entries: list[Entry]) -> bytes:
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()
