"""What a folder save records on the disk, and how it is finished or undone from that record.

The same code ends a live save and recovers a killed one, so each step here can be repeated. The record is a hidden work
folder for each rank. Its markers are empty files, which even a full disk accepts:

    new/            the staged files
    for-HASH        identifies the target, which is being written in place
    created         the target did not exist, and is being written in place
    added-NAME      a new file is being written in place
    replaced-NAME   a file is being overwritten in place
    old-NAME        the previous contents of that file
    shared-NAME     this rank also writes a file that another rank will undo
    threads         several files are being written in place at once
    moved-NAME      the old file was copied to another disk to make room
    removed-NAME    the library deleted this old file
    with-FOLDER     another rank's work folder, which is committed together with this one
    committed       the save is complete: recovery finishes it, and no longer undoes it
"""

import errno
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import quote, unquote

from torchward.findings.debug import debug
from torchward.findings.text import shell_path
from torchward.host.disks.mounts import is_within
from torchward.storage import journal, places, syscalls, tempfiles
from torchward.storage.folders import copy_to, delete_tree, files_under, move_file, sweep_temporary
from torchward.storage.full_disk import spill
from torchward.storage.quarantine import free_name
from torchward.storage.sync import sync_folder

KIND = "folder"
"""The kind of journal entry whose copy is a work folder."""

COPIES = "copies"
"""The folder, in a safety place, that holds the old files that were moved to make room."""

_WAIT_SECONDS = 90  # Longer than the journal waits before it takes another machine's save for dead.
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".metadata")


