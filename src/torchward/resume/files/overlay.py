"""The job's view of its files while it catches up: it reads back what it wrote, and existing files do not change.

A changed path maps to a private copy, a deleted one to nothing, and a renamed one to where it really is. A path that
is new on the disk is really created, so that C libraries and subprocesses can use it, and is deleted after a refusal.
The processes of one launch share the view through a log, which each reads before every operation.
"""

import errno
import json
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any

from torchward.resume.files import posix, scope
from torchward.resume.files.rollback import Ranges, cut_ranges
from torchward.storage import syscalls

_MANY_DIGITS = re.compile(r"(\d\D*){4}")


class CatchUpPhase(IntEnum):
    NOT_STARTED = 0
    SET_UP = 1
    SKIPPING = 2
    REPLAY = 3
    REFUSED = 4
    ACCEPTED = 5


def os_error(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), path)


class Overlay:
    """The view, kept in `folder`. Paths are absolute and free of symbolic links. Use it inside `locked()`.

    Attributes:
        hidden: The job's outputs, which its set-up did not see the first time. They can still be opened for reading.
        creatable: Paths that the job created before. It may create each again although it exists.
        new: The paths that this launch has really created, in order.
        aliases: For a new name that holds the time, the name that the same statement came up with the first time.
        own_aliases: Those that this process made.
        gone: The paths that a rollback cannot bring back.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.phase = CatchUpPhase.NOT_STARTED
        self.hidden: set[str] = set()
        self.creatable: set[str] = set()
        self.new: dict[str, None] = {}
        self.aliases: dict[str, str] = {}
        self.own_aliases: list[str] = []
        self.gone: set[str] = set()
        self.resolved: dict[str, str] = {}  # A cache of folders' real paths, for the hooks.
        self._sites: dict[str, str] = {}
        self._entries: dict[str, str] = {}
        self._changed_folders: set[str] = set()
        self._writable: set[str] = set()  # The new paths that are written directly.
        self._copies = os.path.join(folder, "copies")
        syscalls.makedirs(folder, 0o700, True)
        self._fd = syscalls.open(os.path.join(folder, "log"), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._read = 0
        self._after_fork()
        posix.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._lock, self._depth = threading.RLock(), 0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out other threads and processes, and learn what those have changed."""
        with self._lock:
            self._depth += 1
            try:
                if self._depth == 1:
                    with suppress(OSError):  # A file system without locks.
                        posix.lockf(self._fd, posix.LOCK_EX)
                self.refresh()
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    with suppress(OSError):
                        posix.lockf(self._fd, posix.LOCK_UN)

    def refresh(self) -> None:
        with self._lock:
            if (unread := os.fstat(self._fd).st_size - self._read) > 0:
                for line in posix.pread(self._fd, unread, self._read).split(b"\n")[:-1]:
                    self._read += len(line) + 1
                    self._apply(*json.loads(line))

    def log(self, *record: object) -> None:
        line = f"{json.dumps(record)}\n".encode()
        while line:
            line = line[syscalls.write(self._fd, line) :]
        self.refresh()

    def _apply(self, kind: str, *values: Any) -> None:
        if kind == "phase":
            self.phase = CatchUpPhase(values[0])
            self.hidden = set()
            if self.phase != CatchUpPhase.REFUSED:
                self._entries, self._writable, self.creatable, self._sites = {}, set(), set(), {}
        elif kind == "history":
            self.hidden, self.creatable, self._sites = set(values[0]), set(values[1]), values[2]
            self._changed_folders.update(map(os.path.dirname, self.hidden))
        elif kind == "gone":
            self.gone = set(values[0])
        elif kind == "alias":
            self.aliases[values[0]] = values[1]
        elif kind == "new":
            self.new[values[0]] = None
            if values[1]:
                self._writable.add(values[0])
        else:
            self.hidden.discard(path := values[0])
            self.creatable.discard(path)
            if kind == "set":
                for below in self._below(path):
                    del self._entries[below]
                self._entries[path] = values[1]
                while path := path.rpartition("/")[0]:
                    self._changed_folders.add(path)
        self.resolved.clear()

    def _below(self, path: str) -> list[str]:
        entries = list(self._entries) if path in self._changed_folders else []
        return [other for other in entries if other.startswith(f"{path}/")]

    def _set(self, path: str, location: str) -> None:
        self.log("set", path, location)

    def enter(self, phase: CatchUpPhase) -> None:
        """Begin a phase. All that was held back is dropped, as are new files that the job has deleted or renamed."""
        for path in reversed(self.new) if phase != CatchUpPhase.ACCEPTED else ():
            if phase == CatchUpPhase.REFUSED or (self.locate(path) != path and path not in self.aliases):
                delete(path)
        shutil.rmtree(self._copies, ignore_errors=True)
        self.log("phase", phase)
        if phase == CatchUpPhase.REFUSED:
            shutil.rmtree(self.folder, ignore_errors=True)  # Any later write now fails.
        elif phase != CatchUpPhase.ACCEPTED:
            syscalls.mkdir(self._copies)

    def locate(self, path: str) -> str:
        """Return where the contents of `path` really are. That is the empty string if it has been deleted."""
        ancestor = path
        while ancestor and self._entries:
            if (location := self._entries.get(ancestor)) is not None:
                return location and location + path[len(ancestor) :]
            ancestor = ancestor.rpartition("/")[0]
        return path

    def exists(self, path: str) -> bool:
        return path not in self.hidden and os.path.lexists(self.locate(path))

    def is_untouched(self, folder: str) -> bool:
        """Whether listing the real folder gives what the job should see."""
        return folder not in self._changed_folders and folder not in self.hidden and self.locate(folder) == folder

    def names_in(self, path: str) -> list[str]:
        names = dict.fromkeys(os.listdir(self.locate(path)))
        prefix = os.path.join(path, "")
        for other in self._below(path):
            if "/" not in (name := other[len(prefix) :]):
                names[name] = None
        return [name for name in names if prefix + name not in self.hidden and self._entries.get(prefix + name) != ""]

    def is_disposable(self, location: str) -> bool:
        """Whether the real file at `location` may be changed."""
        if location.startswith(self._copies):
            return True
        while location and location not in self._writable:
            location = location.rpartition("/")[0]
        return bool(location)

    def new_copy(self) -> str:
        return os.path.join(self._copies, os.urandom(8).hex())

    def _can_be_real(self, path: str, *, is_folder: bool) -> bool:
        """A file that a half-restored job writes under a new name must not stay, so only the set-up's are real."""
        parent = os.path.dirname(path)
        if self.phase == CatchUpPhase.REFUSED or os.path.lexists(path) or not os.path.isdir(parent):
            return False
        is_temporary = scope.is_private(path) or scope.is_from_tempfile()
        return is_folder or is_temporary or self.phase == CatchUpPhase.SET_UP or self.is_disposable(parent)

    def create(self, path: str, *, is_folder: bool = False) -> str:
        """Return where to create `path`, in place of whatever is there."""
        parent = os.path.dirname(path)
        if not os.path.isdir(self.locate(parent)):
            raise os_error(errno.ENOTDIR if self.exists(parent) else errno.ENOENT, path)
        if not self._can_be_real(path, is_folder=is_folder):
            self._set(path, location := self.new_copy())
            return location
        is_unknown = self.phase == CatchUpPhase.SKIPPING and path not in self.creatable
        is_writable = not is_folder or is_unknown or self.phase == CatchUpPhase.SET_UP or scope.is_private(path)
        self.log("new", path, is_writable)
        if self.locate(path) != path or path in self.hidden or path in self.creatable:
            self._set(path, path)
        return path

    def earlier_name(self, path: str) -> str:
        """If the set-up is creating `runs/<the time>`, link that to the first launch's name, and return it."""
        if not self._sites or path in self.creatable or os.path.lexists(path) or scope.is_from_tempfile():
            return path
        earlier = self._sites.get(str(scope.call_site(path)), "")
        if earlier not in self.creatable or not all(_MANY_DIGITS.search(os.path.basename(p)) for p in (path, earlier)):
            return path
        with suppress(OSError):
            syscalls.symlink(os.path.basename(earlier), path)
            self.log("new", path, False)
            self.log("alias", path, earlier)
            self.own_aliases.append(path)
        return self.aliases.get(path, path)

    def writable(self, path: str, *, keep_contents: bool = True) -> str:
        """Return a location of the existing file `path` that may be written."""
        if self.is_disposable(location := self.locate(path)):
            return location
        if not os.access(location, os.W_OK):
            raise os_error(errno.EACCES, path)
        copy = self.new_copy()
        shutil.copyfile(location if keep_contents else os.devnull, copy)
        shutil.copymode(location, copy)
        self._set(path, copy)
        return copy

    def remove(self, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""
        if self.is_disposable(location := self.locate(path)):
            shutil.rmtree(location, ignore_errors=True)
            delete(location)
            if location == path and path not in self._entries and not self._below(path):
                return
        self._set(path, "")

    def rename(self, source: str, path: str) -> None:
        location, is_folder = self.locate(source), os.path.isdir(self.locate(source))
        below = {other: self._entries[other] for other in self._below(source)}
        moved = location
        if scope.is_ignored(source) or self.is_disposable(location):
            if self.is_disposable(moved := self.locate(path)) and os.path.lexists(moved):
                delete(moved)
            else:
                moved = self.create(path)
            shutil.move(location, moved)
            for inner in [inner for inner in self.new if inner.startswith(f"{location}/")] if is_folder else ():
                if moved == path:
                    self.log("new", path + inner[len(location) :], False)
        if self.locate(path) != moved or path in self.hidden:
            self._set(path, moved)
        for other, its_location in below.items():
            is_inside = its_location.startswith(f"{location}/")
            self._set(path + other[len(source) :], moved + its_location[len(location) :] if is_inside else its_location)
        if os.path.lexists(self.locate(source)) or source in self._entries or below:
            self._set(source, "")

    def discard(self, path: str) -> None:
        if os.path.islink(location := self.locate(path)) or not os.path.isdir(location) or not self.names_in(path):
            self._set(path, "")

    def restore(self, path: str, copy: str | None) -> None:
        if copy is None and not os.path.isdir(self.locate(path)):
            syscalls.mkdir(copy := self.new_copy())
        if copy is not None:
            self._set(path, copy)

    def cut(self, path: str, ranges: Ranges) -> None:
        cut_ranges(self.writable(path), ranges)


def delete(path: str) -> None:
    """Delete a file or an empty folder, if there is one."""
    with suppress(OSError):
        if os.path.isdir(path) and not os.path.islink(path):
            syscalls.rmdir(path)
        else:
            syscalls.unlink(path)
