"""The wrappers around `open`, `os` and `shutil.rmtree`. `pathlib`, `logging` and the guarded savers all end in these.

Each operation goes to the overlay while the job catches up, and to the disk otherwise. It is recorded in the journal,
if there is one at the moment.
"""

import errno
import functools
import io
import itertools
import os
import shutil
import stat
import sys
import threading
import time
from _io import open as builtin_open
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchward.resume.files import open_files, scope
from torchward.resume.files.journal import FileJournal
from torchward.resume.files.open_files import OpenFile
from torchward.resume.files.overlay import CatchUpPhase, Overlay, os_error
from torchward.resume.files.scope import unguarded

_MOST_LINKS = 40
_MODES = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}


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
        held_copies: The path that each held-back copy stands for, if it could be mapped into memory.
        resolved: A cache of the real paths of folders.
        last_write: For each thread, when it last wrote.
    """

    overlay: Overlay | None = None
    journal: FileJournal | None = None
    on_release: Callable[[], None] = lambda: None
    already_made: Callable[[str], bool] = lambda path: False
    already_gone: set[str] = field(default_factory=set)
    aliases: dict[str, str] = field(default_factory=dict)
    held_copies: dict[str, str] = field(default_factory=dict)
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
def _writing() -> Iterator[Overlay | None]:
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


def _locate(path: str) -> str:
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
            return _resolve(os.path.join(real_parent, os.readlink(_locate(path))), True, links + 1)
        except OSError:
            pass
    return state.aliases.get(path, path)


def _absolute(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str | None:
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


def _job_path(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str | None:
    """Return the absolute path if an operation on it has to be held back or recorded."""
    if unguarded.depth or (absolute := _absolute(path, dir_fd, follow=follow)) is None or scope.is_ignored(absolute):
        return None
    return None if scope.caller() is None else absolute


def _kind(path: str) -> int | None:
    """Return the `stat.S_IF*` type of what the job sees at `path`."""
    if state.overlay and path in state.overlay.hidden:
        return None
    try:
        return stat.S_IFMT(os.lstat(_locate(path)).st_mode)
    except OSError:
        return None


def _tree(path: str) -> list[str]:
    paths = [path]
    if state.journal is not None and _kind(path) == stat.S_IFDIR:
        with suppress(OSError):
            for name in state.overlay.names_in(path) if state.overlay else os.listdir(path):
                paths += _tree(os.path.join(path, name))
    return paths


def _require(path: str, shown: Any, *, folder: bool | None = None) -> None:
    if (kind := _kind(path)) is None:
        raise os_error(errno.ENOENT, os.fspath(shown))
    if folder is not None and folder != (kind == stat.S_IFDIR):
        raise os_error(errno.ENOTDIR if folder else errno.EISDIR, os.fspath(shown))


def _is_scratch(path: str) -> bool:
    """Whether `tempfile` is creating `path` in the system's temporary folder. If so, it is ignored from now on."""
    if not scope.is_from_tempfile():
        return False
    is_probe = scope.direct_caller().f_code.co_name == "_get_default_tempdir"
    if is_probe or os.path.dirname(path) == _absolute(sys.modules["tempfile"].gettempdir(), follow=True):
        scope.ignored_paths.add(path)
    return path in scope.ignored_paths


# Opening and writing


def intercept_open(file: Any, mode: Any, *arguments: Any) -> Any:
    """Open a file for the guard's `open`, or return None to leave that to it. `arguments` end with `opener`."""
    if unguarded.depth or not isinstance(mode, str):
        return None
    is_read = "r" in mode and "+" not in mode
    if is_read and state.overlay is None:
        return None
    if arguments[-1] is not None or isinstance(file, int):  # The descriptor comes from `os.open`.
        opened = builtin_open(file, mode, *arguments)
        if (tracked := open_files.by_descriptor.get(opened.fileno())) is not None and tracked.is_open():
            _watch(opened, tracked)
        return opened
    if is_read:
        if (location := _readable(file, follow=True, see_hidden=True)) is file:
            return None
        opened = _call_at(builtin_open, file, location, mode, *arguments)
        _raw(opened).name = os.fspath(file)
        return opened
    letters = [flags for letter, flags in _MODES.items() if letter in mode]
    if len(letters) != 1 or (path := _job_path(file, follow=True)) is None:
        return None

    def open_at(location: str | None) -> tuple[Any, int]:
        if location is None:
            opened = io.open(file, mode, *arguments)  # noqa: SIM115, UP020
        else:
            opened = _call_at(builtin_open, file, location, mode, *arguments)
            _raw(opened).name = os.fspath(file)
        return opened, io.FileIO.fileno(_raw(opened))

    flags = letters[0] | (os.O_RDWR if "+" in mode else os.O_WRONLY)
    opened, tracked = _open_for_writing(path, file, flags, open_at, is_text="b" not in mode)
    if tracked is not None:
        _watch(opened, tracked)
    return opened