class WorkFolder:
    """One rank's record of a save of the folder `target`. Names of files are relative to `target`."""

    def __init__(self, path: str, target: str) -> None:
        self.path = path
        self.target = target
        self.staging = os.path.join(path, "new")

    def marker(self, kind: str, name: str | None = None) -> str:
        return os.path.join(self.path, kind if name is None else f"{kind}-{quote(os.fsencode(name), safe='')}")

    def mark(self, kind: str, name: str | None = None) -> None:
        """Create a marker, or renew its time."""
        syscalls.close(syscalls.open(self.marker(kind, name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666))

    def has(self, kind: str, name: str | None = None) -> bool:
        return os.path.lexists(self.marker(kind, name))

    def marked(self, *kinds: str) -> list[str]:
        """Return the names that have a marker of one of these kinds."""
        markers = (marker.partition("-") for marker in _listing(self.path))
        return sorted({unquote(name, errors="surrogateescape") for kind, _, name in markers if name and kind in kinds})

    def in_target(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.target, name))

    def safety_copy(self, name: str, place: str) -> str:
        """Return where the old file `name` is kept in the folder `place`."""
        return os.path.join(place, f"{os.path.basename(self.path)}old", os.path.basename(self.marker("old", name)))

    def is_committed(self) -> bool:
        own_name = os.path.basename(self.path)
        return self.has("committed") or any(w.has("with", own_name) and w.has("committed") for w in self._siblings())

    def changes_target(self) -> bool:
        """Whether the target may be incomplete until this save is finished or undone."""
        return self.has("created") or self.has("committed") or bool(self.marked("added", "replaced", "old", "moved"))

    def finish(self) -> None:
        """Move the staged files into the target, one by one, and delete the files that the save made obsolete."""
        for name in self.marked("with"):
            with suppress(FileNotFoundError):
                WorkFolder(os.path.join(os.path.dirname(self.path), name), self.target).mark("committed")
        names = files_under(self.staging)
        for name in names:
            earlier = spill.copy_behind(self.in_target(name))
            move_file(os.path.join(self.staging, name), self.in_target(name))
            spill.release(earlier)
        for name in [*self.marked("removed"), *filter(self.links_to_copy, self.marked("moved"))]:
            with suppress(FileNotFoundError):
                delete_tree(self.in_target(name))
        for folder in {os.path.dirname(self.in_target(name)) for name in names}:
            sync_folder(folder)

    def discard_new_files(self, *, keep_new_folder: bool) -> None:
        """Free the space of an uncommitted save. With `keep_new_folder`, leave that for `undo` to set aside."""
        doomed = [self.staging]
        if not (is_kept := keep_new_folder and self.has("created")):
            doomed += [self.in_target(name) for name in self.marked("added")]
            doomed += [self.in_target(name) for name in self.marked("replaced") if self._old_copy(name) is not None]
        doomed += [self.marker("old", name) for name in self.marked("old") if self._holds_another_ranks_file(name)]
        for folder in {os.path.dirname(self.in_target(name)) for name in self.marked("added", "replaced", "moved")}:
            sweep_temporary(folder)
        for path in doomed:
            with suppress(FileNotFoundError):
                delete_tree(path)
        for name in self.marked("added") if not is_kept else ():
            syscalls.unlink(self.marker("added", name))  # Another rank may be about to restore a file of this name.

    def undo(self) -> str | None:
        """Put the old files back, after `discard_new_files`. Return a message if a folder was set aside."""
        for name in self.marked("old", "moved"):
            path = self.in_target(name)
            if os.path.isdir(os.path.dirname(path)) and (not os.path.lexists(path) or self.links_to_copy(name)):
                self._restore(name, path)
        if not self.has("created") or not os.path.lexists(self.target):
            return None
        with suppress(FileNotFoundError):  # Another rank may be doing the same.
            if files_under(self.target):
                return self.set_aside(self.target)
            delete_tree(self.target)
        return None

    def set_aside(self, folder: str) -> str:
        """Hide an unfinished version of the target, and return the message for the user."""
        parent, name = os.path.split(self.target)
        if is_within(parent, home := os.path.dirname(self.path)):
            parent = home
        aside = os.path.join(parent, free_name(f".{name}", _listing(parent).__contains__))
        try:
            syscalls.rename(folder, aside)
        except OSError as error:
            debug("%s is set aside file by file: %s", folder, error)
            for file in files_under(folder):
                move_file(os.path.join(folder, file), os.path.join(aside, file))
            delete_tree(folder)
        undo = f"mv {shell_path(aside)} {shell_path(self.target)}"
        return (
            f"{self.target} was left unfinished, and is set aside so that no restart resumes from it. To undo: {undo}"
        )

    def delete(self) -> None:
        """Delete the record. `committed` goes last, or a kill would make recovery undo a finished save."""
        for place in _copy_places():  # Also with no `moved` marker: a kill may have come during the first copy.
            if os.path.isdir(copies := os.path.dirname(self.safety_copy("", place))):
                syscalls.rmtree(copies, True)
        for name in sorted(_listing(self.path), key="committed".__eq__):
            delete_tree(os.path.join(self.path, name))
        with suppress(FileNotFoundError):
            syscalls.rmdir(self.path)

    def is_superseded(self) -> bool:
        """Whether a later job, without torchward, has saved the target again since this save was killed."""
        if self.has("committed"):
            paths = map(self.in_target, (*files_under(self.staging), *self.marked("removed")))
            return any(
                _modified(path) > _modified(self.marker("committed")) for path in paths if not os.path.islink(path)
            )
        begun = sorted(
            (_modified(self.marker(kind, name)), name) for kind in ("added", "replaced") for name in self.marked(kind)
        )
        # The first file that only this rank writes was complete before its last one was begun.
        shared = {name for work in self._other_ranks() for name in work.marked("added", "replaced", "shared")}
        if (own := [name for _, name in begun[:-1] if name not in shared]) and not self.has("threads"):
            return _modified(self.in_target(own[0])) > begun[-1][0]
        since = max([_modified(self.marker("created")), *(moment for moment, _ in begun)])
        unmarked = self.unmarked_files() if since else ()
        return any(name.endswith(TENSOR_SUFFIXES) and _modified(self.in_target(name)) > since for name in unmarked)

    def unmarked_files(self) -> set[str]:
        """Return the files in the target that no rank is known to have written."""
        return set(files_under(self.target)).difference(*(w.marked("added", "replaced") for w in self._siblings()))

    def is_claimed_by_others(self, name: str) -> bool:
        """Whether another rank has begun to write the same file, and so is the one to undo it."""
        return any(work.has(kind, name) for work in self._other_ranks() for kind in ("old", "added"))

    def mark_replaced_for_others(self, name: str) -> None:
        """A rank that has moved the old file away may be killed before it says so, while this one writes the new."""
        for work in self._other_ranks():
            if work.has("old", name) and not work.has("replaced", name):
                work.mark("replaced", name)

    def _holds_another_ranks_file(self, name: str) -> bool:
        """Two ranks that write one file can both keep what they find there. Only the earlier one has the old file."""
        kept = _modified(self.marker("old", name))
        times = (_modified(work.marker(kind, name)) for work in self._other_ranks() for kind in ("old", "added"))
        return any(0 < moment < kept for moment in times)

    def _other_ranks(self) -> list["WorkFolder"]:
        own = self.marked("for")
        return [work for work in self._siblings() if own and work.path != self.path and work.has("for", own[0])]

    def _siblings(self) -> list["WorkFolder"]:
        folder = os.path.dirname(self.path)
        return [WorkFolder(os.path.join(folder, name), "") for name in _listing(folder) if tempfiles.is_temporary(name)]

    def _old_copy(self, name: str) -> str | None:
        if self.has("old", name):
            return self.marker("old", name)
        if not self.has("moved", name):
            return None
        for place in _copy_places():
            if os.path.exists(copy := self.safety_copy(name, place)):
                return copy
        raise FileExistsError(errno.EEXIST, "its old copy was on another disk that is not here", self.in_target(name))

    def links_to_copy(self, name: str) -> bool:
        path = self.in_target(name)
        return os.path.islink(path) and os.readlink(path).endswith(self.safety_copy(name, ""))

    def _restore(self, name: str, path: str) -> None:
        source = self._old_copy(name)
        assert source is not None
        with suppress(FileNotFoundError):
            syscalls.unlink(self.marker("replaced", name))  # From here on, a file at `path` is the old one.
        if source == self.marker("old", name):
            move_file(source, path)
        else:
            copy_to(source, path)
        sync_folder(os.path.dirname(path))


