"""Where records are stored, how their files are named, and how old ones are pruned."""

import os
import re
import sys
import time
from contextlib import suppress

from torchward.storage import syscalls, tempfiles
from torchward.storage.places import state_folder

KEPT_RUNS = 100
REPORT_NAME = "report.json"

_STALE_SECONDS = 600
_STAMP = r"\d{8}-\d{6}-\d{6}[0-9a-f]{4}"
_RUN_FOLDER = re.compile(_STAMP)
_JOURNAL = re.compile(rf"run-{_STAMP}\.jsonl")


def unique_stamp(when: float) -> str:
    """Return a name that sorts by time, with a random end so that machines can share a folder."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(when))}-{int(when % 1 * 1e6):06d}{os.urandom(2).hex()}"


def journal_name(run: str) -> str:
    return f"run-{run}.jsonl"


def default_root() -> str:
    return os.path.join(state_folder(), "runs")


def journals_in(folder: str) -> list[str]:
    """List the journals in `folder`, oldest first."""
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if _JOURNAL.fullmatch(name)]


def run_folders(root: str) -> list[str]:
    """List the folders that `run` made under `root`, oldest first."""
    return [os.path.join(root, name) for name in sorted(os.listdir(root)) if _RUN_FOLDER.fullmatch(name)]


def is_locked(journal: str) -> bool | None:
    """Whether a running `run` holds the lock on `journal`. None if the file system has no locks."""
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
                    if name == REPORT_NAME or _JOURNAL.fullmatch(name) or tempfiles.is_temporary(name):
                        syscalls.unlink(os.path.join(folder, name))
                syscalls.rmdir(folder)


def is_stale(path: str) -> bool:
    """Whether a file has gone unwritten for long. Locks may not reach across machines, so they alone do not tell."""
    return time.time() - os.stat(path).st_mtime > _STALE_SECONDS


def _has_ended(folder: str) -> bool:
    journals = journals_in(folder)
    reported = os.path.exists(os.path.join(folder, REPORT_NAME))
    return not any(map(is_locked, journals)) and (reported or all(map(is_stale, journals or [folder])))
