"""Read disk quotas with the system's tools: `lfs quota` on Lustre, and `quota` for local disks and NFS.

Folder quotas (XFS and ext4 projects, CephFS, ZFS datasets) need no tool: they appear as the file system's size.
"""

import os
import re
import sys
from dataclasses import dataclass

from torchward.host.disks.mounts import Mount
from torchward.host.programs import output_of

TIMEOUT_SECONDS = 1

# Both tools print "used, soft limit, hard limit, grace" for kilobytes, then for files. A star marks an excess, and
# Lustre's brackets mark a total that is incomplete because a server did not answer.
_ALLOWANCE = r"\s+\[?(\d+)[\]*]*\s+(\d+)\s+(\d+)\s+\S+"
_ROW = re.compile(_ALLOWANCE * 2 + r"[ \t]*$", re.MULTILINE | re.ASCII)


@dataclass(frozen=True)
class QuotaLimit:
    """None means no limit. `soft` may be exceeded for a grace period; `hard` cannot be exceeded."""

    used: int
    soft: int | None
    hard: int | None


@dataclass(frozen=True)
class Quota:
    owner: str
    bytes: QuotaLimit
    files: QuotaLimit


def read_quotas(mount: Mount, group: int) -> list[Quota]:
    """Read the quotas of this user and of the `group` that will own new files. Empty if the tool is missing."""
    if sys.platform == "win32" or mount.in_memory:
        return []
    quotas = []
    for owner, flag, number in (("user", "-u", str(os.geteuid())), ("group", "-g", str(group))):
        if mount.type == "lustre":
            command = ["lfs", "quota", "-q", flag, number, mount.point]
        else:
            command = ["quota", "--verbose", "--no-wrap", "--raw-grace", f"--filesystem={mount.point}", flag, number]
        try:
            quota = parse_quota(owner, output_of(command, TIMEOUT_SECONDS))
        except OSError:
            break
        if quota is not None:
            quotas.append(quota)
    return quotas


def parse_quota(owner: str, output: str) -> Quota | None:
    """Return None unless `output` has a row that sets a limit."""
    if not (row := _ROW.search(output)):
        return None
    used, soft, hard, files, soft_files, hard_files = map(int, row.groups())
    if not (soft or hard or soft_files or hard_files):
        return None
    return Quota(
        owner,
        QuotaLimit(used * 1024, soft * 1024 or None, hard * 1024 or None),
        QuotaLimit(files, soft_files or None, hard_files or None),
    )
