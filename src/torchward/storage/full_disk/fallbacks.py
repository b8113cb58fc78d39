"""The order in which a save tries other ways when its disk is full."""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from torchward.findings import Finding
from torchward.findings.debug import debug
from torchward.findings.interruptions import is_interruption
from torchward.findings.units import format_time
from torchward.host.disks.mounts import in_memory, is_within, space_at
from torchward.storage import policy, syscalls
from torchward.storage.failure import NO_SPACE, JobError, WriteError
from torchward.storage.full_disk import rescue, spill
from torchward.storage.sync import sync_tree

_POLL_SECONDS = 0.5
_BLIND_RETRY_SECONDS = 15  # A quota can be raised without the free space changing.
_REMINDER_SECONDS = 600
_WORTH_A_RESCUE = NO_SPACE | {errno.EIO, errno.ESTALE}


class SaveObserver(Protocol):
    """Who hears of a save's progress. `record.save_report.SaveReport` passes it on to `run`."""

    def notice(self, text: str, topic: str | None = None) -> None:
        """Say `text`, once for each topic."""

    def warn(self, finding: Finding, topic: str | None = None) -> None:
        """Report a fault that the job survives, once for each topic."""

    def set_waiting(self, waiting: bool) -> None:
        """Say whether the save is waiting for space, during which a signal need not wait for it."""


class FolderSave(Protocol):
    """A checkpoint folder that is being saved, which decides for its files what they cannot decide alone."""

    error: WriteError | None
    """Set once a file has gone to the overflow folder. The save is then bound to fail, and waits no more."""

    def covers(self, path: str) -> bool: ...

    def before_write(self, path: str) -> None:
        """Called before a file that it covers is opened or replaced."""

    def make_room(self, path: str, needed: int | None) -> bool:
        """Move the old checkpoint out of the way. Return whether a failed write is worth trying again."""

    def overflow_folder(self, error: WriteError) -> str | None:
        """Return a new folder for files that fit nowhere else, so that the save can end with a whole rescue copy."""


class _CurrentFolder(threading.local):
    folder: FolderSave | None = None


this_thread = _CurrentFolder()


def folder_holding(path: str) -> FolderSave | None:
    """Return the checkpoint folder that this thread is saving, if `path` is a part of it."""
    folder = this_thread.folder
    return folder if folder is not None and folder.covers(path) else None


@dataclass(frozen=True)
class SaveSteps:
    """The ways to make one save. Each raises `OSError` with the true errno, and leaves nothing behind if it fails.

    Attributes:
        path: What is being saved.
        home: The folder that receives the files, or the links to spilled ones.
        write: Saves in `home`.
        write_elsewhere: Saves the same files in an empty folder.
        needed: Returns the size, if it can be known.
        overwrite: Gives up the old copy's space. Returns False where that would not be enough.
        can_spill: Whether a symlink can take the place of the old file.
        can_rescue: Whether what `write_elsewhere` makes is a complete checkpoint.
    """

    path: str
    home: str
    write: Callable[[], object]
    write_elsewhere: Callable[[str], object]
    needed: Callable[[], int | None] = lambda: None
    overwrite: Callable[[], bool] = lambda: False
    can_spill: Callable[[], bool] = lambda: True
    can_rescue: bool = True


def persist(steps: SaveSteps, observer: SaveObserver) -> None:
    """Save in the first way that works.

    Raises:
        WriteError: No way worked. A rescue copy has been written if there was room for one.
    """
    if (error := _attempt(steps.write)) is not None:
        recover_from(error, steps, observer)


def recover_from(error: WriteError, steps: SaveSteps, observer: SaveObserver) -> None:
    """`persist`, after `steps.write` has already failed with `error`."""
    try:
        if os.path.islink(steps.path) and not is_within(os.path.realpath(steps.path), os.path.realpath(steps.home)):
            error.place = steps.home
        if error.code in (*_WORTH_A_RESCUE, errno.EFBIG):
            error.needed = steps.needed()
        if error.code in _WORTH_A_RESCUE and _fall_back(steps, error, observer):
            return
    except (WriteError, JobError):
        raise
    except Exception as bug:  # The disk really has failed, so a plain save would only destroy the old file.
        if is_interruption(bug):
            raise
        observer.notice(f"Going on without protection for saves on a full disk: {bug!r}.", "full disk")
    raise error


def _attempt(write: Callable[[], object]) -> WriteError | None:
    try:
        write()
    except OSError as error:
        if error.errno is None or is_interruption(error):
            raise
        debug("a write failed: %s", error)
        return WriteError.of(error)
    return None


