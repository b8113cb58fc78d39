"""What the hooks share: whether writes are held back or recorded, and how a path is found in the job's view."""

import errno
import itertools
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torchward.resume.files import scope, scratch
from torchward.resume.files.journal import FileJournal
from torchward.resume.files.overlay import CatchUpPhase, Overlay, os_error
from torchward.resume.files.scope import unguarded

_MOST_LINKS = 40


@dataclass
class HookState:
    """What the hooks of this process do at the moment.

    Attributes:
        overlay: Set while the job's writes are held back.
        journal: Where its writes are recorded.
        on_release: Called when another process turns out to have accepted the resume.
        already_made: Whether a launch that was killed before its first snapshot has made a folder.
        already_gone: Files that a rollback could not bring back, and that the job will delete or rename again.
        aliases: See `Overlay`.
        mappable: For each file that was opened so that it could be mapped into memory, the path that it stands for.
        resolved: A cache of the real paths of folders.
        last_write: For each thread, when it last wrote.
    """

    overlay: Overlay | None = None
    journal: FileJournal | None = None
    on_release: Callable[[], None] = lambda: None
    already_made: Callable[[str], bool] = lambda path: False
    already_gone: set[str] = field(default_factory=set)
    aliases: dict[str, str] = field(default_factory=dict)
    mappable: dict[str, str] = field(default_factory=dict)
    last_write: dict[int, float] = field(default_factory=dict)
    resolved: dict[str, str] = field(default_factory=dict)


state = HookState()


def current_overlay() -> Overlay | None:
    if (overlay := state.overlay) is not None:
        overlay.refresh()
        if overlay.phase == CatchUpPhase.ACCEPTED:
            state.on_release()
    return state.overlay


@contextmanager
def writing() -> Iterator[Overlay | None]:
    state.last_write[threading.get_ident()] = time.monotonic()
    with unguarded, state.overlay.locked() if state.overlay else nullcontext():
        yield current_overlay()


@contextmanager
def changing(paths: Sequence[str], sources: Sequence[str] = ()) -> Iterator[None]:
    """Record that the block creates, overwrites or deletes `paths`, perhaps by moving `sources` there."""
    journal = state.journal
    if journal is not None:
        for source in sources:
            journal.before_change(source)
        for path, moved_from in itertools.zip_longest(paths, sources):
            journal.before_change(path, moved_from=moved_from)
    try:
        yield
    finally:
        state.resolved.clear()
        for path in [*sources, *paths] if journal is not None else ():
            journal.after_change(path)  # type: ignore[union-attr]


def locate(path: str) -> str:
    return state.overlay.locate(path) if state.overlay else path


def _resolve(path: str, follow: bool, links: int = 0) -> str:
    """Like `os.path.realpath`, but in the job's view. `follow` is whether to resolve the last name too."""
    parent, name = os.path.split(path.rstrip("/") or "/")
    if not name or (scope.is_ignored(f"{parent}/{name}") and ".." not in path):
        return path
    if (real_parent := state.resolved.get(parent)) is None:
        real_parent = state.resolved[parent] = _resolve(parent, True, links)
    if name in (".", ".."):
        return real_parent if name == "." else os.path.dirname(real_parent)
    path = os.path.join(real_parent, name)
    if follow and links < _MOST_LINKS:
        try:
            return _resolve(os.path.join(real_parent, os.readlink(locate(path))), True, links + 1)
        except OSError:
            pass
    return state.aliases.get(path, path)


def absolute_path(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str | None:
    """Return None for a descriptor, and for anything that the original function is going to reject."""
    with unguarded:
        try:
            current_overlay()
            if not (name := os.fsdecode(path)) or "\0" in name:
                return None
            if not name.startswith("/"):
                name = os.path.join(os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}"), name)
            return _resolve(name, follow)
        except (TypeError, OSError):
            return None


def job_path(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str | None:
    """Return the absolute path if an operation on it has to be held back or recorded."""
    if (
        unguarded.depth
        or (absolute := absolute_path(path, dir_fd, follow=follow)) is None
        or scope.is_ignored(absolute)
    ):
        return None
    return None if scope.caller() is None else absolute


def kind_of(path: str) -> int | None:
    """Return the `stat.S_IF*` type of what the job sees at `path`."""
    if state.overlay and path in state.overlay.hidden:
        return None
    try:
        return stat.S_IFMT(os.lstat(locate(path)).st_mode)
    except OSError:
        return None


def require(path: str, shown: Any, *, folder: bool | None = None) -> None:
    if (kind := kind_of(path)) is None:
        raise os_error(errno.ENOENT, os.fspath(shown))
    if folder is not None and folder != (kind == stat.S_IFDIR):
        raise os_error(errno.ENOTDIR if folder else errno.EISDIR, os.fspath(shown))


def is_scratch(path: str) -> bool:
    """Whether `tempfile` is creating `path` in the system's temporary folder. If so, it is ignored from now on."""
    if not scope.is_from_tempfile():
        return False
    is_probe = scope.direct_caller().f_code.co_name == "_get_default_tempdir"
    if is_probe or os.path.dirname(path) == absolute_path(sys.modules["tempfile"].gettempdir(), follow=True):
        scope.ignored_paths.add(path)
        scratch.note(path)
    return path in scope.ignored_paths


def readable(path: Any, *, follow: bool, see_hidden: bool = False) -> Any:
    """Return where to read `path`: that very object if the overlay does not change it, and "" if it is not there."""
    if state.overlay is None or unguarded.depth:
        return path
    absolute, overlay = absolute_path(path, follow=follow), state.overlay
    if absolute is None or overlay is None or scope.is_ignored(absolute):
        return path
    location = "" if absolute in overlay.hidden and not see_hidden else overlay.locate(absolute)
    if location == absolute and absolute == os.path.abspath(os.fsdecode(path)):
        return path
    return path if scope.caller() is None else location


def call_at(function: Any, path: Any, location: Any, *arguments: Any, **options: Any) -> Any:
    """Call `function` on `location`, with errors that name the path that the job gave."""
    try:
        return function(location, *arguments, **options)
    except OSError as error:
        if location is not path:
            error.filename = os.fspath(path)
        raise
