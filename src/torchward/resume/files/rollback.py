"""Taking back what the job did to its files after a snapshot, and nothing that anyone else did."""

import errno
import mmap
import os
import re
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from torchward.findings.debug import debug
from torchward.resume.files import posix
from torchward.resume.files.journal import FOLDER, FileJournal, Record, fingerprint
from torchward.storage import places, syscalls
from torchward.storage.files.commit import copy_file
from torchward.storage.files.target import Target, find_target
from torchward.storage.sync import COPY_CHUNK, sync_file, sync_tree

_SEARCH_BYTES = 16 << 20  # How far another job's rollback may have moved our rows towards the start of a shared file.
_SEARCHES_IN_VAIN = 8
_NUMBER = re.compile(rb"(^|[\s,;=:])[-+]?\.?\d[\d.e+-]*($|[\s,;}])")

Ranges = list[tuple[int, int]]


class FileTree(Protocol):
    """Where a rollback happens: on the disk, or in the view of it that a job has while it catches up."""

    def locate(self, path: str) -> str: ...
    def discard(self, path: str) -> None: ...
    def restore(self, path: str, copy: str | None) -> None: ...
    def cut(self, path: str, ranges: Ranges) -> None: ...


class RealFiles:
    """The disk. All that is removed from it is first kept in the folder `kept`, under its full path.

    `files/` gets whole files, `rows/` the bytes that are cut out, and `shared/` a file in which others' rows move.
    """

    def __init__(self, kept: str) -> None:
        self.kept = kept

    def locate(self, path: str) -> str:
        return path

    def discard(self, path: str) -> None:
        """Take away a file, or a folder if it is empty."""
        if fingerprint(path) != FOLDER:
            kept, info = self._keeping(path), os.lstat(path)
            if info.st_dev != os.stat(self.kept).st_dev and info.st_size > places.spare_room(self.kept):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), kept)
            shutil.move(path, kept)
        elif not os.listdir(path):
            syscalls.rmdir(path)

    def restore(self, path: str, copy: str | None) -> None:
        """Put back a copy of a file, or with None a folder."""
        syscalls.makedirs(path if copy is None else os.path.dirname(path), exist_ok=True)
        if copy is not None:
            if os.path.lexists(path):
                shutil.copy2(path, self._keeping(path), follow_symlinks=False)
            install(copy, path)

    def cut(self, path: str, ranges: Ranges) -> None:
        with open(path, "rb") as file, open(kept := self._keeping(path, "rows"), "wb") as removed:
            for start, end in ranges:
                for offset in range(start, end, COPY_CHUNK):
                    removed.write(posix.pread(file.fileno(), min(COPY_CHUNK, end - offset), offset))
            if os.fstat(file.fileno()).st_size - ranges[0][0] > removed.tell():  # Other jobs' rows are about to move.
                shutil.copyfile(path, self._keeping(path, "shared"))
        sync_tree(os.path.dirname(kept))
        cut_ranges(path, ranges)

    def _keeping(self, path: str, kind: str = "files") -> str:
        syscalls.makedirs(os.path.dirname(kept := os.path.join(self.kept, kind) + path), exist_ok=True)
        return kept


def install(source: str, path: str) -> None:
    """Atomically give `path` the contents of `source`, which may be a symbolic link."""
    if os.path.lexists(path) and (os.path.islink(source) or os.path.islink(path)):
        syscalls.unlink(path)
    if os.path.islink(source):
        syscalls.symlink(os.readlink(source), path)
    else:
        copy_file(source, find_target(path) if os.path.exists(path) else Target(path, None, find_target(source)))


def cut_ranges(path: str, ranges: Ranges) -> None:
    """Remove byte ranges in place, since other jobs may hold the file open to append to it."""
    with open(path, "r+b", 0) as file:
        fd = file.fileno()
        with suppress(OSError):  # Jobs that share a file may take turns by this lock. It may also be this job's own.
            posix.flock(fd, posix.LOCK_EX | posix.LOCK_NB)
        end = ranges[0][0]
        for (_, offset), stop in zip(ranges, [*(start for start, _ in ranges[1:]), None], strict=True):
            # The last stretch is read until there is no more, which picks up rows that arrive in the meantime.
            while data := posix.pread(fd, COPY_CHUNK if stop is None else min(COPY_CHUNK, stop - offset), offset):
                written = syscalls.pwrite(fd, data, end)
                offset, end = offset + written, end + written
        syscalls.ftruncate(fd, end)
        sync_file(fd)


@dataclass(frozen=True)
class _Undo:
    """How to roll one path back: `action`, if any, and then cutting out `appends`. `exact` if that is all it takes."""

    appends: list[Record]
    action: str | None = None
    copy: str | None = None
    exact: bool = True


