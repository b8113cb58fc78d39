"""Saving a folder of files, from one or many ranks, so that it is complete or unchanged whatever happens.

A save is *staged* where possible: its files go to a hidden folder, which then takes the target's place in one rename.
Where other code must see the files at their real paths, they are written *in place*, and each old file is kept until
the end. `recovery` describes the record from which either kind is finished or undone after a kill.
"""

import errno
import glob
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torchward.findings.debug import debug
from torchward.host.disks.mounts import is_within, nearest_existing, real_path
from torchward.host.disks.writers import writing
from torchward.storage import buckets, journal, places, syscalls, tempfiles
from torchward.storage.failure import WriteError
from torchward.storage.folders import copy_to, files_under, link_or_copy, make_folder, move_file, recovery
from torchward.storage.folders.recovery import WorkFolder
from torchward.storage.folders.rescue import FolderRescue
from torchward.storage.folders.swap import copy_permissions, swap
from torchward.storage.full_disk import fallbacks, rescue, spill
from torchward.storage.full_disk.fallbacks import SaveObserver, SaveSteps, persist
from torchward.storage.save import warn_of_overwrite
from torchward.storage.sync import sync_folder, sync_tree

T = TypeVar("T")


class AllGather(Protocol):
    def __call__(self, value: T, /) -> list[T]:
        """Return the value of every rank that takes part in the save, in the order of their ranks."""


def alone(value: T) -> list[T]:
    return [value]


class OtherRankError(OSError):
    """The save was undone, because another rank could not write its part."""


@dataclass(frozen=True)
class RankStatus:
    """How one rank's writing ended. With `code`, some files did not fit. With `failed`, it has left the save."""

    target: str = ""
    work: str = ""
    staged: tuple[str, ...] = ()
    code: int | None = None
    failed: bool = False