def recover(entries: Iterable[journal.JournalEntry]) -> list[str]:
    """Finish or undo the folder saves that killed jobs left, and return messages for the user.

    Pass all entries at once: one rank's old files may fit again only when every rank's new ones are gone.
    """
    works = {entry: WorkFolder(entry.write.copy, entry.write.target) for entry in entries}
    committed = {work for work in works.values() if work.is_committed()}
    superseded = {work.target for work in works.values() if work.is_superseded()}
    undone = [work for work in works.values() if work not in committed and work.target not in superseded]
    created = {work.target for work in undone if work.has("created")}
    messages = []
    errors = {}
    for work in undone:
        try:
            work.discard_new_files(keep_new_folder=work.target in created)
        except OSError as error:
            errors[work] = error
    for entry, work in works.items():
        try:
            if work in errors:
                raise errors[work]
            if work.target in superseded:
                debug("%s was saved again after the save that %s records", work.target, work.path)
            elif work in committed:
                if files_under(work.staging):
                    messages.append(f"Finished the save of {work.target}, which was complete when the job was killed.")
                work.finish()
            else:
                if work.marked("old", "moved"):
                    messages.append(f"Restored the previous {work.target}, because its save was interrupted.")
                messages.append(work.undo() or "")
            work.delete()
            entry.remove()
        except OSError as error:
            messages.append(f"The interrupted save of {work.target} could not be recovered from {work.path}: {error}")
            entry.release()
    return list(filter(None, dict.fromkeys(messages)))


def recover_in(*folders: str, wait: bool = False) -> list[str]:
    """`recover` the folder saves that are recorded in `folders` or in the journal's index.

    With `wait`, allow time for another rank that is doing the same, and for another machine's save to count as dead.
    """
    messages, deadline = [], time.monotonic() + _WAIT_SECONDS
    while True:
        entries = list(journal.abandoned(folders))
        for entry in entries:
            if entry.write.kind != KIND:
                entry.release()
        messages += recover(entry for entry in entries if entry.is_open)
        failed = {entry.write.copy for entry in entries}
        pending = (work for folder in folders for work in _recorded_in(folder) if work.path not in failed)
        if not wait or not any(work.changes_target() for work in pending) or time.monotonic() > deadline:
            return list(dict.fromkeys(messages))
        time.sleep(0.2)


def _recorded_in(folder: str) -> list[WorkFolder]:
    paths = (os.path.join(os.path.abspath(folder), name) for name in _listing(folder) if tempfiles.is_temporary(name))
    return [WorkFolder(path, "") for path in paths if os.path.exists(path + tempfiles.JOURNAL_SUFFIX)]


def _copy_places() -> list[str]:
    return [os.path.join(place, COPIES) for place in places.for_safety()]


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _modified(path: str) -> int:
    try:
        info = os.stat(path)
    except OSError:
        return 0
    return min(info.st_mtime_ns, info.st_ctime_ns)  # A copied file can have a time in the future.
