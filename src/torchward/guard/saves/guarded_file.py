"""The raw file under a script's own file object, while that overwrites a checkpoint. See `script_files`."""

import atexit
import io
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.guard import open_hook, recovery
from torchward.guard.safety import contained
from torchward.guard.saves import faults
from torchward.host.disks.file_systems import file_system_of
from torchward.record.messages import notice
from torchward.record.save_report import SaveReport
from torchward.storage import places, syscalls
from torchward.storage.failure import WriteError
from torchward.storage.files import backup
from torchward.storage.files.commit import copy_file
from torchward.storage.files.target import Target, find_target
from torchward.storage.full_disk import rescue
from torchward.storage.full_disk.fallbacks import SaveSteps, folder_holding, recover_from
from torchward.storage.journal import JournalEntry
from torchward.storage.save import warn_of_overwrite
from torchward.storage.sync import sync_file, write_all

PROTECTS = "files that the script opens itself"
# numpy, shutil and torch ask for the descriptor in these. Without one they use `write`, which survives a full disk.
_DESCRIPTOR_PROBES = ("isfileobj", "_fastcopy_", "_should_read_directly")
NETWORK_BUFFER = 8 << 20

unsettled: "weakref.WeakValueDictionary[str, GuardedFile]" = weakref.WeakValueDictionary()


class GuardedFile(io.FileIO):
    """A raw file whose writes spill and wait on a full disk, and whose close decides the fate of its backup."""

    outer: Callable[[], Any] = staticmethod(lambda: None)
    by_library = False
    _settled = True

    def guard(self, target: Target, entry: JournalEntry | None, *, is_text: bool) -> None:
        self._target, self._entry, self._is_text, self._pid = target, entry, is_text, os.getpid()
        self._report = SaveReport(target.path)
        self._in_folder = folder_holding(target.path) is not None
        self._handling, self._thread = id(sys.exc_info()[1]), threading.get_ident()
        self._serializer = open_hook.thread.files
        self._failed = self._close_failed = False
        self._begun = self._completed = 0  # Calls of serializers that were handed this file.
        self.syncs_each_write = file_system_of(target.path).reports_late
        self._error: WriteError | None = None
        self._rescue: tuple[str, int, int] | None = None  # The folder, its room, and the real file's descriptor.
        self._may_be_a_log = entry is not None and self._serializer is None and recovery.is_plain_text(entry.write.copy)
        self._settled = False
        unsettled[target.path] = self
        if self._serializer is not None:
            self._serializer.append(self)

    def join_serializer(self, write: Callable[[Any], Any], file: Any) -> Any:
        """Run a serializer that was handed this file."""
        if self._settled or self._serializer is not None:
            return write(file)
        self._serializer, self._may_be_a_log = open_hook.thread.files, False
        self._begun += 1
        self._note_new_attempt()
        try:
            result = write(file)
            file.flush()
            self._end_rescue()
            self._completed += 1
        except BaseException:
            with suppress(OSError, ValueError):
                file.flush()  # Whatever is written after this is the script's answer to the failure.
            self._failed = True
            with suppress(OSError):
                self._end_rescue(complete=False)
            raise
        finally:
            self._serializer = None
        return result

    def fileno(self) -> int:
        if not self._settled:
            if sys._getframe(1).f_code.co_name.startswith(_DESCRIPTOR_PROBES):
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
        if self._serializer is None and self._error is None:
            self._note_new_attempt()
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

    def truncate(self, size: int | None = None, /) -> int:
        size = super().truncate(size)
        if size == 0 and not self._settled and self._rescue is None:  # The script starts again.
            self._note_new_attempt()
        return size

    def _note_new_attempt(self) -> None:
        """The script has handled a failure and goes on with this file, so what it leaves there is what it wants."""
        if self._failed:
            self._failed, self._error = False, None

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
        except OSError as error:  # What the page cache shows of the file may not be on the disk.
            self._failed = self._close_failed = True
            self._error = self._error or WriteError.of(error).with_traceback(None)
            raise
        finally:
            with suppress(OSError):
                super().close()
            with contained(PROTECTS):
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
            with contained(PROTECTS):
                self._settle(interrupted or self._serializer is not None)

    def release_if_flushed(self) -> None:
        """The process is about to end on purpose, without flushing anything."""
        if self._pid == os.getpid() and not (self._settled or self._failed or self._serializer is not None):
            outer = self.outer()
            with suppress(OSError, ValueError):
                if isinstance(outer, io.BufferedIOBase) and outer.tell() == self.tell():
                    self._stop_guarding()

    def _flush(self) -> int:
        with suppress(OSError, ValueError, RuntimeError):
            (self.outer() or self).flush()
            return self.tell()
        return 0

    def _write_rest(self) -> None:
        if not self.syncs_each_write or self._rescue is not None:
            while self._rest:
                self._rest = self._rest[super().write(self._rest) :]
            return
        start = self.tell()
        try:
            write_all(self._fd(), self._rest)
            sync_file(self._fd())
        except OSError:
            self.seek(start)
            with suppress(OSError):
                sync_file(self._fd())  # Collects the error, which would otherwise come again at the next write.
            raise
        self._rest = memoryview(b"")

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
        if self._in_folder or not (self.by_library or getattr(self._serializer, "rescue", False)):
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
        if complete and not self._failed and not self._lacks_records(folder):
            with suppress(OSError):
                self._error.needed, self._error.rescued = size, rescue.keep(folder, self._target.path)
        rescue.discard(folder)
        self._failed = True
        raise OSError(self._error.code, self._error.strerror)

    def _lacks_records(self, folder: str) -> bool:
        """A script that dumps several objects into one file stops at the first error."""
        copy = os.path.join(folder, os.path.basename(self._target.path))
        return self._entry is not None and recovery.has_fewer_records(copy, self._entry.write.copy)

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
            by_serializer = self._begun or self._serializer is not None or self.by_library
            if (
                self._completed and self._error is None and not interrupted
            ):  # It skipped a record that it could not save.
                self._failed = False
            if self._close_failed or (self._failed and by_serializer):
                said = recovery.settle(entry, "lost" if self._close_failed else "failed")
            elif interrupted and by_serializer and not self.by_library:
                said = recovery.settle(entry)
            elif self._failed or interrupted:  # The script may still mend it, as a resumed download does.
                unfinished_archive = interrupted and self.by_library and _is_leaving_a_with_block()
                recovery.postpone(entry, sys.exc_info()[1] if unfinished_archive else None)
                said = f"The previous contents of {path} are put back if it is still cut short when the job ends."
                said = said if self._error is not None else None
            else:
                backup.drop(entry)
        elif self._failed and self._target.old is None and not self._in_folder:
            syscalls.unlink(path)  # No restart should find a cut checkpoint.
        if self._in_folder:
            return
        held_data = self._target.old is not None and self._target.old.st_size
        if self._failed and self._error is not None and self._entry is None and held_data:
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


def _is_leaving_a_with_block() -> bool:
    return any(frame.f_code.co_name == "__exit__" for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


@atexit.register
def _settle_unclosed_files() -> None:
    for file in list(unsettled.values()):
        file.settle_unclosed(interrupted=hasattr(sys, "last_value"))  # Set by an uncaught exception.
    for sentence in recovery.settle_postponed():
        notice(sentence)


def _exit(status: int, *, original: Any = os._exit) -> Any:
    """`multiprocessing` ends its children with `os._exit`, which must not be taken for a kill."""
    try:
        for file in list(unsettled.values()) if status == 0 else ():
            file.release_if_flushed()
    finally:
        original(status)


os._exit = _exit