class FolderTransaction:
    """One rank's part in the save of a folder. Write the files under `folder`, then call `commit` or `abort`.

    It is the `fallbacks.FolderSave` that the file pipeline consults.

    Attributes:
        path: The real path of the target.
        folder: Where the files are to be written. It equals `path` unless `is_staged`.
        error: The failure of the first file that fitted only on the rescue disk. `commit` will raise it.
        size: Estimates the bytes of the whole save.
        superseded: Old files, beyond those of the same names, that may be moved away to make room.
    """

    def __init__(
        self,
        path: str,
        observer: SaveObserver,
        *,
        staged: bool,
        dedicated: bool,
        may_swap: bool = True,
        strict: bool = False,
        home: str | None = None,
    ) -> None:
        """Begin the save. If no disk takes its record, it goes on in place without one.

        Args:
            path: The folder to create or replace.
            observer: Hears of warnings.
            staged: Whether the files may be written somewhere else first.
            dedicated: Whether the folder exists for this checkpoint, so that it may be swapped or set aside whole.
            may_swap: False where other processes may be saving to the same folder on their own.
            strict: For torchward's own checkpoints. The folder holds only the new files afterwards, the old ones are
                never given up without a copy, and a failed save leaves nothing.
            home: Where to put the hidden work folder, if not beside the target.
        """
        self.path = self.folder = real_path(path)
        self.error: WriteError | None = None
        self.size: Callable[[], int] = lambda: 0
        self.superseded: list[str] = []
        self.is_open = True
        self._given, self._observer, self.dedicated = os.path.abspath(path), observer, dedicated
        self._may_swap, self._strict = may_swap, strict
        self._thread = threading.get_ident()
        self._written: set[str] = set()
        self._mirrored: set[str] = set()
        self._rescue = FolderRescue(self.path)
        self._is_marked = self._is_committed = False
        self._cleanup = ExitStack()
        self._cleanup.callback(self._rescue.close)
        self._entry: journal.JournalEntry | None = None
        self._work = WorkFolder(tempfiles.temporary_path(self.path), self.path)
        try:
            self._begin(home and real_path(home), staged)
        except BaseException:
            self._close()
            raise

    @property
    def is_staged(self) -> bool:
        return self.folder != self.path

    @property
    def home(self) -> str:
        """The folder that holds the record of this save."""
        return os.path.dirname(self._work.path)

    @contextmanager
    def receiving_files(self) -> Iterator[None]:
        """Make the files that this thread saves under `folder` a part of the transaction."""
        outer, fallbacks.this_thread.folder = fallbacks.this_thread.folder, self
        try:
            yield
        finally:
            fallbacks.this_thread.folder = outer

    def locate(self, path: str) -> str:
        """Return where to write `path`, which is the target or a path inside it."""
        name = self._name_under(path, self.path, self._given) if self.is_open and self.is_staged else None
        return path if name is None or self.covers(path) else os.path.normpath(os.path.join(self.folder, name))

    def real_path(self, path: str) -> str:
        """The inverse of `locate`."""
        return path if (name := self._name_of(path)) is None else self._work.in_target(name)

    def covers(self, path: str) -> bool:
        return self.is_open and self._name_of(path) is not None

    def make(self) -> None:
        """Create the target of a save in place, which on a full disk can need a spill or a wait of its own."""
        parent, name = os.path.split(self.folder)
        steps = SaveSteps(
            self.folder, parent, lambda: make_folder(self.folder), lambda to: syscalls.mkdir(os.path.join(to, name))
        )
        with suppress(OSError):  # The library is about to meet the same error, and to raise it in its own way.
            persist(steps, self._observer)

    def before_write(self, path: str) -> None:
        """In place, move the old file into the work folder."""
        name, work = self._name_of(path), self._work
        if self.is_staged or name is None:
            return
        if not self._is_marked and os.path.isdir(self.path):
            self._is_marked = True
            self._cleanup.enter_context(writing(self.path))
        is_first, exists = name not in self._written, os.path.lexists(path)
        self._written.add(name)
        if self._entry is None:
            return
        try:
            if threading.get_ident() != self._thread:
                work.mark("threads")
            if not is_first:
                for kind in ("added", "replaced"):
                    if work.has(kind, name):
                        work.mark(kind, name)
            elif work.is_claimed_by_others(name):
                work.mark("shared", name)
            elif not exists:
                work.mark("added", name)
            elif spill.copy_behind(path) or (_is_plain_file(path) and os.access(path, os.W_OK)):
                if not work.has("old", name):
                    move_file(path, work.marker("old", name), keep_source=True)
                work.mark("replaced", name)
                with suppress(FileNotFoundError):
                    syscalls.unlink(path)
        except OSError as error:
            debug("the save of %s cannot be undone: %s", path, error)
        with suppress(OSError):
            if is_first:
                work.mark_replaced_for_others(name)

    @contextmanager
    def tracking_removal(self, paths: Iterable[str]) -> Iterator[None]:
        """Let the block delete or overwrite these old files, without losing them before the commit.

        In a staging folder, an empty file stands for each.
        """
        work, names = self._work, set(filter(None, map(self._name_of, paths)))
        for name in sorted(names):
            try:
                if self.is_staged:
                    syscalls.close(syscalls.open(os.path.join(self.folder, name), os.O_CREAT | os.O_EXCL, 0o666))
                    self._mirrored.add(name)
                elif self._entry is not None:
                    link_or_copy(work.in_target(name), work.marker("old", name))
            except OSError as error:
                debug("the removal of %s cannot be tracked: %s", name, error)
        try:
            yield
        finally:
            for name in sorted(names & self._mirrored) if self.is_open else ():
                if not os.path.lexists(path := os.path.join(self.folder, name)):
                    work.mark("removed", name)
                elif os.path.getsize(path) == 0:
                    syscalls.unlink(path)
            self._mirrored -= names

    def make_room(self, path: str, needed: int | None) -> bool:
        """Move the old files that this save replaces to another disk, or delete them if there is none."""
        old = self._old_files(path)
        size = _size_of(old.values())
        room = size + shutil.disk_usage(nearest_existing(self.path)).free
        written = _size_of(filter(_is_plain_file, self._new_files().values()))
        if (needed or 0) > room:
            return False
        if not old:  # Give up the blocks of the links too.
            links = list(filter(self._work.links_to_copy, self._work.marked("moved")))
            for name in links:
                syscalls.unlink(self._work.in_target(name))
            return bool(links)
        for place in places.with_room(places.for_safety(), recovery.COPIES, size, not_beside=self.path):
            try:
                for name, source in old.items():
                    self._move_away(name, source, self._work.safety_copy(name, place))
            except OSError as error:
                debug("the old files of %s could not be moved to %s: %s", self.path, place, error)
                return False
            return True
        tensors = glob.glob(os.path.join(glob.escape(self.path), "*"))
        later = {file for file in tensors if file.endswith(recovery.TENSOR_SUFFIXES)}.difference(old.values())
        if self._strict or self.size() > room + written + _size_of(filter(_is_plain_file, later)):
            return False
        warn_of_overwrite(self.path, self._observer)
        for source in old.values():
            syscalls.unlink(source)
        return True

    def overflow_folder(self, error: WriteError) -> str | None:
        try:
            folder = self._rescue.new_overflow_folder(error.needed or 0, self._total_size(error.needed or 0))
        except OSError as second:
            debug("no rescue copy of %s: %s", self.path, second)
            return None
        self.error = self.error or error
        return folder

    def commit(self, all_gather: AllGather = alone) -> None:
        """Make the save visible, once every rank has called this.

        Raises:
            WriteError: This rank's files did not fit or could not be published. It names the rescue copy, if any.
            OtherRankError: The same happened to another rank.
        """
        try:
            if self.error is None:
                self._seal()
        except OSError as error:
            all_gather(RankStatus(failed=True))
            raise WriteError.of(error) from None
        staged = tuple(files_under(self._work.staging))
        statuses = all_gather(RankStatus(self.path, self._work.path, staged, self.error.code if self.error else None))
        if any(status.failed for status in statuses):
            raise OtherRankError(f"{self.path} was not saved, because another rank failed")
        codes = [status.code for status in statuses]
        if any(codes):
            self._write_rescue_copy(all_gather)
        else:
            team = (each for each in statuses if each.target == self.path and os.path.isdir(each.work))
            try:
                if (first := next(team, None)) is None or first.work == self._work.path or self._entry is None:
                    self._publish(list(team) if self._entry else [])
            except OSError as error:
                self.error = WriteError.of(error)
            codes = all_gather(self.error.code if self.error else None)
        if code := next(filter(None, codes), None):
            raise self.error or OtherRankError(code, f"{os.strerror(code)} on another rank", self.path)
        self._is_committed = True
        rescue.release(self.path)
        self._close()

    def abort(self, *, others_may_write: bool = False) -> None:
        """Undo the save. A new folder that holds files is set aside. Does nothing once the save has ended.

        While `others_may_write`, what was written in place is left for them or for `run` to undo.
        """
        if not self.is_open:
            return
        work, messages = self._work, []
        try:
            for path in filter(self._rescue.is_overflow_link, (*self._new_files().values(), self.path)):
                syscalls.unlink(path)
            if not (self._is_committed or work.is_committed()):
                if self.is_staged and not self._strict and files_under(self.folder) and not os.path.lexists(self.path):
                    messages.append(work.set_aside(self.folder))
                if others_may_write and not self.is_staged:
                    self._close(settled=False)
                    return
                work.discard_new_files(keep_new_folder=not self._strict)
                messages.append(work.undo() or "")
            else:
                self._is_committed = True
            self._close()
        except OSError as error:
            messages.append(f"The failed save of {self.path} could not be undone yet, from {work.path}: {error}")
            self._close(settled=False)
        finally:
            for message in filter(None, messages):
                self._observer.notice(message)

    def _begin(self, home: str | None, staged: bool) -> None:
        parent = os.path.dirname(self.path)
        for message in recovery.recover_in(home or parent, self.path):
            self._observer.notice(message)
        exists = os.path.lexists(self.path)
        if exists and not (os.path.isdir(self.path) and os.access(self.path, os.W_OK)):
            return  # The library will fail, or overwrite files, just as it would without torchward.
        if buckets.lacks_rename(self.path):
            return  # Each file is protected by itself. Nothing could be moved back, and maybe nothing deleted.
        with suppress(OSError):
            make_folder(parent)
        is_fixed = exists and (os.path.ismount(self.path) or is_within(_working_folder(), self.path))
        near = [*([] if is_fixed else [home or parent]), *([self.path] if exists else [])]
        for folder in near:
            if self._open_work_folder(folder):
                with suppress(OSError):
                    if staged:
                        self._stage()
                break
        else:
            any(map(self._open_work_folder, places.with_room(places.for_safety(), recovery.COPIES, 0)))
        if not self.is_staged:
            debug("%s is written in place", self.path)
            with suppress(OSError):
                self._work.mark("for", hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16])
                if self.dedicated and not exists:
                    self._work.mark("created")

    def _open_work_folder(self, folder: str) -> bool:
        work = WorkFolder(tempfiles.temporary_path(folder), self.path)
        self._entry = journal.begin(journal.PendingWrite(recovery.KIND, self.path, work.path))
        self._work = work
        try:
            syscalls.mkdir(work.path)
        except OSError as error:
            debug("%s takes no work folder: %s", folder, error)
            self._entry.remove()
            self._entry = None
        return self._entry is not None

    def _stage(self) -> None:
        """Raise `OSError` on a mount that cannot rename a folder, such as a bucket, or cannot reach the target."""
        work = self._work
        if os.stat(work.path).st_dev == os.stat(nearest_existing(self.path)).st_dev:
            syscalls.mkdir(probe := work.marker("probe"))
            syscalls.rename(probe, work.staging)
            if os.path.isdir(self.path):  # New files inherit its group and its default ACL.
                copy_permissions(self.path, work.staging)
            self.folder = work.staging

    def _name_of(self, path: str) -> str | None:
        if self.is_staged:
            return self._name_under(path, self.folder)
        return None if self._name_under(path, self._work.path) else self._name_under(path, self.path, self._given)

    @staticmethod
    def _name_under(path: str, *roots: str) -> str | None:
        path = os.path.abspath(path)
        return next((os.path.relpath(path, root) for root in roots if is_within(path, root)), None)

    def _new_files(self) -> dict[str, str]:
        names = files_under(self.folder) if self.is_staged else self._written
        paths = {name: os.path.join(self.folder, name) for name in names}
        return {name: path for name, path in paths.items() if os.path.lexists(path)}

    def _old_files(self, path: str) -> dict[str, str]:
        """Return, by name, the old files whose space the save of `path` may take."""
        work = self._work
        old = {name: work.marker("old", name) for name in work.marked("old")}
        names = [os.path.relpath(real_path(file), self.path) for file in filter(_is_plain_file, self.superseded)]
        if self.is_staged:
            staged = self._new_files()
            names += [name for name, file in staged.items() if name not in self._mirrored or os.path.getsize(file)]
            names += [*self._mirrored.difference(staged), *work.marked("removed"), self._name_of(path) or os.curdir]
        old |= {name: work.in_target(name) for name in names if name not in self._written}
        return {name: file for name, file in old.items() if _is_plain_file(file) and os.stat(file).st_nlink == 1}

    def _move_away(self, name: str, source: str, copy: str) -> None:
        """Leave a symlink to the copy, so that the old checkpoint still loads after a kill."""
        copy_to(source, copy)
        self._work.mark("moved", name)
        sync_folder(self._work.path)
        if source != self._work.in_target(name):
            return syscalls.unlink(source)
        try:
            syscalls.symlink(copy, link := self._work.marker("link"))
            syscalls.replace(link, source)
        except OSError:  # A long link needs one of the blocks that are about to be freed.
            syscalls.unlink(source)
            with suppress(OSError):
                syscalls.symlink(copy, source)

    def _seal(self) -> None:
        """Make this rank's files durable, with the permissions of the files that they replace."""
        work = self._work
        if self._entry is not None and not os.path.isdir(self.folder if self.is_staged else work.path):
            raise WriteError(errno.ENOENT)
        for name, path in self._new_files().items():
            old = work.in_target(name) if self.is_staged else work.marker("old", name)
            if _is_plain_file(path) and os.path.isfile(old):
                copy_permissions(old, path)
        if self.is_staged:
            sync_tree(self.folder)

    def _publish(self, statuses: list[RankStatus]) -> None:
        work, others = self._work, [WorkFolder(status.work, self.path) for status in statuses]
        for other, status in zip(others, statuses, strict=True):
            for name in status.staged:  # A rank that is interrupted now deletes its files, and this then fails.
                move_file(os.path.join(other.staging, name), os.path.join(work.staging, name))
            work.mark("with", os.path.basename(other.path))
        if self._strict and all(os.path.isdir(each.staging) for each in (work, *others)):
            for name in set(files_under(self.path)).difference(files_under(work.staging)):
                if not name.startswith(".torchward-"):
                    work.mark("removed", name)
        if self.is_staged and not any(each.changes_target() for each in (work, *others)) and self._rename_staging():
            sync_folder(os.path.dirname(self.path))
        with suppress(OSError):
            work.mark("committed")
            sync_folder(work.path)
        self._is_committed = True
        work.finish()

    def _rename_staging(self) -> bool:
        work = self._work
        if not os.path.lexists(self.path):
            with suppress(OSError):
                sync_folder(work.staging)
                syscalls.rename(work.staging, self.path)
                return True
        if not (self._may_swap and files_under(work.staging)):
            return False
        if not swap(work.staging, self.path, work.marked("removed"), with_subfolders=self.dedicated):
            return False
        syscalls.rename(work.staging, work.marker("previous"))  # Or `finish` would take the old files for new ones.
        return True

    def _total_size(self, more: int = 0) -> int:
        return max(self.size(), more + _size_of(filter(os.path.isfile, self._new_files().values())))

    def _write_rescue_copy(self, all_gather: AllGather) -> None:
        """Gather all files of the failed save on the rescue disk, and free their space here."""
        files, own, kept = self._new_files(), None, None
        if self._work.has("created"):  # Some writers, such as h5py, do not pass through the guard.
            files |= {name: self._work.in_target(name) for name in self._work.unmarked_files()}
        try:
            own = self._rescue.collect(files, self._total_size())
        except OSError as error:
            debug("no rescue copy of %s: %s", self.path, error)
        parts = all_gather(own)
        here = [part for part in parts if part is not None and os.path.isdir(part)]
        all_gather(None)  # The first rank of each machine is about to move those folders.
        with suppress(OSError):
            if None not in parts and here[0] == own:
                kept = self._rescue.keep(here)
        if copies := [copy for copy in all_gather(kept) if copy is not None]:
            with suppress(OSError):
                self._work.discard_new_files(keep_new_folder=False)
        all_gather(None)  # The old files may fit again only now.
        if len(here) < len(parts) and kept is not None:
            self._observer.notice(
                f"This machine's part of {self.path} was rescued to {kept}. It needs the other parts."
            )
        elif len(here) == len(parts) and copies and self.error is not None:
            self.error.rescued = copies[0]
            self.error.needed = _size_of(os.path.join(copies[0], name) for name in files_under(copies[0]))

    def _close(self, *, settled: bool = True) -> None:
        self.is_open = False
        with self._cleanup:
            if self._entry is not None:
                try:
                    if settled:
                        if self._is_committed:
                            self._work.finish()
                        self._work.delete()
                        self._entry.remove()
                except OSError as error:
                    debug("%s is left for recovery: %s", self._work.path, error)
                finally:
                    self._entry.release()


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _size_of(files: Iterable[str]) -> int:
    return sum(map(os.path.getsize, files))


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
