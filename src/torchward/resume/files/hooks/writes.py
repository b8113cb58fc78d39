"""Opening a file, and writing to it."""

import errno
import functools
import io
import os
import stat
import sys
import threading
import time
from _io import open as builtin_open
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torchward.resume.files import open_files, posix, scope
from torchward.resume.files.hooks.state import (
    call_at,
    changing,
    is_scratch,
    job_path,
    kind_of,
    readable,
    state,
    writing,
)
from torchward.resume.files.open_files import OpenFile
from torchward.resume.files.overlay import CatchUpPhase, os_error
from torchward.resume.files.scope import unguarded

_MODES = {"r": 0, "w": os.O_CREAT | os.O_TRUNC, "a": os.O_CREAT | os.O_APPEND, "x": os.O_CREAT | os.O_EXCL}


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
        if (location := readable(file, follow=True, see_hidden=True)) is file:
            return None
        opened = call_at(builtin_open, file, location, mode, *arguments)
        _raw(opened).name = os.fspath(file)
        return opened
    letters = [flags for letter, flags in _MODES.items() if letter in mode]
    if len(letters) != 1 or (path := job_path(file, follow=True)) is None:
        return None

    def open_at(location: str | None) -> tuple[Any, int]:
        if location is None:
            opened = io.open(file, mode, *arguments)  # noqa: SIM115, UP020
        else:
            opened = call_at(builtin_open, file, location, mode, *arguments)
            _raw(opened).name = os.fspath(file)
        return opened, io.FileIO.fileno(_raw(opened))

    flags = letters[0] | (os.O_RDWR if "+" in mode else os.O_WRONLY)
    opened, tracked = _open_for_writing(path, file, flags, open_at, is_text="b" not in mode)
    if tracked is not None:
        _watch(opened, tracked)
    return opened


def is_held_back(path: str) -> bool:
    """Whether a C library that wrote to `path` now would change a file that has to stay as it is."""
    absolute = job_path(path, follow=True)
    with unguarded:
        overlay = state.overlay
        return bool(absolute and overlay and os.path.isfile(absolute) and not overlay.is_disposable(absolute))


def _raw(file: Any) -> Any:
    return getattr(buffer := getattr(file, "buffer", file), "raw", buffer)


def os_open(original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    is_unnamed = flags & posix.O_DIRECTORY  # `O_TMPFILE` includes this flag.
    if is_unnamed or not flags & (posix.O_ACCMODE | os.O_CREAT):
        location = path if dir_fd is not None else readable(path, follow=True, see_hidden=True)
        return call_at(original, path, location, flags, mode, dir_fd=dir_fd)
    if (absolute := job_path(path, dir_fd, follow=True)) is None or is_scratch(absolute):
        return original(path, flags, mode, dir_fd=dir_fd)

    def open_at(location: str | None) -> tuple[int, int]:
        fd = call_at(original, path, location or path, flags, mode, dir_fd=dir_fd)
        return fd, fd

    return _open_for_writing(absolute, path, flags, open_at, is_text=False)[0]


def _open_for_writing(
    path: str, shown: Any, flags: int, open_at: Callable[[str | None], tuple[Any, int]], *, is_text: bool
) -> tuple[Any, OpenFile | None]:
    with writing() as overlay:
        if overlay and flags & os.O_CREAT:
            path = overlay.earlier_name(path)
        if (kind := kind_of(path)) == stat.S_IFDIR:
            raise os_error(errno.EEXIST if flags & os.O_EXCL else errno.EISDIR, os.fspath(shown))
        if kind not in (None, stat.S_IFREG, stat.S_IFLNK):  # A pipe or a device.
            return open_at(None)[0], None
        location = None
        if overlay:
            if flags & os.O_CREAT and (kind is None or (flags & os.O_EXCL and path in overlay.creatable)):
                location = call_at(overlay.create, shown, path)
            elif flags & os.O_CREAT and flags & os.O_EXCL:
                raise os_error(errno.EEXIST, os.fspath(shown))
            else:
                location = call_at(overlay.writable, shown, path, keep_contents=not flags & os.O_TRUNC)
        if flags & os.O_RDWR:
            state.mappable[location or path] = path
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
        return write(data) if is_finalizing() else write_to(tracked, write, data)

    def watched_truncate(size: int | None = None) -> Any:
        return truncate(size) if is_finalizing() else change_in_place(tracked, lambda: truncate(size))

    def watched_close() -> None:
        for name in ("write", "truncate", "close"):
            vars(raw).pop(name, None)
        close() if is_finalizing() else close_file(tracked, close)

    raw.write, raw.truncate, raw.close = watched_write, watched_truncate, watched_close
    tracked.set_object(file)


def _is_tracked(file: OpenFile) -> bool:
    return open_files.by_descriptor.get(file.fd) is file and not unguarded.depth


def write_to(file: OpenFile, write: Callable[[Any], Any], data: Any) -> Any:
    if not _is_tracked(file):
        return write(data)
    if state.overlay is None:
        state.last_write[threading.get_ident()] = time.monotonic()
        return _write_and_record(file, write, data)
    with writing():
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


def change_in_place(file: OpenFile, change: Callable[[], Any]) -> Any:
    if not _is_tracked(file):
        return change()
    with writing():
        follow_phase(file)
        with nullcontext() if file.is_changing else changing([file.path]):
            return change()


def close_file(file: OpenFile, close: Callable[[], object]) -> None:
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
        state.mappable[location] = file.path
        file.point_at(location)
        file.phase, file.is_changing = overlay.phase, False


def on_descriptor(handle: Callable[..., Any]) -> Callable[..., Any]:
    def hook(original: Any, fd: int, *arguments: Any) -> Any:
        if (file := open_files.by_descriptor.get(fd)) is None or not file.is_open():
            return original(fd, *arguments)
        return handle(file, functools.partial(original, fd), *arguments)

    return hook


def truncate_path(original: Any, path: Any, length: int) -> Any:
    if isinstance(path, int):
        return os.ftruncate(path, length)
    if (absolute := job_path(path, follow=True)) is None:
        return original(path, length)
    with writing() as overlay, changing([absolute]):
        return original(call_at(overlay.writable, path, absolute) if overlay else path, length)
