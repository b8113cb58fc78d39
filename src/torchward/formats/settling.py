"""Telling a damaged checkpoint from one that is still being written."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from torchward.formats.result import CheckResult, in_progress
from torchward.formats.tree import Tree
from torchward.host import writers
from torchward.host.mounts import mount_at

# How long a checkpoint must have lain still before its damage is believed.
SETTLE_SECONDS_BETWEEN_FILES = 1.0  # A folder's writer holds nothing open between two of its files.
SETTLE_SECONDS_UNSEEN = 5.0  # The writer may be on another machine, or this system does not show it.

_ATTEMPTS = 2
_LOCAL_FILE_SYSTEMS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "ramfs", "overlay"})

_State = dict[str, tuple[int, int, int]]


def once_settled(path: str, verify: Callable[[], CheckResult]) -> CheckResult:
    """What `verify` says of a local path, unless that is bad only because it is not finished."""
    is_folder = os.path.isdir(path)
    for _ in range(_ATTEMPTS):
        if is_folder and writers.is_marked(path):
            return in_progress(path, "folder")
        before = _state(path)
        result = verify()
        if result.verdict == "ok":
            return result
        mount = mount_at(path)
        is_local = mount is not None and mount.type in _LOCAL_FILE_SYSTEMS
        if writers.any_open_for_writing(before.keys() - {path} if is_folder else [path], is_local=is_local):
            break
        if result.is_bad:
            _wait(before, _settling_time(is_folder, is_local))
        if _state(path) == before and not (is_folder and writers.is_marked(path)):
            return result
    return in_progress(path, result.format)


def _settling_time(is_folder: bool, is_local: bool) -> float:
    if not is_local or sys.platform != "linux":
        return SETTLE_SECONDS_UNSEEN
    return SETTLE_SECONDS_BETWEEN_FILES if is_folder else 0


def _wait(state: _State, seconds: float) -> None:
    changed = max((modified for _, _, modified in state.values()), default=0) / 1e9
    if abs(age := time.time() - changed) < seconds:  # A server's clock may be ahead.
        time.sleep(seconds - max(0, age))


def _state(path: str) -> _State:
    paths = [path]
    with suppress(OSError):
        paths += [entry.path for entry in Tree().files_below(path)]
    state = {}
    for each in paths:
        with suppress(OSError):
            info = os.stat(each)
            state[each] = info.st_ino, info.st_size, info.st_mtime_ns
    return state
