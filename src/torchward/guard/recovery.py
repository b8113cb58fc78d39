"""Deciding what to do with the complete copy that an interrupted write has left, by what the file holds now.

A copy is put back only over a file that is cut short, so never over a newer good one. Where the contents do not
decide, both versions are kept.
"""

import itertools
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

from torchward.findings.debug import debug
from torchward.findings.text import shell_path
from torchward.host.writers import any_open_for_writing
from torchward.storage import backup, folder_recovery, journal, quarantine
from torchward.storage.commit import COPY_IN
from torchward.storage.journal import JournalEntry
from torchward.storage.sync import COPY_CHUNK

_HEAD_BYTES = 4096
_MOST_PICKLES = 8  # A file with more pickles end to end than this is a log of records, not a checkpoint.


Ending = Literal["killed", "interrupted", "failed", "lost"]
"""The process died; an exception closed the file; a write or a serializer failed; or the sync or the close failed."""


class _Contents(NamedTuple):
    state: Literal["complete", "cut", "empty", "unknown"]
    format: str
    head: bytes


def recover(folders: Iterable[str] = ()) -> list[str]:
    """Settle every write whose process has died, and return a sentence for each that the user should know of.

    Args:
        folders: Where to look besides the journal's index.
    """
    sentences, folder_saves = [], []
    for entry in journal.abandoned(folders):
        if entry.write.kind == folder_recovery.KIND:
            folder_saves.append(entry)
        elif os.path.isfile(entry.write.target) and any_open_for_writing([entry.write.target]):
            entry.release()
        elif sentence := settle(entry):
            sentences.append(sentence)
    return sentences + folder_recovery.recover(folder_saves)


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
    if os.path.exists(path) and not _is_shorter_prefix(path, entry.write.copy) and _inspect(path, path).state != "cut":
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
    if new.state == "complete" and new.format != "pickle":
        return "new"
    old = _inspect(copy, path)
    if old.state == "cut" and old.format != "text":
        return "new"
    if new.state == "empty":
        return "old"
    if old.format == "pickle" and new.head[:1] == old.head[:1] and (written := _count_pickles(path)):
        expected = _count_pickles(copy)
        if expected > _MOST_PICKLES or (written >= expected and new.state == "complete"):
            return "new"
        if written >= expected or (new.state == "complete" and not failed):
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
        except (ValueError, RecursionError):
            return _Contents("cut", "text", head)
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


def _is_shorter_prefix(path: str, copy: str) -> bool:
    with open(path, "rb") as part, open(copy, "rb") as whole:
        for chunk in itertools.takewhile(bool, iter(lambda: part.read(COPY_CHUNK), None)):
            if chunk != whole.read(len(chunk)):
                return False
        return bool(whole.read(1))
