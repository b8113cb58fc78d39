"""Files that a script opens and overwrites by itself, as in `with open(path, "wb") as f: pickle.dump(state, f)`.

The script writes to the real path, so `tail -f`, locks and memory maps work as ever. The old contents are backed up
until a clean close, and `guard.recovery` puts them back after a failure or a kill.
"""

import atexit
import io
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.findings.debug import debug
from torchward.guard import open_hook, recovery
from torchward.guard.safety import contained
from torchward.guard.saves import faults
from torchward.record.messages import notice
from torchward.record.save_report import SaveReport
from torchward.storage import backup, places, syscalls
from torchward.storage.commit import copy_file
from torchward.storage.failure import NO_SPACE, WriteError
from torchward.storage.full_disk import rescue
from torchward.storage.full_disk.fallbacks import SaveSteps, folder_holding, recover_from
from torchward.storage.journal import JournalEntry
from torchward.storage.save import warn_of_overwrite
from torchward.storage.sync import sync_file, write_all
from torchward.storage.target import Target, find_target

_PROTECTS = "files that the script opens itself"
_REPEATING = "repeating"  # A value of `guard_new_files`: what is at the path is left from the first try.

_unsettled: "weakref.WeakValueDictionary[str, _GuardedFile]" = weakref.WeakValueDictionary()


def open_guarded(open: Any, file: Any, mode: str, buffering: int, *text: Any) -> Any:
    """Return the file object that `open` would, on a guarded raw file. Return None to leave the call to `open`.

    `text` is the encoding, errors and newline arguments.
    """
    open(os.devnull, mode, buffering, *text).close()  # Bad arguments must raise before the file is touched.
    protection = None
    with contained(_PROTECTS), suppress(OSError):
        protection = _protect(os.fsdecode(file))
    if protection is None:
        return None
    target, entry = protection
    try:
        raw = _GuardedFile(os.fspath(file), "w+" if "+" in mode else "w")
    except BaseException:
        if entry is not None:
            recovery.settle(entry)
        raise
    raw.guard(target, entry, is_text="b" not in mode)
    raw.by_zipfile = sys._getframe(2).f_globals.get("__name__") == "zipfile"
    if buffering == 0:
        return raw
    size = buffering if buffering > 1 else max(raw._blksize, io.DEFAULT_BUFFER_SIZE)  # type: ignore[attr-defined]
    outer: Any = io.BufferedRandom(raw, size) if "+" in mode else io.BufferedWriter(raw, size)
    if "b" not in mode:
        outer = io.TextIOWrapper(outer, text[0], text[1], text[2], buffering == 1)
        outer.mode = mode
    raw.outer = weakref.ref(outer)
    return outer


def _protect(path: str) -> tuple[Target, JournalEntry | None] | None:
    earlier = _unsettled.get(find_target(path).path)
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
    with contained(_PROTECTS), suppress(OSError, ValueError):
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
    raw = _GuardedFile(fd, "w", closefd=False)
    raw.guard(find_target(file.name), None, is_text=False)
    try:
        with io.BufferedWriter(raw) as second:
            return raw.join_serializer(write, second)
    finally:
        file.seek(0, os.SEEK_END)


