"""The file of one run: JSON lines, appended as they come, and written afresh whenever it has doubled."""

import json
import os
from contextlib import suppress

from torchward.record.bounds import Entry, bounded
from torchward.storage import syscalls, tempfiles
from torchward.storage.sync import write_all

_SMALLEST_REWRITE = 256_000
_MOST_ENTRIES = 4_000  # In memory, while the disk takes none.
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
_PRIVATE = 0o600


class Journal:
    """Keeps its entries in memory too, so that a full disk only delays them. Its lock shows that the run is alive."""

    def __init__(self, path: str, header: Entry) -> None:
        self.path = path
        self._header = header
        self._entries: list[Entry] = []
        self._unwritten: list[Entry] = []
        self._fd: int | None = None
        self._locked = False
        self._size = 0
        self._rewrite_at = _SMALLEST_REWRITE

    def add(self, entries: list[Entry]) -> None:
        self._entries += entries
        self._unwritten += entries
        if len(self._entries) > _MOST_ENTRIES:
            self._entries, self._unwritten = bounded(self._entries), bounded(self._unwritten)

    def flush(self) -> None:
        """Write all that is new, or none of it and raise OSError."""
        if self._size >= self._rewrite_at:
            with suppress(OSError):
                self._rewrite()
        if self._unwritten or self._fd is None:
            self._append(self._unwritten)
        self._unwritten = []

    def close(self, folder: str) -> None:
        """Write as much as there is room for, the most telling first; in `folder`, if the file is not there."""
        path = os.path.join(folder, os.path.basename(self.path))
        if path != self.path or not os.path.exists(path):
            self._release()
            self.path, self._size, self._unwritten = path, 0, bounded(self._entries)
        with suppress(OSError):
            self.flush()
        for entry in sorted(self._unwritten, key=lambda entry: (entry["kind"] == "sample", -entry["time"])):
            with suppress(OSError):
                self._append([entry])
        self._release()

    def _append(self, entries: list[Entry]) -> None:
        if self._fd is None:
            self._fd = syscalls.open(self.path, _APPEND, _PRIVATE)
            self._size, self._locked = os.fstat(self._fd).st_size, False
        with suppress(OSError):  # A reader may hold the lock for an instant, so this is tried until it is had.
            self._locked = self._locked or tempfiles.claim(self._fd)
        data = _encode(entries if self._size else [self._header, *entries])
        try:
            write_all(self._fd, data)
        except OSError:
            syscalls.ftruncate(self._fd, self._size)
            raise
        self._size += len(data)

    def _rewrite(self) -> None:
        from torchward.storage.commit import commit

        self._rewrite_at = self._size + _SMALLEST_REWRITE  # In case this fails.
        self._entries = bounded(self._entries)
        data = _encode([self._header, *self._entries])
        self._release()  # A file that is open would be overwritten in place, not replaced.
        with commit(self.path, durable=False, size=len(data)) as draft:
            with suppress(OSError):
                os.chmod(draft.path, _PRIVATE)
            draft.write(data)
        self._unwritten, self._rewrite_at = [], max(_SMALLEST_REWRITE, 2 * len(data))

    def _release(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                syscalls.close(fd)
            if not self._size:
                with suppress(OSError):
                    syscalls.unlink(self.path)


def _encode(entries: list[Entry]) -> bytes:
    return "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()
