"""Private folders outside the job's own, and which of them can safely hold a copy of a checkpoint."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from torchward.findings.debug import debug
from torchward.host.cgroups import cgroup_memory, find_cgroup
from torchward.host.disks.mounts import SHM, Mount, mount_at, nearest_existing, space_at
from torchward.host.memory import machine_memory
from torchward.host.platforms import current_platforms
from torchward.storage import syscalls

COPIES = "copies"
"""The private folder for safety copies."""

_RESERVED_SHARE = 20  # A copy leaves this fraction of a disk free,
_LARGEST_RESERVE = 1 << 30  # or this many bytes on a large one.


def state_folder() -> str:
    """Return the user's state folder. This runs inside jobs, which have only the standard library."""
    defaults = {"darwin": "~/Library/Application Support", "win32": os.environ.get("LOCALAPPDATA", "~")}
    root = os.environ.get("XDG_STATE_HOME") or defaults.get(sys.platform, "~/.local/state")
    return os.path.join(os.path.expanduser(root), "torchward")


def for_rescue() -> list[str]:
    """Return the folders for copies that wait for the user, best first. They may not exist yet."""
    return _with_private_folders([os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"])


def for_safety() -> list[str]:
    """Return the folders for copies that last for one save, best first. They may not exist yet."""
    return list(dict.fromkeys([*for_rescue(), *_with_private_folders(["/tmp", "/var/tmp", SHM])]))


def _with_private_folders(shared: Iterable[str]) -> list[str]:
    name = "torchward"
    if sys.platform != "win32":
        name += f"-{os.getuid()}"
    folders = [state_folder(), *(os.path.join(folder, name) for folder in shared if os.path.isdir(folder))]
    return [folder for folder in folders if os.path.isabs(folder)]


def is_own(info: os.stat_result) -> bool:
    return sys.platform == "win32" or info.st_uid == os.geteuid()


def make_private(place: str, name: str) -> str:
    """Create the folder `name` in `place`, readable only by this user, and return it."""
    for folder in (place, private := os.path.join(place, name)):
        syscalls.makedirs(folder, 0o700, True)
        info = os.lstat(folder)
        if not is_own(info) and (stat.S_ISLNK(info.st_mode) or folder != state_folder()):
            raise PermissionError(f"{folder} belongs to another user")  # Anyone can create a name in /tmp.
    return private


def with_room(places: Iterable[str], name: str, size: int, *, not_beside: str | None = None) -> Iterator[str]:
    """Yield the private folder `name` of each place that can spare `size` bytes.

    Places on the same file system as the path `not_beside` are skipped.
    """
    for place in places:
        try:
            same_disk = not_beside is not None and _device(place) == _device(not_beside)
            if same_disk or spare_room(place) < size:
                debug("%s cannot hold a copy of %d bytes", place, size)
                continue
            folder = make_private(place, name)
        except OSError as error:
            debug("%s cannot hold a copy: %s", place, error)
        else:
            yield folder


def spare_room(folder: str) -> int:
    """Return how many bytes can be put in `folder` without risking a failure of the job or of the machine."""
    space, mount = space_at(folder), mount_at(folder)
    room = space.free - min(space.total // _RESERVED_SHARE, _LARGEST_RESERVE)
    if mount is not None and mount.in_memory:
        return min(room, free_memory() // 2)
    return 0 if mount is not None and "kubernetes" in current_platforms() and _is_ephemeral(mount) else room


def _is_ephemeral(mount: Mount) -> bool:
    """Whether the kubelet counts this mount as ephemeral storage, and may evict the pod for filling it."""
    return mount.point == "/" or "/kubernetes.io~empty-dir/" in mount.root


def free_memory() -> int:
    """Return how much more memory the job can use, within its cgroup's limit."""
    machine = machine_memory()
    free = machine.total if machine.available is None else machine.available
    if (cgroup := find_cgroup("memory")) and (memory := cgroup_memory(cgroup)) and memory.limit is not None:
        return min(free, memory.limit - memory.working_set)
    return free


def _device(path: str) -> int:
    with suppress(OSError):
        return os.stat(nearest_existing(os.path.dirname(path) if os.path.islink(path) else path)).st_dev
    return -1
