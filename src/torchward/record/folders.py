"""Where records lie, how their files are named, and the pruning of old ones."""

import os
import re
import sys
import time
from contextlib import suppress

from torchward.storage import syscalls, tempfiles

KEPT_RUNS = 100
REPORT = "report.json"

_SILENT_SECONDS = 600
_STAMP = r"\d{8}-\d{6}-\d{6}[0-9a-f]{4}"
_RUN_FOLDER = re.compile(_STAMP)
_JOURNAL = re.compile(rf"run-{_STAMP}\.jsonl")


def stamp(when: float) -> str:
    """A name that sorts by time, and that no other machine takes."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(when))}-{int(when % 1 * 1e6):06d}{os.urandom(2).hex()}"


def journal_name(run: str) -> str:
    return f"run-{run}.jsonl"


def default_root() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_state_dir("torchward", appauthor=False), "runs")


def journals_in(folder: str) -> list[str]:
    """The runs that were recorded in `folder`, oldest first."""
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if _JOURNAL.fullmatch(name)]


def run_folders(root: str) -> list[str]:
    """The folders that `run` made under `root`, oldest first."""
    return [os.path.join(root, name) for name in sorted(os.listdir(root)) if _RUN_FOLDER.fullmatch(name)]


def is_locked(journal: str) -> bool | None:
    """Whether a writer holds `journal`. None where there are no locks to tell by."""
    if sys.platform == "win32":
        return None
    import fcntl

    with open(journal, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
    return False


def prune(root: str) -> None:
    """Delete all but the newest runs under `root`. A live run stays, and so does any file that `run` did not write."""
    for folder in run_folders(root)[:-KEPT_RUNS]:
        with suppress(OSError):
            if not os.path.islink(folder) and _has_ended(folder):
                for name in os.listdir(folder):
                    if name == REPORT or _JOURNAL.fullmatch(name) or tempfiles.is_temporary(name):
                        syscalls.unlink(os.path.join(folder, name))
                syscalls.rmdir(folder)


def is_silent(path: str) -> bool:
    """Locks may not reach across machines, so a file that was written lately may have a live writer too."""
    return time.time() - os.stat(path).st_mtime > _SILENT_SECONDS


def _has_ended(folder: str) -> bool:
    journals = journals_in(folder)
    reported = os.path.exists(os.path.join(folder, REPORT))
    return not any(map(is_locked, journals)) and (reported or all(map(is_silent, journals or [folder])))