def _raw(file: Any) -> Any:
    return getattr(buffer := getattr(file, "buffer", file), "raw", buffer)


def _os_open(original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    is_unnamed = flags & os.O_DIRECTORY  # `O_TMPFILE` includes this flag.
    if is_unnamed or not flags & (os.O_ACCMODE | os.O_CREAT):
        location = path if dir_fd is not None else _readable(path, follow=True, see_hidden=True)
        return _call_at(original, path, location, flags, mode, dir_fd=dir_fd)
    if (absolute := _job_path(path, dir_fd, follow=True)) is None or _is_scratch(absolute):
        return original(path, flags, mode, dir_fd=dir_fd)

    def open_at(location: str | None) -> tuple[int, int]:
        fd = _call_at(original, path, location or path, flags, mode, dir_fd=dir_fd)
        return fd, fd

    return _open_for_writing(absolute, path, flags, open_at, is_text=False)[0]


def _open_for_writing(
    path: str, shown: Any, flags: int, open_at: Callable[[str | None], tuple[Any, int]], *, is_text: bool
) -> tuple[Any, OpenFile | None]:
    with _writing() as overlay:
        if overlay and flags & os.O_CREAT:
            path = overlay.earlier_name(path)
        if (kind := _kind(path)) == stat.S_IFDIR:
            raise os_error(errno.EEXIST if flags & os.O_EXCL else errno.EISDIR, os.fspath(shown))
        if kind not in (None, stat.S_IFREG, stat.S_IFLNK):  # A pipe or a device.
            return open_at(None)[0], None
        location = None
        if overlay:
            if flags & os.O_CREAT and (kind is None or (flags & os.O_EXCL and path in overlay.creatable)):
                location = _call_at(overlay.create, shown, path)
            elif flags & os.O_CREAT and flags & os.O_EXCL:
                raise os_error(errno.EEXIST, os.fspath(shown))
            else:
                location = _call_at(overlay.writable, shown, path, keep_contents=not flags & os.O_TRUNC)
            if flags & os.O_RDWR and location != path:
                state.held_copies[location] = path
        # Reading and writing may be through a memory map, which no hook sees.
        changes = kind is None or bool(flags & os.O_TRUNC) or (bool(flags & os.O_RDWR) and not flags & os.O_APPEND)
        journal = state.journal if changes else None
        if journal is not None:
            journal.before_change(path, appends=bool(flags & os.O_APPEND) and not flags & os.O_TRUNC)
        # A binary file is recorded as a whole. A log's rows are recorded one by one, since others may add theirs.
        is_changing = changes and not is_text and not flags & os.O_APPEND
        try:
            opened, fd = open_at(location)
        except BaseException:
            is_changing = False
            raise
        finally:
            if journal is not None and not is_changing:
                journal.after_change(path)
        if scope.is_private(path):
            return opened, None
        tracked = open_files.by_descriptor[fd] = OpenFile(path, fd, flags, overlay.phase if overlay else 0)
        tracked.is_changing = is_changing
        return opened, tracked


def _watch(file: Any, tracked: OpenFile) -> None:
    """The buffered layers look up the raw file's methods by name, so attributes of the instance replace them."""
    raw, is_finalizing = _raw(file), sys.is_finalizing
    write, truncate, close = raw.write, raw.truncate, raw.close

    def watched_write(data: Any) -> Any:
        return write(data) if is_finalizing() else _write(tracked, write, data)

    def watched_truncate(size: int | None = None) -> Any:
        return truncate(size) if is_finalizing() else _change_in_place(tracked, lambda: truncate(size))

    def watched_close() -> None:
        for name in ("write", "truncate", "close"):
            vars(raw).pop(name, None)
        close() if is_finalizing() else _close(tracked, close)

    raw.write, raw.truncate, raw.close = watched_write, watched_truncate, watched_close
    tracked.set_object(file)


def _is_tracked(file: OpenFile) -> bool:
    return open_files.by_descriptor.get(file.fd) is file and not unguarded.depth


def _write(file: OpenFile, write: Callable[[Any], Any], data: Any) -> Any:
    if not _is_tracked(file):
        return write(data)
    if state.overlay is None:
        state.last_write[threading.get_ident()] = time.monotonic()
        return _write_and_record(file, write, data)
    with _writing():
        follow_phase(file)
        return _write_and_record(file, write, data)


def _write_and_record(file: OpenFile, write: Callable[[Any], Any], data: Any) -> Any:
    if (journal := state.journal) is None or file.is_changing or not (view := memoryview(data)).nbytes:
        return write(data)
    view, written = view.cast("B"), 0
    with unguarded:
        offset = os.fstat(file.fd).st_size
        if not file.appends and os.lseek(file.fd, 0, os.SEEK_CUR) != offset:
            journal.before_change(file.path)
            file.is_changing = True
            return write(data)
        journal.append(file.path, offset, view)
        try:
            written = write(data)
            return written
        finally:
            # The write was cut short, or another job's row got in first. An interrupt may also come after the write.
            end = os.lseek(file.fd, 0, os.SEEK_CUR)
            if end != offset + len(view):
                journal.add("cancel", file.path)
                if written:
                    journal.append(file.path, end - written, view[:written])


def _change_in_place(file: OpenFile, change: Callable[[], Any]) -> Any:
    if not _is_tracked(file):
        return change()
    with _writing():
        follow_phase(file)
        with nullcontext() if file.is_changing else changing([file.path]):
            return change()


def _close(file: OpenFile, close: Callable[[], object]) -> None:
    if was_tracked := open_files.by_descriptor.get(file.fd) is file:
        del open_files.by_descriptor[file.fd]
    with unguarded:  # The guard may put back its own backup now.
        try:
            close()
        finally:
            if was_tracked:
                end_change(file)


def end_change(file: OpenFile) -> None:
    if file.is_changing and state.journal is not None:
        state.journal.after_change(file.path)
    file.is_changing = False


def follow_phase(file: OpenFile) -> None:
    """Point a file that was opened in an earlier phase of catching up at what its path holds now."""
    overlay = state.overlay
    if overlay is not None and file.phase != overlay.phase and overlay.phase < CatchUpPhase.REFUSED:
        if overlay.exists(file.path):
            location = overlay.writable(file.path)
        else:
            overlay.restore(file.path, location := overlay.new_copy())
            file.copy_to(location)
        state.held_copies[location] = file.path
        file.point_at(location)
        file.phase, file.is_changing = overlay.phase, False


def _on_descriptor(handle: Callable[..., Any]) -> Callable[..., Any]:
    def hook(original: Any, fd: int, *arguments: Any) -> Any:
        if (file := open_files.by_descriptor.get(fd)) is None or not file.is_open():
            return original(fd, *arguments)
        return handle(file, functools.partial(original, fd), *arguments)

    return hook


def _truncate(original: Any, path: Any, length: int) -> Any:
    if isinstance(path, int):
        return os.ftruncate(path, length)
    if (absolute := _job_path(path, follow=True)) is None:
        return original(path, length)
    with _writing() as overlay, changing([absolute]):
        return original(_call_at(overlay.writable, path, absolute) if overlay else path, length)


# Creating, deleting and renaming


def _mkdir(original: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    if (absolute := _job_path(path, dir_fd)) is None or _is_scratch(absolute):
        return original(path, mode, dir_fd=dir_fd)
    with _writing() as overlay:
        if overlay:
            absolute = overlay.earlier_name(absolute)
            if absolute in overlay.creatable and os.path.isdir(overlay.locate(absolute)):
                return overlay.log("reveal", absolute)
        if _kind(absolute) is not None:
            if not overlay and state.already_made(absolute):
                return None
            raise os_error(errno.EEXIST, os.fspath(path))
        with changing([absolute]):
            location = _call_at(overlay.create, path, absolute, is_folder=True) if overlay else path
            return _call_at(original, path, location, mode, dir_fd=dir_fd)


def _remover(folder: bool, whole_tree: bool = False) -> Callable[..., Any]:
    def remove(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        if (absolute := _job_path(path, options.get("dir_fd"))) is None:
            with unguarded:
                return original(path, *arguments, **options)
        with _writing() as overlay:
            if absolute in state.already_gone and _kind(absolute) is None:
                return state.already_gone.discard(absolute)
            if overlay and whole_tree and _kind(absolute) != stat.S_IFDIR:
                if absolute in overlay.hidden:
                    overlay.remove(absolute)
                return original(os.path.join(overlay.new_copy(), os.path.basename(absolute)), *arguments, **options)
            if overlay:
                _require(absolute, path, folder=folder)
                if folder and not whole_tree and overlay.names_in(absolute):
                    raise os_error(errno.ENOTEMPTY, os.fspath(path))
            paths = [] if _kind(absolute) is None else _tree(absolute) if whole_tree else [absolute]
            with changing(paths):
                if overlay:
                    overlay.remove(absolute)
                else:
                    original(absolute if absolute in state.aliases.values() else path, *arguments, **options)
            _move_open_files(absolute, None)
            return None

    return remove


def _rename(original: Any, src: Any, dst: Any, **options: Any) -> Any:
    path = _job_path(dst, options.get("dst_dir_fd"))
    source = _job_path(src, options.get("src_dir_fd"))
    if path is None and source is not None:  # To the job's files, that is a deletion.
        with _writing() as overlay, changing(_tree(source)):
            if not overlay:
                return original(src, dst, **options)
            _require(source, src)
            (shutil.copytree if _kind(source) == stat.S_IFDIR else shutil.copy2)(overlay.locate(source), dst)
            return overlay.remove(source)
    source = source or _absolute(src, options.get("src_dir_fd"))
    if path is None or source is None:
        return original(src, dst, **options)
    with _writing() as overlay:
        if source in state.already_gone and _kind(source) is None:
            return state.already_gone.discard(source)
        if overlay:
            _require(source, src)
            if source == path:
                return None
            if path.startswith(f"{source}/"):
                raise os_error(errno.EINVAL, os.fspath(dst))
            if _kind(path) is not None and path not in overlay.creatable:
                _require(path, dst, folder=_kind(source) == stat.S_IFDIR)
                if _kind(path) == stat.S_IFDIR and overlay.names_in(path):
                    raise os_error(errno.ENOTEMPTY, os.fspath(dst))
            if not os.path.isdir(overlay.locate(os.path.dirname(path))):
                raise os_error(errno.ENOENT, os.fspath(dst))
        sources = _tree(source)
        with changing([path + inner[len(source) :] for inner in sources], () if scope.is_ignored(source) else sources):
            if overlay:
                overlay.rename(source, path)
            else:
                original(source if source in state.aliases.values() else src, dst, **options)
        if source != path:
            _move_open_files(path, None)
            _move_open_files(source, path)
        return None


def _move_open_files(source: str, path: str | None) -> None:
    for file in list(open_files.by_descriptor.values()):
        if f"{file.path}/".startswith(f"{source}/"):
            if path is None:
                open_files.by_descriptor.pop(file.fd, None)
            else:
                file.path = path + file.path[len(source) :]


def _link(original: Any, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
    if (path := _job_path(dst, options.get("dir_fd", options.get("dst_dir_fd")))) is None:
        return original(src, dst, *arguments, **options)
    source = _readable(src, follow=True, see_hidden=True) if original.__name__ == "link" else None
    with _writing() as overlay:
        if _kind(path) is not None and not (overlay and path in overlay.creatable):
            raise os_error(errno.EEXIST, os.fspath(dst))
        with changing([path]):
            if not overlay:
                return original(src, dst, *arguments, **options)
            location = _call_at(overlay.create, dst, path)
            if source is None:
                return original(src, location)
            shutil.copy2(source, location)  # A write through a real link would change the original.
            return None


def _set_attributes(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
    follow = options.get("follow_symlinks", True)
    if state.overlay is None or (absolute := _job_path(path, options.get("dir_fd"), follow=follow)) is None:
        return original(path, *arguments, **options)
    with _writing() as overlay:
        _require(absolute, path)
        if overlay is None or overlay.is_disposable(overlay.locate(absolute)):
            original(_locate(absolute), *arguments, **options)
        return None


def _exchange(original: Any, one: str, other: str) -> Any:
    """A save falls back on two renames where it cannot swap two folders."""
    if _job_path(one) is None and _job_path(other) is None:
        return original(one, other)
    with _writing() as overlay:
        if overlay:
            raise os_error(errno.ENOSYS, one)
        roots = [_absolute(one) or one, _absolute(other) or other]
        inner = {path[len(root) :] for root in roots for path in _tree(root)}
        with changing([root + name for root in roots for name in sorted(inner)]):
            return original(one, other)


# Reading


def _readable(path: Any, *, follow: bool, see_hidden: bool = False) -> Any:
    """Return where to read `path`: that very object if the overlay does not change it, and "" if it is not there."""
    if state.overlay is None or unguarded.depth:
        return path
    absolute, overlay = _absolute(path, follow=follow), state.overlay
    if absolute is None or overlay is None or scope.is_ignored(absolute):
        return path
    location = "" if absolute in overlay.hidden and not see_hidden else overlay.locate(absolute)
    if location == absolute and absolute == os.path.abspath(os.fsdecode(path)):
        return path
    return path if scope.caller() is None else location


def _call_at(function: Any, path: Any, location: Any, *arguments: Any, **options: Any) -> Any:
    """Call `function` on `location`, with errors that name the path that the job gave."""
    try:
        return function(location, *arguments, **options)
    except OSError as error:
        if location is not path:
            error.filename = os.fspath(path)
        raise


def _reader(follow: bool) -> Callable[..., Any]:
    def read(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("dir_fd") is not None:
            return original(path, *arguments, **options)
        location = _readable(path, follow=options.get("follow_symlinks", follow))
        return _call_at(original, path, location, *arguments, **options)

    return read


def _listing(path: Any) -> list[Any] | None:
    """Return the names in a folder, or None if the overlay has nothing to do with it."""
    if state.overlay is None or (absolute := _job_path(path, follow=True)) is None:
        return None
    with unguarded:
        if (overlay := state.overlay) is None or overlay.is_untouched(absolute):
            return None
        _require(absolute, path)
        names = _call_at(overlay.names_in, path, absolute)
    return [os.fsencode(name) for name in names] if isinstance(os.fspath(path), bytes) else names


def _listdir(original: Any, path: Any = None) -> Any:
    names = _listing("." if path is None else path)
    return original(path) if names is None else names


def _scandir(original: Any, path: Any = None) -> Any:
    names = _listing(folder := "." if path is None else path)
    return original(path) if names is None else _Entries([_Entry(os.fspath(folder), name) for name in names])


class _Entry:
    """An `os.DirEntry`, which cannot be constructed."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Entries(AbstractContextManager["_Entries"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *exception: object) -> None:
        self._entries = iter(())

    __exit__ = close


# Installing

_WRITERS: dict[str, Callable[..., Any]] = {
    "open": _os_open,
    "write": _on_descriptor(_write),
    "close": _on_descriptor(_close),
    "ftruncate": _on_descriptor(lambda file, call, length: _change_in_place(file, lambda: call(length))),
    "truncate": _truncate,
    "mkdir": _mkdir,
    **dict.fromkeys(("remove", "unlink"), _remover(folder=False)),
    "rmdir": _remover(folder=True),
    **dict.fromkeys(("rename", "replace"), _rename),
    **dict.fromkeys(("link", "symlink"), _link),
}
_WHILE_CATCHING_UP: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("stat", "access", "listxattr", "getxattr"), _reader(follow=True)),
    **dict.fromkeys(("lstat", "readlink"), _reader(follow=False)),
    "listdir": _listdir,
    "scandir": _scandir,
}
_WHILE_CATCHING_UP.update(dict.fromkeys(("chmod", "chown", "utime", "setxattr"), _set_attributes))


def install(imitating: Callable[[Any, Any, str], Any]) -> None:
    """Wrap the functions. `imitating(original, wrapper, module)` makes a wrapper pass for a built-in function."""
    from torchward.storage import syscalls

    hooks = _WRITERS | (_WHILE_CATCHING_UP if state.overlay else {})
    hooked = [(os, name, hook) for name, hook in hooks.items() if hasattr(os, name)]
    hooked += [(shutil, "rmtree", _remover(folder=True, whole_tree=True)), (syscalls, "exchange", _exchange)]
    wrappers = {}
    for module, name, hook in hooked:
        original = getattr(module, name)
        wrapper = _wrapper(original, hook, name in _WHILE_CATCHING_UP)
        vars(wrapper).update(getattr(original, "__dict__", {}))
        wrappers[id(original)] = wrapper = imitating(original, wrapper, module.__name__)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supported:
                supported.add(wrapper)
    # These hold on to the functions: pathlib's accessor in Python 3.10, and its globber since 3.13.
    holders = getattr(sys.modules[Path.__module__], "_NormalAccessor", None)
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    for holder in filter(None, (os, shutil, syscalls, holders, globber)):
        for name, value in list(vars(holder).items()):
            if (wrapper := wrappers.get(id(value.__func__ if type(value) is staticmethod else value))) is not None:
                setattr(holder, name, wrapper)


def _wrapper(original: Any, hook: Callable[..., Any], only_while_catching_up: bool) -> Any:
    # Globals are gone when the interpreter shuts down, and finalizers still use files.
    is_finalizing, thread, shared = sys.is_finalizing, unguarded, state

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if (only_while_catching_up and shared.overlay is None) or thread.depth or is_finalizing():
            return original(*arguments, **options)
        return hook(original, *arguments, **options)

    return wrapper
