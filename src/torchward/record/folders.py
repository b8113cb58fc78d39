"""Where records are stored, how their files are named, and how old ones are pruned."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from torchward.host.cgroups import find_cgroup, killed_as_a_whole
from torchward.host.disks.mounts import Mount, is_within, mount_at, mount_holding, nearest_existing, read_mounts
from torchward.host.platforms import current_platforms
from torchward.storage import syscalls, tempfiles
from torchward.storage.claims import claim
from torchward.storage.places import state_folder

KEPT_RUNS = 100
MOST_RUNS, KEPT_SECONDS = 2000, 14 * 86400  # Recent runs stay too: a job has one for each node and each requeue.
REPORT_NAME = "report.json"
BESIDE_JOB = ".torchward-runs"
"""The folder for records at the top of a container's volume."""

_STALE_SECONDS = 600
_MOST_WORDS = 500
_OUTPUT = re.compile("out|save|ckpt|checkpoint|log|result")  # A volume for output is preferred to one for data.
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/etc")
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


def lasting_root(command: Sequence[str], resume: str | None = None, checkpoint_dir: str | None = None) -> str | None:
    """Return a folder for records on one of the job's volumes, if the state folder would be lost with the container.

    That is done only where a container is replaced after a failure, or `run` is killed along with the job. The top of a
    volume that is itself one of the script's folders is left alone, because a script may take every folder in it for a
    checkpoint or a class of its data set. One that already gets past `lost+found` there does not.
    """
    if "kubernetes" not in current_platforms() and not killed_as_a_whole(find_cgroup("memory")):
        return None
    volumes, mounts = _volumes(), read_mounts()
    words = " ".join(command[1:]).split()[:_MOST_WORDS]
    outputs = [word for before, word in pairwise(["", *words]) if _OUTPUT.search(f"{before} {word}")]
    named = [word.rpartition("=")[2] for word in (*outputs, *words)]
    candidates = filter(None, (resume, checkpoint_dir, os.curdir, *named))
    paths = [nearest_existing(path) for path in candidates if volumes and "://" not in path]
    listed = map(os.path.realpath, filter(None, (checkpoint_dir, *named)))
    off_limits = {folder for folder in listed if not os.path.isdir(os.path.join(folder, "lost+found"))}
    for volume in (mount_holding(path, mounts) for path in paths):
        if volume and volume in volumes and volume.point not in off_limits:
            root = os.path.join(volume.point, BESIDE_JOB)
            if os.path.isdir(volume.point) and os.access(nearest_existing(root), os.W_OK | os.X_OK):
                return root
    return None


def ends_with_container(folder: str) -> bool:
    """Whether `folder` is in a container's own layer, or in memory."""
    if (mount := mount_at(folder)) is None:
        return False
    in_container = mount.type == "overlay" or bool(current_platforms() & {"kubernetes", "docker"})
    return mount.in_memory or (mount.point == "/" and in_container)


def _volumes() -> list[Mount]:
    """List the mounts that may outlive this container, or none if the state folder does. Buckets cannot append."""
    if (state := mount_at(state_folder())) is None or not ends_with_container(state_folder()):
        return []
    return [
        mount
        for mount in read_mounts()
        if mount.point not in ("/", state.point)
        and not mount.type.startswith(("fuse", "autofs"))
        and not any(is_within(mount.point, folder) for folder in _SYSTEM_FOLDERS)
    ]


def recorded_runs() -> list[str]:
    """List the folders of all runs that were recorded without `--record`, oldest first."""
    found: dict[str, str] = {}
    for root in (default_root(), *(os.path.join(volume.point, BESIDE_JOB) for volume in _volumes())):
        with suppress(OSError):
            found |= {os.path.basename(folder): folder for folder in run_folders(root)}
    return [found[name] for name in sorted(found)]


def journals_in(folder: str) -> list[str]:
    """List the journals in `folder`, oldest first."""
    return [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if _JOURNAL.fullmatch(name)]


def run_folders(root: str) -> list[str]:
    """List the folders that `run` made under `root`, oldest first."""
    return [os.path.join(root, name) for name in sorted(os.listdir(root)) if _RUN_FOLDER.fullmatch(name)]


def is_locked(journal: str) -> bool | None:
    """Whether a running `run` holds the lock on `journal`. None if the file system has no locks."""
    with open(journal, "rb") as file:
        try:
            return not claim(file.fileno(), shared=True)
        except OSError:
            return None


def prune(root: str) -> None:
    """Delete the old runs under `root`. A live run stays, and so does any file that `run` did not write."""
    runs, recent = run_folders(root), os.path.join(root, unique_stamp(time.time() - KEPT_SECONDS))
    for folder in {*runs[:-MOST_RUNS], *(folder for folder in runs[:-KEPT_RUNS] if folder < recent)}:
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
