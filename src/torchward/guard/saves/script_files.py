"""Files that a script opens and overwrites by itself, as in `with open(path, "wb") as f: pickle.dump(state, f)`.

The script writes to the real path, so `tail -f`, locks and memory maps work as ever. The old contents are backed up
until a clean close, and `guard.recovery` puts them back after a failure or a kill.
"""

import io
import os
import re
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.findings.debug import debug
from torchward.guard import open_hook, recovery
from torchward.guard.safety import contained
from torchward.guard.saves import faults
from torchward.guard.saves.guarded_file import NETWORK_BUFFER, PROTECTS, GuardedFile, unsettled
from torchward.record.save_report import SaveReport
from torchward.storage import journal, syscalls
from torchward.storage.failure import NO_SPACE
from torchward.storage.files import backup
from torchward.storage.files.target import Target, find_target
from torchward.storage.full_disk.fallbacks import folder_holding
from torchward.storage.journal import JournalEntry
from torchward.storage.save import warn_of_overwrite

_ARCHIVERS = frozenset({"zipfile", "tarfile", "gzip", "bz2", "lzma"})  # They close the file that they open.
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_MOST_BACKUPS = 32  # Each holds a descriptor. A script with more files open is writing shards of data.
_REPEATING = "repeating"  # A value of `guard_new_files`: what is at the path is left from the first try.

_LARGEST_SAMPLE = 1 << 20
_MOST_SAMPLES = 50  # Of one folder and suffix.
_CHECKPOINT_WORDS = re.compile("ckpt|checkpoint|model|weights|optim|state|best|last", re.IGNORECASE)
_overwritten: defaultdict[tuple[str, str], set[str]] = defaultdict(set)


def open_guarded(open: Any, file: Any, mode: str, buffering: int, *text: Any) -> Any:
    """Return the file object that `open` would, on a guarded raw file. Return None to leave the call to `open`.

    `text` is the encoding, errors and newline arguments.
    """
    open(os.devnull, mode, buffering, *text).close()  # Bad arguments must raise before the file is touched.
    protection = None
    with contained(PROTECTS), suppress(OSError):
        protection = _protect(os.fsdecode(file), is_text="b" not in mode)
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
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    raw.by_library = next((name for name in callers if "torchward" not in name), "") in _ARCHIVERS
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


def _protect(path: str, *, is_text: bool) -> tuple[Target, JournalEntry | None] | None:
    target = find_target(path)
    earlier = unsettled.get(target.path)
    if inherited := (earlier and earlier.give_way()) or recovery.take_postponed(target.path):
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
    if journal.open_entries() >= _MOST_BACKUPS or _is_one_of_many_samples(target.path, target.old.st_size):
        debug("%s gets no backup: it is one of many files that are being overwritten", path)
        return None
    kind, out_of_sight = backup.SERIALIZER_BACKUP, False
    if open_hook.thread.files is None:
        is_archive = path.endswith(_ARCHIVE_SUFFIXES) and not path.endswith((".pth.tar", ".pt.tar"))
        process: Any = sys.modules.get("multiprocessing.process")
        kind = backup.WORKER_BACKUP if process and process.current_process().daemon else backup.BACKUP
        out_of_sight = is_text or is_archive
    old = open_hook.open_old(target.path)
    is_locked = open_hook.is_locked(old)
    if not is_locked:  # An open file rules out a backup by rename.
        open_hook.close_old(old)
    try:
        entry = backup.make(target, kind, out_of_sight=out_of_sight, opened=old if is_locked else None)
    finally:
        if is_locked:
            open_hook.close_old(old)
    debug("%s is about to be overwritten; its backup is %s", path, entry and entry.write.copy)
    if entry is None and (is_locked or not recovery.is_plain_text(target.path)):
        warn_of_overwrite(path, SaveReport(path))
    return target, entry


def _is_one_of_many_samples(path: str, size: int) -> bool:
    """Whether a script is rewriting a cache of small files, where backups would cost many times the writes."""
    folder, name = os.path.split(path)
    if size > _LARGEST_SAMPLE or _CHECKPOINT_WORDS.search(name):
        return False
    names = _overwritten[folder, os.path.splitext(name)[1]]
    if len(names) < _MOST_SAMPLES:
        names.add(name)
    return name not in names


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
