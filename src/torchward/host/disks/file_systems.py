"""What is known of each kind of file system, where a save has to take it into account. Only Linux tells the kind."""

import os
from contextlib import suppress
from dataclasses import dataclass

from torchward.host.disks.mounts import mount_at, nearest_existing

# FUSE file systems that behave like a disk. Any other is taken for a store of whole objects: a name need not tell, as
# Google's Kubernetes driver mounts gcsfuse as plain `fuse`.
_LIKE_A_DISK = frozenset(
    {"bindfs", "ceph-fuse", "fuse-overlayfs", "glusterfs", "gocryptfs", "juicefs", "mergerfs", "sshfs", "weka"}
)
_NAMES = {"mountpoint-s3": "Mountpoint for S3", "gcsfuse": "gcsfuse", "rclone": "rclone", "drive": "Google Drive"}

_by_device: dict[int, "FileSystem"] = {}


@dataclass(frozen=True)
class FileSystem:
    """The type and the source of a mount, such as `fuse.rclone` and `s3:bucket`."""

    type: str = ""
    source: str = ""

    @property
    def _program(self) -> str:
        return self.source if self.type == "fuse" else self.type.removeprefix("fuse.")

    @property
    def name(self) -> str:
        return _NAMES.get(self._program, self.type)

    @property
    def is_bucket(self) -> bool:
        """Whether this shows a store of whole objects. Renaming a folder there is refused, or is many copies."""
        return self.type.partition(".")[0] == "fuse" and self._program not in _LIKE_A_DISK

    @property
    def is_smb(self) -> bool:
        return self.type in ("cifs", "smb3")

    @property
    def is_nfs(self) -> bool:
        return self.type in ("nfs", "nfs4")

    @property
    def reports_late(self) -> bool:
        """Whether a full disk is reported at a later write, when earlier bytes are already lost."""
        return self.is_nfs or self.is_smb or self.type in ("ceph", "lustre")

    @property
    def uploads_later(self) -> bool:
        """Whether `fsync` and `close` may return before the store has the data. rclone does not show its cache mode."""
        return self._program in ("rclone", "drive")

    @property
    def keeps_trash(self) -> bool:
        """Whether a deleted file still counts against the quota, unless it is emptied first."""
        return self._program == "drive"


def file_system_of(file: str | int) -> FileSystem:
    """Describe the file system that holds a descriptor or a path, which need not exist."""
    with suppress(OSError):
        try:
            device = os.stat(file).st_dev
        except FileNotFoundError:
            device = os.stat(nearest_existing(str(file))).st_dev
        if device not in _by_device:
            mount = mount_at(file if isinstance(file, str) else f"/proc/self/fd/{file}", device)
            _by_device[device] = FileSystem() if mount is None else FileSystem(mount.type, mount.source)
        return _by_device[device]
    return FileSystem()