def _fall_back(steps: SaveSteps, error: WriteError, observer: SaveObserver) -> bool:
    asked, folder, is_full = policy.current(), folder_holding(steps.path), error.code in NO_SPACE
    is_full = is_full and (folder is None or folder.error is None)
    if is_full and asked.spill_dir is not None and _spill(steps, error, asked.spill_dir, observer):
        return True
    if is_full and _overwrite(steps, folder):
        return True
    if folder is None and steps.can_rescue and error.rescued is None:  # Before the wait, which a kill may end.
        error.rescued = _rescue(steps, error)
    if is_full and asked.wait_for_space and _wait(steps, error, asked.wait_for_space, observer):
        return True
    if folder is not None and (overflow := folder.overflow_folder(error)) is not None:
        return _attempt(lambda: steps.write_elsewhere(overflow)) is None and _link(overflow, steps.home) is None
    return False


def _overwrite(steps: SaveSteps, folder: FolderSave | None) -> bool:
    if folder is None:
        done: list[bool] = []
        error = _attempt(lambda: done.append(steps.overwrite()))
        if error is not None and error.code not in NO_SPACE:
            raise error
        return done == [True]
    while folder.make_room(steps.path, steps.needed()):
        if (error := _attempt(steps.write)) is None:
            return True
        if error.code not in NO_SPACE:
            raise error
    return False


def _fill(folder: str, steps: SaveSteps) -> None:
    try:
        steps.write_elsewhere(folder)
        sync_tree(folder)
    except BaseException:
        syscalls.rmtree(folder, True)
        raise


def _link(folder: str, home: str) -> WriteError | None:
    def link_each() -> None:
        for name in sorted(os.listdir(folder)):
            spill.link(os.path.join(folder, name), os.path.join(home, name))

    return _attempt(link_each)


def _spill(steps: SaveSteps, error: WriteError, spill_dir: str, observer: SaveObserver) -> bool:
    if not steps.can_spill():
        error.details.append("It was not spilled, because the file is open for writing or has other names.")
        return False
    try:
        _fill(folder := spill.new_folder(spill_dir), steps)
    except OSError as second:
        if is_interruption(second):
            raise
        error.details.append(f"It could not be saved in {spill_dir} either: {second.strerror}.")
        return False
    names = os.listdir(folder)
    copy = os.path.join(folder, names[0]) if len(names) == 1 else folder
    warning = _warning(steps, error, f"It was saved as {copy} instead, and linked. The job goes on.")
    if (refusal := _link(folder, steps.home)) is not None:
        error.details.append(f"No link to the spilled copy could be made: {refusal.strerror}.")
        if steps.can_rescue:
            error.rescued = copy
        return False
    if warning is not None:
        observer.warn(warning, f"spill {time.monotonic() // _REMINDER_SECONDS}")
    if in_memory(spill_dir):
        observer.notice(
            f"{spill_dir} is in memory: what is spilled there uses up RAM, and is lost when the machine stops."
        )
    return True


def _rescue(steps: SaveSteps, error: WriteError) -> str | None:
    for folder in rescue.new_folders(steps.path, error.needed or 0):
        try:
            _fill(folder, steps)
            return rescue.keep(folder, steps.path)
        except OSError as second:
            if is_interruption(second):
                raise
            debug("no rescue copy in %s: %s", folder, second)
    return None


def _wait(steps: SaveSteps, error: WriteError, limit: float, observer: SaveObserver) -> bool:
    started = tried = time.monotonic()
    free = _free(steps.home)
    outcome = f"The job is held for up to {format_time(limit)}, and goes on as soon as there is room."
    if (warning := _warning(steps, error, outcome)) is not None:
        observer.warn(warning)
    while (left := started + limit - time.monotonic()) > 0:
        observer.set_waiting(True)
        time.sleep(min(_POLL_SECONDS, left))
        before, free = free, _free(steps.home)
        if free > before or left <= _POLL_SECONDS or time.monotonic() - tried > _BLIND_RETRY_SECONDS:
            observer.set_waiting(False)
            again = _attempt(steps.write)
            if again is not None and again.code not in NO_SPACE:
                again.rescued = error.rescued
                raise again
            if again is None or _overwrite(steps, folder_holding(steps.path)):
                waited = format_time(time.monotonic() - started)
                observer.notice(f"There is room again: {steps.path} is saved, after {waited}.")
                return True
            tried = time.monotonic()
    error.details.append(f"The job waited {format_time(limit)} for room.")
    return False


def _free(folder: str) -> int:
    with suppress(OSError):
        space = space_at(folder)
        return space.free + (space.free_inodes or 0)
    return 0


def _warning(steps: SaveSteps, error: WriteError, outcome: str) -> Finding | None:
    """Keep only the first fix, which is to make room. The others are for the next job."""
    finding = error.describe(steps.path)
    return finding and replace(
        finding, severity="warning", details=(*finding.details, outcome), fixes=finding.fixes[:1]
    )
