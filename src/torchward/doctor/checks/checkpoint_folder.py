"""Run the checks of the checkpoint folder together, so that one fault gives one finding."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.doctor.check import Check
from torchward.doctor.checks.file_size import check_file_size
from torchward.doctor.checks.inodes import check_inodes
from torchward.doctor.checks.quota import check_quota
from torchward.doctor.checks.space import check_space
from torchward.doctor.checks.write import check_write
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts
from torchward.doctor.facts.job import Job
from torchward.host.limits import Limit

if TYPE_CHECKING:
    from torchward.host.quota import Quota


def check_folder(
    job: Job, folder: FolderFacts, checkpoint: CheckpointSize | None, file_size: Limit, quotas: Sequence["Quota"] = ()
) -> list[Check]:
    """If the write fails, return only that check, with the numbers from the check that found the same cause."""
    write = check_write(job, folder)
    others = [
        check_space(job, folder, checkpoint),
        check_inodes(job, folder, checkpoint),
        check_quota(job, folder, checkpoint, quotas),
        check_file_size(job, folder, checkpoint, file_size),
    ]
    if (refused := write.finding) is None:
        return [write, *others]
    if with_numbers := next((c.finding for c in others if c.finding and c.finding.cause == refused.cause), None):
        refused = replace(refused, details=(with_numbers.summary, *with_numbers.details), fixes=with_numbers.fixes)
    return [replace(write, finding=refused)]
