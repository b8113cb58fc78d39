"""What the training loop keeps in a temporary folder, such as its best model. A resumed job gets a new folder."""

import itertools
import os
import shutil
from collections import Counter
from contextlib import suppress

from torchward.resume.files import scope
from torchward.resume.files.journal import FileJournal

_MOST_FILES = 1000  # More than that is a cache, which the job fills again.

_made: dict[str, str] = {}  # The paths that the user's code got from `tempfile`, each with the function that asked.
_copies: dict[tuple[str, int, int], str | None] = {}  # By path, size and time.


def note(path: str) -> None:
    """`tempfile` is creating `path` in the system's temporary folder."""
    if (frame := scope.caller()) is not None and "-packages/" not in frame.f_code.co_filename:
        _made[path] = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}"


def _existing() -> dict[str, str]:
    """Name each path in a way that the next launch will too. They count from the last, as iterations get skipped."""
    named, counts = {}, Counter[str]()
    for path, function in reversed(list(_made.items())):
        if os.path.exists(path):
            counts[function] += 1
            named[f"{function}:{counts[function]}"] = path
        else:
            del _made[path]
    return named


def capture(journal: FileJournal, since: float) -> dict[str, dict[str, str | None]]:
    """Copy the files that have changed since the loop began, and return the copies' names."""
    captured: dict[str, dict[str, str | None]] = {}
    earlier = dict(_copies)
    _copies.clear()
    for name, root in _existing().items():
        inside = (os.path.join(parent, file) for parent, _, files in os.walk(root) for file in files)
        paths = list(itertools.islice(inside, _MOST_FILES + 1)) if os.path.isdir(root) else [root]
        for path in paths if len(paths) <= _MOST_FILES else ():
            with suppress(FileNotFoundError):
                if (info := os.stat(path)).st_mtime >= since:
                    version = path, info.st_size, info.st_mtime_ns
                    _copies[version] = journal.keep_copy(path, same_as=earlier.get(version))
                    captured.setdefault(name, {})[path[len(root) :]] = _copies[version]
    return captured


def restore(journal: FileJournal, captured: dict[str, dict[str, str | None]]) -> list[str]:
    """Fill this launch's temporary folders. Return the files that have no copy."""
    lost = []
    for name, root in _existing().items():
        for inner, copy in captured.get(name, {}).items():
            if copy is None or not os.path.exists(source := os.path.join(journal.copies, copy)):
                lost.append(root + inner)
            else:
                os.makedirs(os.path.dirname(root + inner), exist_ok=True)
                shutil.copyfile(source, root + inner)
    return lost