def roll_back(tree: FileTree, journal: FileJournal, recent: dict[str, list[Record]], since: int) -> set[str]:
    """Undo the records `recent`, which begin at the offset `since`. Return the paths that stay as they were left."""
    plans = {path: _plan(tree.locate(path), records, journal.copies) for path, records in recent.items()}
    left = {path for path, plan in plans.items() if not plan.exact}
    discarded = sorted((path for path, plan in plans.items() if plan.action == "discard"), reverse=True)
    for path in [*discarded, *sorted(plans.keys() - discarded)]:
        plan = plans[path]
        try:
            if plan.action == "discard" and os.path.lexists(tree.locate(path)):
                tree.discard(path)
            elif plan.action == "restore":
                if (found := fingerprint(tree.locate(path))) is not None and (found == FOLDER) != (plan.copy is None):
                    tree.discard(path)
                tree.restore(path, plan.copy)
            if plan.appends and (ranges := _find(tree.locate(path), plan.appends)):
                tree.cut(path, ranges)
        except OSError as error:
            debug("%s cannot be rolled back: %s", path, error)
            left.add(path)
        if isinstance(tree, RealFiles):
            journal.add("undone", path, since)
    return left


def _plan(location: str, records: list[Record], copies: str) -> _Undo:
    changes = [index for index, record in enumerate(records) if record[0] != "append"]
    if not changes:
        return _Undo(records)
    first, later = records[changes[0]], records[changes[-1] + 1 :]
    if first[0] == "done":  # Another process was writing the file at the snapshot.
        return _Undo(later, exact=False)
    if first[6] and not first[4]:  # A save in the background may belong to a step before the snapshot.
        return _Undo([], exact=False)
    before, copy = first[2], first[3] and os.path.join(copies, first[3])
    if not _is_only_ours(location, records[changes[0] :]):
        if before is None and later and not later[0][2]:
            later = _without_header(location, later)
        return _Undo(later, exact=before is None)
    if before is None:
        return _Undo([], "discard")
    if before == FOLDER or (copy and os.path.lexists(copy)):
        return _Undo(records[: changes[0]], "restore", copy)
    return _Undo([], exact=False)


def _is_only_ours(location: str, records: list[Record]) -> bool:
    """Whether the file was as this job had left it each time that the job came back to it, and still is."""
    done, size = None, 0
    for record in [*records, ["change", location, fingerprint(location)]]:
        if record[0] == "done":
            done, size = record, record[2][0] if isinstance(record[2], list) else 0
        elif record[0] == "append":
            size += record[3]
        elif done is not None:
            found, expected, done = record[2], done[2], None
            if isinstance(found, list) and isinstance(expected, list) and size > expected[0]:
                if found[0] > size:  # It may be less, since a kill can come between the record and the write.
                    return False
            elif found != expected:
                return False
    if records[-1][0] != "append" or not os.path.isfile(location):
        return True
    appends = records[max(index for index, record in enumerate(records) if record[0] != "append") + 1 :]
    added: int = os.path.getsize(location) - appends[0][2]
    return sum(end - start for start, end in _find(location, appends)) == added


def _without_header(location: str, appends: list[Record]) -> list[Record]:
    """This job began a table that others now use too. It will not write the header again, as the file exists."""
    with suppress(OSError), open(location, "rb") as file:
        header = file.readline(appends[0][3])
        if header.endswith(b"\n") and not _NUMBER.search(header):
            rest = file.read(appends[0][3] - len(header))
            shortened = ["append", location, len(header), len(rest), zlib.crc32(rest), rest[:1].hex()]
            return [shortened, *appends[1:]] if rest else appends[1:]
    return appends


def _find(location: str, appends: list[Record]) -> Ranges:
    """Return where the appended bytes are now, in order. Bytes that are no longer as they were written are left out."""
    if not os.path.isfile(location) or not os.path.getsize(location):
        return []
    ranges: Ranges = []
    with open(location, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        limit, misses = len(data), 0
        for _, _, offset, length, checksum, prefix_hex in reversed(appends):
            prefix, start = bytes.fromhex(prefix_hex), min(offset, limit - length)
            floor = max(0, start - (_SEARCH_BYTES if misses < _SEARCHES_IN_VAIN else 0))
            while start >= 0 and zlib.crc32(data[start : start + length]) != checksum:
                start = data.rfind(prefix, floor, start + len(prefix) - 1)
            # A row that has moved still begins a line. Anything else only looks like it, as `1,x` does in `11,x`.
            if start < 0 or (0 < start != offset and data[start - 1] != ord("\n") and start + length != limit):
                misses += 1
                continue
            end = ranges.pop()[1] if ranges and ranges[-1][0] == start + length else start + length
            ranges.append((start, end))
            limit = start
    return ranges[::-1]
