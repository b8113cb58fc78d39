"""Do the checkpoints fit in the user's and the group's quota?"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchward.doctor.check import Check, worst
from torchward.doctor.checks.inodes import check_free_files
from torchward.doctor.checks.space import check_free_bytes
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts
from torchward.doctor.facts.job import Job
from torchward.findings.units import count, format_size

if TYPE_CHECKING:
    from torchward.host.quota import Quota


def check_quota(job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, quotas: Sequence["Quota"]) -> Check:
    """Report the worst limit. A soft limit can be exceeded for a grace period, so it is at most a warning."""
    checks = []
    for quota in quotas:
        for allowance, judge, show in (
            (quota.bytes, check_free_bytes, format_size),
            (quota.files, check_free_files, lambda files: count(files, "file")),
        ):
            for kind, limit in (("hard", allowance.hard), ("soft", allowance.soft)):
                if limit is None:
                    continue
                name = f"the {quota.owner}'s {kind} quota on {folder.space.mount}"
                check = Check("quota", f"{show(allowance.used)} of {show(limit)} used, {name}", "quota")
                check = judge(check, "disk-quota", name, job, folder, checkpoint, max(0, limit - allowance.used))
                checks.append(check.as_warning() if kind == "soft" else check)
    return worst(checks) if checks else Check("quota", f"none reported on {folder.space.mount}")
