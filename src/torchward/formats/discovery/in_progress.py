"""Tell a damaged checkpoint from one that is still being written."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from torchward.formats.result import CheckResult, in_progress
from torchward.host.disks import writers
from torchward.storage import locations

# How long a checkpoint must have been unchanged before it is called damaged.
SETTLE_SECONDS_BETWEEN_FILES = 1.0  # A folder's writer holds nothing open between two of its files.
SETTLE_SECONDS_UNSEEN = 5.0  # The writer may be on another machine, or this system does not show it.

_ATTEMPTS = 2
_MAX_DEPTH = 3

_FileStates = dict[str, tuple[int, int, int]]


def verify_when_settled(path: str, verify: Callable[[], CheckResult]) -> CheckResult:
    """Return the result of `verify`, or `in-progress` if `path` fails only because it is still being written."""
    if locations.is_url(path):
        return locations.again_if_replaced(verify)
    is_folder = os.path.isdir(path)
    for _ in range(_ATTEMPTS):
        if is_folder and writers.is_marked(path):
            return in_progress(path, "folder")
        before = _file_states(path)
        result = locations.again_if_replaced(verify)
        if result.verdict in ("ok", "partial"):
            return result
        if writers.any_open_for_writing([each for each in before if os.path.isfile(each)]):
            break
        if result.is_bad and not writers.are_visible(path):
            _wait(before, SETTLE_SECONDS_UNSEEN)
        elif result.is_bad and is_folder:
            _wait(before, SETTLE_SECONDS_BETWEEN_FILES)
        if _file_states(path) == before and not (is_folder and writers.is_marked(path)):
            return result
    return in_progress(path, result.format)


def _wait(state: _FileStates, seconds: float) -> None:
    changed = max((modified for _, _, modified in state.values()), default=0) / 1e9
    if abs(age := time.time() - changed) < seconds:  # A server's clock may be ahead.
        time.sleep(seconds - max(0, age))


def _file_states(path: str, depth: int = _MAX_DEPTH) -> _FileStates:
    """Return the inode, size and time of `path` and of everything in it."""
    state = {}
    with suppress(OSError):
        info = os.stat(path)
        state[path] = info.st_ino, info.st_size, info.st_mtime_ns
        for name in os.listdir(path) if depth else ():
            # Logs are open for the whole run, and torchward's own files are no part of a checkpoint.
            if not name.endswith((".log", ".out", ".txt")) and not name.startswith(("events.", ".torchward-")):
                state |= _file_states(os.path.join(path, name), depth - 1)
    return state
