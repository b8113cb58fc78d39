"""What a fix for a failed write needs to know of this machine: which disk it was, and where there is room."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from torchward.causes import Situation
from torchward.host.disks.mounts import in_memory, nearest_existing, space_at

_AMPLE = 2  # Another disk must have this many times the room that is needed,
_USUAL_NEED = 500_000_000  # which is taken to be this if it is not known.
_FULL = 1 << 20
_MOST_NAMES = 10_000
# Numbers that tell apart the files of one checkpoint stay; the others (steps, losses, dates, hashes) are blanked.
_NUMBER = re.compile(r"(?i)((?:rank|shard|part|worker|node|(?<![a-z])[tpmd]p)[-_=]?\d+|\d+-of-\d+)|[0-9a-f]{8,}|\d+")
_STEP_FOLDER = re.compile(r"(?i)(?:checkpoint|ckpt|step|epoch|iter)\D?\d")


def with_disk_facts(situation: Situation) -> Situation:
    """Add the mount, the number of checkpoints on it, and a folder elsewhere. What cannot be read stays unknown."""
    with suppress(OSError, ValueError):  # A path from a log can be invalid.
        place = situation.path or situation.mount or _the_full_disk(situation)
        if place is not None and "://" not in place:
            space = space_at(place)
            return replace(
                situation,
                mount=situation.mount or space.mount,
                capacity=space.total or None,
                elsewhere=next(_with_room(situation, place), None),
                kept=count_series(situation.path) if situation.path else None,
            )
    return situation


def series_of(path: str) -> str:
    """Return what the paths of a job's successive checkpoints have in common."""
    return _NUMBER.sub(lambda match: match[1] or "#", path)


def count_series(path: str) -> int | None:
    """Count the checkpoints beside `path` whose names differ from its own only in numbers. None if it cannot tell."""
    folder, name = os.path.split(path)
    if series_of(name) == name and _STEP_FOLDER.search(os.path.basename(folder)):
        folder, name = os.path.split(folder)
    if not name:
        return None
    with suppress(OSError), os.scandir(folder or os.curdir) as entries:
        series = series_of(name)
        return sum(series_of(entry.name) == series for entry in islice(entries, _MOST_NAMES))
    return None


def _the_full_disk(situation: Situation) -> str | None:
    """An error from `write` names no file. If just one of the job's usual disks is full, it was that one."""
    folders = {*map(os.path.dirname, situation.job.saves[-1:]), os.curdir, os.path.expanduser("~"), _temp_folder()}
    spaces = [space_at(folder) for folder in folders if "://" not in folder]
    full = {space.mount for space in spaces if space.total and (space.free < _FULL or space.free_inodes == 0)}
    return full.pop() if len(full) == 1 else None


def _temp_folder() -> str:
    return os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"


def _with_room(situation: Situation, place: str) -> Iterator[str]:
    """Yield the folders on other disks than `place` that can take the file, those that last longest first."""
    user = os.environ.get("USER")
    folders = [os.environ.get("SCRATCH"), os.environ.get("WORK"), user and f"/scratch/{user}"]
    folders += ["/content/drive/MyDrive", "/kaggle/working", "/opt/ml/checkpoints"]
    folders += [os.getcwd(), os.path.expanduser("~"), *filter(os.path.ismount, ("/workspace", "/data", "/mnt"))]
    if not situation.on("slurm", "lsf"):  # A cluster empties these when the job ends.
        folders += ["/var/tmp", _temp_folder()]
    failed_device = os.stat(nearest_existing(place)).st_dev
    for folder in filter(None, folders):
        with suppress(OSError):
            if os.stat(folder).st_dev == failed_device or not os.access(folder, os.W_OK) or in_memory(folder):
                continue
            space = space_at(folder)
            may_evict = situation.on("kubernetes") and space.mount == "/"
            if space.free >= _AMPLE * (situation.needed or _USUAL_NEED) and space.free_inodes != 0 and not may_evict:
                yield folder
