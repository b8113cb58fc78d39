"""Files that a script opens and overwrites by itself, as in `with open(path, "wb") as f: pickle.dump(state, f)`.

The script writes to the real path, so `tail -f`, locks and memory maps work as ever. The old contents are backed up
until a clean close, and `guard.recovery` puts them back after a failure or a kill.
"""

import io
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.findings.debug import debug
from torchward.guard import open_hook, recovery
from torchward.guard.safety import contained
from torchward.guard.saves import faults
from torchward.guard.saves.guarded_file import NETWORK_BUFFER, PROTECTS, GuardedFile, unsettled
from torchward.record.save_report import SaveReport
from torchward.storage import backup, syscalls
from torchward.storage.failure import NO_SPACE
from torchward.storage.full_disk.fallbacks import folder_holding
from torchward.storage.journal import JournalEntry
from torchward.storage.save import warn_of_overwrite
from torchward.storage.target import Target, find_target

_REPEATING = "repeating"  # A value of `guard_new_files`: what is at the path is left from the first try.


def open_guarded(open: Any, file: Any, mode: str, buffering: int, *text: Any) -> Any:
    """Return the file object that `open` would, on a guarded raw file. Return None to leave the call to `open`.

    `text` is the encoding, errors and newline arguments.
    """
    open(os.devnull, mode, buffering, *text).close()  # Bad arguments must raise before the file is touched.
    protection = None
    with contained(PROTECTS), suppress(OSError):
        protection = _protect(os.fsdecode(file))
    if protection is None:
        return None
    target, entry = protection
    try:
        raw = GuardedFile(os.fspath(file), "w+" if "+" in mode else "w")
    except BaseException:
        if entry is not None:
            recovery.settle(entry)
        raise
    raw.guard(target, entry, is_text="b" not in mode)
    raw.by_zipfile = sys._getframe(2).f_globals.get("__name__") == "zipfile"
    if buffering == 0:
        return raw
    usual = max(raw._blksize, io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
    size = buffering if buffering > 1 else NETWORK_BUFFER if raw.syncs_each_write else usual
    outer: Any = io.BufferedRandom(raw, size) if "+" in mode else io.BufferedWriter(raw, size)
    if "b" not in mode:
        outer = io.TextIOWrapper(outer, text[0], text[1], text[2], buffering == 1)
        outer.mode = mode
    raw.outer = weakref.ref(outer)
    return outer


def _protect(path: str) -> tuple[Target, JournalEntry | None] | None:
    earlier = unsettled.get(find_target(path).path)
    if earlier is not None and (inherited := earlier.give_way()) is not None:
        return find_target(path), inherited
    if (folder := folder_holding(path)) is not None:
        folder.before_write(path)
    target = find_target(path)
    if target.is_special or (target.old is not None and not os.access(target.path, os.W_OK)):
        return None
    if open_hook.thread.guard_new_files == _REPEATING:
        return Target(target.path, None), None
    if folder is not None or target.old is None or not target.old.st_size:
        return (target, None) if folder is not None else None
    entry = backup.make(target, backup.BACKUP if open_hook.thread.files is None else backup.SERIALIZER_BACKUP)
    debug("%s is about to be overwritten; its backup is %s", path, entry and entry.write.copy)
    if entry is None and not recovery.is_plain_text(target.path):
        warn_of_overwrite(path, SaveReport(path))
    return target, entry


def is_full_disk(error: BaseException, file: Any) -> bool:
    """Whether a serializer failed for lack of space, in a way that calling it again could cure."""
    with contained(PROTECTS), suppress(OSError, ValueError):
        if isinstance(file, io.BufferedWriter) and not (
            isinstance(file.name, str)
            and "a" not in file.mode
            and os.path.samestat(os.stat(file.name), os.fstat(file.fileno()))
        ):
            return False
        # numpy's `tofile` loses the errno.
        return faults.errno_under(error) in NO_SPACE or (type(error) is OSError and " requested and " in str(error))
    return False


def repeat(write: Callable[[Any], Any], file: Any) -> Any:
    """Call a serializer again, this time with a guarded file. New files are not guarded at first, to keep them fast."""
    thread: Any = open_hook.thread
    if not isinstance(file, io.BufferedWriter):
        before, thread.guard_new_files = thread.guard_new_files, _REPEATING
        try:
            return write(file)
        finally:
            thread.guard_new_files = before
    fd = file.fileno()
    with io.FileIO(os.dup(fd), "w") as real, io.FileIO(os.devnull, "w") as null:
        os.dup2(null.fileno(), fd, inheritable=False)
        file.flush()  # Discards what the first try left in the buffer.
        os.dup2(real.fileno(), fd, inheritable=False)
    syscalls.ftruncate(fd, 0)
    os.lseek(fd, 0, os.SEEK_SET)
    raw = GuardedFile(fd, "w", closefd=False)
    raw.guard(find_target(file.name), None, is_text=False)
    try:
        with io.BufferedWriter(raw, NETWORK_BUFFER) as second:
            return raw.join_serializer(write, second)
    finally:
        file.seek(0, os.SEEK_END)
