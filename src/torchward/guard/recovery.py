"""Deciding what to do with the complete copy that an interrupted write has left, by what the file holds now.

A copy is put back only over a file that is cut short, so never over a newer good one. Where the contents do not
decide, both versions are kept.
"""

import json
import mmap
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from torchward.findings.debug import debug
from torchward.findings.text import shell_path
from torchward.host.disks.mounts import is_within
from torchward.host.disks.writers import any_open_for_writing
from torchward.storage import journal, quarantine
from torchward.storage.files import backup
from torchward.storage.files.commit import COPY_IN
from torchward.storage.folders import recovery
from torchward.storage.journal import JournalEntry

_HEAD_BYTES = 4096
_NPY = b"\x93NUMPY"
_LONGEST_TOKEN = len("-Infinity")
_MOST_PICKLES = 8  # A file with more pickles end to end than this is a log of records, not a checkpoint.


Ending = Literal["killed", "interrupted", "failed", "lost"]
"""The process died; an exception closed an archive; a write or a serializer failed; or the sync or the close failed."""


_postponed: dict[str, tuple[JournalEntry, tuple[type, int] | None]] = {}


class _Contents(NamedTuple):
    state: Literal["complete", "cut", "empty", "unknown"]
    format: str
    head: bytes


def recover(folders: Iterable[str] = (), *, within: str | None = None) -> list[str]:
    """Settle every write whose process has died, and return a sentence for each that the user should know of.

    Args:
        folders: Where to look besides the journal's index.
        within: Settle only the writes under this folder.
    """
    sentences, folder_saves = [], []
    for entry in journal.abandoned(folders):
        if within is not None and not is_within(os.path.realpath(entry.write.target), os.path.realpath(within)):
            entry.release()
        elif entry.write.kind == recovery.KIND:
            folder_saves.append(entry)
        elif os.path.isfile(entry.write.target) and any_open_for_writing([entry.write.target]):
            entry.release()
        elif sentence := settle(entry):
            sentences.append(sentence)
    return sentences + recovery.recover(folder_saves)


def postpone(entry: JournalEntry, cut_by: BaseException | None) -> None:
    """Settle `entry` when the process ends. `cut_by` is an exception that closed an archive with members missing."""
    _postponed[entry.write.target] = entry, None if cut_by is None else (type(cut_by), id(cut_by))


def take_postponed(path: str) -> JournalEntry | None:
    """`path` is about to be overwritten again. Return its postponed backup, if that is still the last complete copy."""
    entry, _ = _postponed.pop(path, (None, None))
    if entry is None or not entry.is_open:
        return None
    if os.path.exists(path) and _inspect(path, path).state != "complete":
        return entry
    backup.drop(entry)
    return None


def settle_postponed() -> list[str]:
    """Settle at exit. An archive counts as cut if Ctrl-C or the exception that ended the job closed it."""
    sentences = []
    while _postponed:
        entry, cut_by = _postponed.popitem()[1]
        fatal = cut_by and (cut_by[0] is KeyboardInterrupt or cut_by[1] == id(getattr(sys, "last_value", None)))
        if entry.is_open and (sentence := settle(entry, "interrupted" if fatal else "killed")):
            sentences.append(sentence)
    return sentences


def settle(entry: JournalEntry, ending: Ending = "killed") -> str | None:
    """End a journal entry whose write did not end cleanly. Return what happened, unless the new file simply stays.

    Args:
        entry: A backup of the old file, or a finished new file that was being copied in.
        ending: What is known of how the write ended.
    """
    path, copy = entry.write.target, entry.write.copy
    try:
        if not os.path.isdir(os.path.dirname(path)) and not backup.is_beside(entry) and os.path.exists(copy):
            if entry.write.kind == COPY_IN:  # Its disk may not be mounted.
                return None
        elif os.path.exists(copy):
            return _finish_copy(entry) if entry.write.kind == COPY_IN else _undo(entry, ending)
        backup.drop(entry)
        return None
    except OSError as error:
        move = f"mv {shell_path(copy)} {shell_path(path)}"
        return f"{path} is cut short, and its complete copy could not be put back ({error.strerror}). Run: {move}"
    finally:
        entry.release()


def _finish_copy(entry: JournalEntry) -> str | None:
    path = entry.write.target
    if not backup.is_partly_copied(entry) and _inspect(path, path).state != "cut":
        backup.drop(entry)
        return None
    backup.put_back(entry)
    return f"The save of {path} was interrupted, and has now been completed from its safety copy."


