"""This user's disk quota, from the system's own tools: `lfs quota` on Lustre, and `quota` for local disks and NFS.

Quotas on a folder (XFS and ext4 projects, CephFS, ZFS datasets) need nothing here: they show as the file system's size.
"""

import os
import re
import sys
from dataclasses import dataclass

from torchward.host.mounts import Mount
from torchward.host.programs import output_of

TIMEOUT_SECONDS = 1

# Both tools print "used, soft limit, hard limit, grace" for kilobytes, then for files. A star marks an excess, and
# Lustre's brackets a total to which some server did not answer.
_ALLOWANCE = r"\s+\[?(\d+)[\]*]*\s+(\d+)\s+(\d+)\s+\S+"
_ROW = re.compile(_ALLOWANCE * 2 + r"[ \t]*$", re.MULTILINE | re.ASCII)


@dataclass(frozen=True)
class Allowance:
    """None is no limit. `soft` may be passed for a grace period; `hard` never."""

    used: int
    soft: int | None
    hard: int | None


@dataclass(frozen=True)
class Quota:
    owner: str
    bytes: Allowance
    files: Allowance


def read_quotas(mount: Mount, group: int) -> list[Quota]:
    """The quotas on `mount` of this user, and of the `group` that will own new files. Empty without the tool."""
    if sys.platform == "win32" or mount.in_memory:
        return []
    quotas = []
    for owner, flag, number in (("user", "-u", os.geteuid()), ("group", "-g", group)):
        if mount.type == "lustre":
            command = ["lfs", "quota", "-q", flag, str(number), mount.point]
        else:
            command = [
                "quota",
                "--verbose",
                "--no-wrap",
                "--raw-grace",
                f"--filesystem={mount.point}",
                flag,
                str(number),
            ]
        try:
            quota = parse_quota(owner, output_of(command, TIMEOUT_SECONDS))
        except OSError:
            break
        if quota is not None:
            quotas.append(quota)
    return quotas


def parse_quota(owner: str, output: str) -> Quota | None:
    """None unless `output` has a row that sets a limit."""
    if not (row := _ROW.search(output)):
        return None
    used, soft, hard, files, soft_files, hard_files = map(int, row.groups())
    if not (soft or hard or soft_files or hard_files):
        return None
    return Quota(
        owner,
        Allowance(used * 1024, soft * 1024 or None, hard * 1024 or None),
        Allowance(files, soft_files or None, hard_files or None),
    )
