"""Finds the records of this user's runs. One that is kept outside the state folder leaves a pointer there."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from torchward.record import folders
from torchward.record.tail import OutputTail
from torchward.storage import syscalls
from torchward.storage.sync import write_all

_KEPT_POINTERS = 1000
_LONGEST_PATH = 4096
_SHORTEST_LINE = 10
_MOST_BYTES = 64_000_000
_LIVE_FILE_SECONDS = 86400


def add(journal: str) -> None:
    """Leave a pointer to `journal`, and delete the oldest pointers. Raises OSError."""
    syscalls.makedirs(folder := _pointer_folder(), mode=0o700, exist_ok=True)
    fd = syscalls.open(os.path.join(folder, os.path.basename(journal)), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        write_all(fd, os.fsencode(journal))
    finally:
        syscalls.close(fd)
    for pointer in folders.journals_in(folder)[:-_KEPT_POINTERS]:
        syscalls.unlink(pointer)


def all_journals(newest: int = 0) -> list[str]:
    """List the journals that were recorded without `--record`, and those that a pointer names, which may be gone.

    With `newest`, only so many of each sort are looked up, since each costs a request to a file server.
    """
    found = [journal for folder in folders.recorded_runs()[-newest:] for journal in _journals_in(folder)]
    with suppress(OSError):
        for pointer in folders.journals_in(_pointer_folder())[-newest:]:
            with suppress(OSError), open(pointer, "rb") as file:
                found.append(os.fsdecode(file.read(_LONGEST_PATH)))
    return found


def journals_under(folder: str) -> list[str]:
    """List the journals in `folder`, and in the folders that `run` made in it."""
    places = [folder]
    for root in (folder, os.path.join(folder, folders.BESIDE_JOB)):
        with suppress(FileNotFoundError, NotADirectoryError):
            places += folders.run_folders(root)
    return [journal for place in places for journal in _journals_in(place)]


def journals_mentioning(logs: Mapping[str, bytes], journals: Iterable[str]) -> list[str]:
    """Keep the journals that name one of the logs or share a line with its end, without parsing them."""
    paths, lines = [json.dumps(os.path.realpath(path)).encode() for path in logs], set()
    for end in logs.values():
        (tail := OutputTail()).add(end)
        lines.update(json.dumps("\n".join(tail.take()))[1:-1].encode().split(b"\\n"))
    lines = {line for line in lines if len(line) >= _SHORTEST_LINE}
    found = []
    for journal in journals:
        with suppress(OSError), open(journal, "rb") as file:
            data = file.read(min(os.fstat(file.fileno()).st_size, _MOST_BYTES))
            printed = b"\\n".join(text.partition(b'"}\n')[0] for text in data.split(b'"text":"')[1:])
            if any(path in data for path in paths) or not lines.isdisjoint(printed.split(b"\\n")):
                found.append(journal)
    return found


def journals_beside(journal: str) -> list[str]:
    """List the journals that were recorded in the same place as `journal`."""
    folder = os.path.dirname(os.path.abspath(journal))
    is_its_own = os.path.basename(journal) == folders.journal_name(os.path.basename(folder))
    with suppress(OSError):
        return journals_under(os.path.dirname(folder) if is_its_own else folder)
    return []


def _journals_in(folder: str) -> list[str]:
    with suppress(OSError):  # Another `run` may be pruning.
        return folders.journals_in(folder)
    return []


def sweep_live_files(folder: str) -> None:
    """Delete what killed `run`s left of the files through which the nodes of a job share what they see."""
    for name in os.listdir(folder):
        if name.startswith("live-") and name.endswith(".json"):
            with suppress(OSError):
                if time.time() - os.stat(path := os.path.join(folder, name)).st_mtime > _LIVE_FILE_SECONDS:
                    syscalls.unlink(path)


def _pointer_folder() -> str:
    return os.path.join(os.path.dirname(folders.default_root()), "other-runs")