def _undo(entry: JournalEntry, ending: Ending) -> str | None:
    path = entry.write.target
    choice = _choose(entry, ending) if os.path.exists(path) else "new and keep old"
    debug("after an unclean write of %s, the choice is: %s", path, choice)
    if choice == "new":
        backup.drop(entry)
        return None
    if choice == "new and keep old":
        kept = quarantine.keep_copy(entry.write.copy, named_after=path)
        backup.drop(entry)
        return f"The job did not finish writing {path}. What it held before is kept as {kept}"
    kept_new = ""
    if choice == "old and keep new":
        kept_new = f" What had been written is kept as {quarantine.keep_copy(path, independent=True)}"
    backup.put_back(entry)
    return f"{path} was cut short while it was overwritten, so its previous contents were put back.{kept_new}"


def _choose(entry: JournalEntry, ending: Ending) -> Literal["new", "old", "new and keep old", "old and keep new"]:
    if ending == "lost":
        return "old"
    path, copy, failed = entry.write.target, entry.write.copy, ending == "failed"
    new = _inspect(path, path)
    if new.state == "complete" and new.format in ("zip", "npz") and ending != "killed":
        return "old" if failed else "old and keep new"  # An exception closes a zip properly, with members missing.
    if new.format == "npy" and has_fewer_records(path, copy):
        return "old" if failed else "old and keep new"
    if new.state == "complete" and new.format != "pickle":
        return "new"
    old = _inspect(copy, path)
    if old.state == "cut" and old.format != "text":
        return "new"
    if new.state == "empty":
        return "new and keep old" if entry.write.kind == backup.WORKER_BACKUP and not failed else "old"
    if old.format == "pickle" and new.head[:1] == old.head[:1] and (written := _count_pickles(path)):
        expected = _count_pickles(copy)
        if expected > _MOST_PICKLES or (written >= expected and new.state == "complete"):
            return "new"
        if written >= expected:
            return "new and keep old"
        return "old" if failed else "old and keep new"
    if new.state == "complete":
        return "new"
    if failed or (new.state == "cut" and (new.format != "text" or old.state == "complete")):
        return "old"
    if entry.write.kind == backup.SERIALIZER_BACKUP or (old.state == "complete" and old.head[:2] == new.head[:2]):
        return "old and keep new"
    return "new" if new.format == "text" else "new and keep old"


def _inspect(path: str, name: str) -> _Contents:
    from torchward.formats import verify_file

    with open(path, "rb") as file:
        if not (head := file.read(_HEAD_BYTES)):
            return _Contents("empty", "unknown", head)
        file.seek(0)
        if not looks_like_text(head):
            result = verify_file(file, name)
            complete = result.verdict in ("ok", "partial")
            return _Contents(
                "complete" if complete else "cut" if result.verdict == "damaged" else "unknown", result.format, head
            )
        if not _starts_like_json(head):
            return _Contents("unknown", "text", head)
        try:
            json.JSONDecoder().raw_decode(file.read().decode(errors="replace").lstrip())
        except json.JSONDecodeError as error:
            at_the_end = error.msg.startswith("Unterminated") or len(error.doc) - error.pos < _LONGEST_TOKEN
            return _Contents("cut" if at_the_end else "unknown", "text", head)
        except RecursionError:
            return _Contents("unknown", "text", head)
        return _Contents("complete", "text", head)


def looks_like_text(head: bytes) -> bool:
    return b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1]


def is_plain_text(path: str) -> bool:
    """Whether a file is text other than JSON, as a log is."""
    with suppress(OSError), open(path, "rb") as file:
        return looks_like_text(head := file.read(_HEAD_BYTES)) and not _starts_like_json(head)
    return False


def _starts_like_json(head: bytes) -> bool:
    return head.lstrip()[:1] in (b"{", b"[")


def has_fewer_records(path: str, old: str) -> bool:
    """Whether `old` has several pickles or arrays end to end, and `path` has fewer."""
    with open(old, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[: len(_NPY)] == _NPY:
            return data.find(_NPY, 1) > 0 and os.path.getsize(path) < len(data)
        return data[:1] == b"\x80" and (expected := _count_pickles(old)) > 1 and _count_pickles(path) < expected


def _count_pickles(path: str) -> int:
    """Count the complete pickles at the start of a file, up to one more than `_MOST_PICKLES`."""
    import pickletools

    count = 0
    with open(path, "rb") as file, suppress(ValueError):
        while count <= _MOST_PICKLES:
            for _ in pickletools.genops(file):
                pass
            count += 1
    return count