class _GuardedFile(io.FileIO):
    """A raw file whose writes spill and wait on a full disk, and whose close decides the fate of its backup."""

    outer: Callable[[], Any] = staticmethod(lambda: None)
    by_zipfile = False
    _settled = True

    def guard(self, target: Target, entry: JournalEntry | None, *, is_text: bool) -> None:
        self._target, self._entry, self._is_text, self._pid = target, entry, is_text, os.getpid()
        self._report = SaveReport(target.path)
        self._in_folder = folder_holding(target.path) is not None
        self._handling, self._thread = id(sys.exc_info()[1]), threading.get_ident()
        self._serializer = open_hook.thread.files
        self._failed = False
        self._error: WriteError | None = None
        self._rescue: tuple[str, int, int] | None = None  # The folder, its room, and the real file's descriptor.
        self._may_be_a_log = entry is not None and self._serializer is None and recovery.is_plain_text(entry.write.copy)
        self._settled = False
        _unsettled[target.path] = self
        if self._serializer is not None:
            self._serializer.append(self)

    def join_serializer(self, write: Callable[[Any], Any], file: Any) -> Any:
        """Run a serializer that was handed this file."""
        if self._settled or self._serializer is not None:
            return write(file)
        self._serializer, self._may_be_a_log = open_hook.thread.files, False
        try:
            result = write(file)
            file.flush()
            self._end_rescue()
        except BaseException:
            self._failed = True
            with suppress(OSError):
                self._end_rescue(complete=False)
            raise
        finally:
            self._serializer = None
        return result

    def fileno(self) -> int:
        if not self._settled:
            if self._serializer is not None:  # numpy and shutil then use `write`, where a full disk can be survived.
                raise io.UnsupportedOperation("fileno")
            if self._may_be_a_log:  # Probably the output of a subprocess.
                self._stop_guarding()
        return super().fileno()

    def write(self, data: Any, /) -> int:
        if not self._settled and self._may_be_a_log:
            self._may_be_a_log = False
            if recovery.looks_like_text(bytes(memoryview(data).cast("B")[:4096])):
                self._stop_guarding()
        if self._settled or self._pid != os.getpid() or self.closed:
            return super().write(data)
        self._rest = memoryview(data).cast("B")
        size = len(self._rest)
        try:
            if self._rescue is not None and self.tell() + size > self._rescue[1]:
                self._end_rescue(complete=False)
            self._write_rest()
        except OSError as error:
            if error.errno not in faults.WRITE_FAULTS:
                raise
            if self._error is not None or not self._survive(WriteError.of(error)):
                self._failed = True
                raise
        finally:
            self._rest = memoryview(b"")
        return size

    def close(self) -> None:
        if self._settled or self._pid != os.getpid():
            super().close()
            return
        raised = sys.exc_info()[1]
        interrupted = raised is not None and id(raised) != self._handling and not _is_clean_exit(raised)
        self._failed |= interrupted and self._serializer is not None
        try:
            self._end_rescue(complete=not interrupted)
            self._sync()
            super().close()
        except OSError as error:  # NFS reports a full disk only now.
            self._failed, self._error = True, self._error or WriteError.of(error)
            raise
        finally:
            with suppress(OSError):
                super().close()
            with contained(_PROTECTS):
                self._settle(interrupted)

    def give_way(self) -> JournalEntry | None:
        """The path is being opened again, and this file's backup must not be put back over that newer write.

        Returns the backup if it is still the last complete copy.
        """
        if self._pid == os.getpid() and not self._settled:
            if self._thread == threading.get_ident() and (self._failed or self._flush()):
                self.settle_unclosed(interrupted=False)
            else:
                entry, self._entry = self._entry, None
                return entry
        return None

    def settle_unclosed(self, *, interrupted: bool) -> None:
        if self._pid == os.getpid() and not self._settled:
            self._flush()
            with suppress(OSError):
                self._end_rescue(complete=False)
            with contained(_PROTECTS):
                self._settle(interrupted or self._serializer is not None)

    def _flush(self) -> int:
        with suppress(OSError, ValueError, RuntimeError):
            (self.outer() or self).flush()
            return self.tell()
        return 0

    def _write_rest(self) -> None:
        while self._rest:
            self._rest = self._rest[super().write(self._rest) :]

    def _survive(self, error: WriteError) -> bool:
        """Finish the current write by the pipeline's fallbacks, or else in a rescue copy."""
        path, copies = self._target.path, []
        steps = SaveSteps(
            path,
            self._target.folder,
            self._write_rest,
            lambda folder: copies.append(self._copy_to(folder)),
            overwrite=self._move_backup_away,
            can_spill=lambda: os.fstat(self._fd()).st_nlink == 1,
            can_rescue=False,
        )
        if not self._in_folder:
            self._report.start()
        try:
            recover_from(error, steps, self._report)
        except WriteError as final:
            self._error, final.__context__ = final.with_traceback(None), None  # A cycle would keep the file open.
            for copy in copies:
                syscalls.rmtree(os.path.dirname(copy), True)
            return self._begin_rescue()
        if self._rest:
            self._continue_in(copies[-1])
        return True

    def _move_backup_away(self) -> bool:
        if (first := self._entry) is None or not backup.is_beside(first):
            return False
        self._entry = backup.copy_elsewhere(first)
        if self._entry is None:
            warn_of_overwrite(self._target.path, self._report)
        backup.drop(first)
        self._write_rest()
        return True

    def _copy_to(self, folder: str) -> str:
        """Copy what has been written, and the rest of the current write, to a file of the same name in `folder`."""
        copy = os.path.join(folder, os.path.basename(self._target.path))
        copy_file(self._target.path, Target(copy, None, template=find_target(self._target.path)), durable=False)
        with io.FileIO(copy, "r+") as file:
            file.seek(self.tell())
            write_all(file.fileno(), self._rest)
        return copy

    def _continue_in(self, copy: str) -> None:
        with io.FileIO(copy, "r+") as file:
            file.seek(self.tell() + len(self._rest))
            os.dup2(file.fileno(), self._fd(), inheritable=False)

    def _begin_rescue(self) -> bool:
        """Let the serializer finish on another disk, where there is a later moment at which to raise the error."""
        if self._in_folder or not (self.by_zipfile or getattr(self._serializer, "rescue", False)):
            return False
        for folder in rescue.new_folders(self._target.path, self.tell() + len(self._rest)):
            try:
                room, copy = places.spare_room(folder) // 2, self._copy_to(folder)
                self._rescue = folder, room, os.dup(self._fd())
                self._continue_in(copy)
                return True
            except OSError:
                rescue.discard(folder)
        return False

    def _end_rescue(self, *, complete: bool = True) -> None:
        """If a rescue copy is being written, return to the real file, and raise the error that was put off."""
        if self._rescue is None or self._error is None:
            return
        (folder, _, real), self._rescue = self._rescue, None
        size = os.fstat(self._fd()).st_size
        os.dup2(real, self._fd(), inheritable=False)
        os.close(real)
        if complete and not self._failed:
            with suppress(OSError):
                self._error.needed, self._error.rescued = size, rescue.keep(folder, self._target.path)
        rescue.discard(folder)
        self._failed = True
        raise OSError(self._error.code, self._error.strerror)

    def _sync(self) -> None:
        """A large file must be on the disk before its backup is deleted."""
        if self._entry is not None and not self._failed and os.fstat(self._fd()).st_size > backup.SYNC_ABOVE_BYTES:
            sync_file(self._fd())

    def _stop_guarding(self) -> None:
        self._settled = True
        if self._entry is not None:
            backup.drop(self._entry)

    def _settle(self, interrupted: bool) -> None:
        self._settled, path, said, entry = True, self._target.path, None, self._entry
        if entry is not None:
            if self._failed or interrupted:
                said = recovery.settle(entry, failed=self._failed, interrupted=interrupted)
            else:
                backup.drop(entry)
        elif self._failed and self._target.old is None and not self._in_folder:
            syscalls.unlink(path)  # No restart should find a cut checkpoint.
        if self._in_folder:
            return
        if self._failed and self._error is not None and self._entry is None and self._target.old is not None:
            said = f"What {path} held before is gone."
        if self._failed and self._error is not None:
            self._error.details += [said] if said else []
            self._report.fail(faults.explain(sys.exc_info()[1] or self._error, self._error, path))
            return
        if said:
            notice(said)
        if self._failed or said:
            self._report.fail(None)
        else:
            rescue.release(path)
            if self._report.started or not self._is_text:
                with self._report, suppress(OSError):
                    self._report.size = os.path.getsize(path)

    def _fd(self) -> int:
        return super().fileno()


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


@atexit.register
def _settle_unclosed_files() -> None:
    for file in list(_unsettled.values()):
        file.settle_unclosed(interrupted=hasattr(sys, "last_value"))  # Set by an uncaught exception.
