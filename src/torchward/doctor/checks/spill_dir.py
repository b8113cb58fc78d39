"""Is the spill folder on another disk than the checkpoints?"""

from torchward.doctor.check import AT_RISK, Check
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.findings import Fix


def warn_of_same_disk(job: Job, spill: FolderFacts) -> Check:
    return Check("spill", f"{spill.path} and {job.checkpoint_dir} are both on {spill.space.mount}", "df").with_finding(
        "disk-full",
        AT_RISK,
        "The spill folder is on the same disk as the checkpoints, so it will be full when they are.",
        situation_at(job, spill),
        fixes=[Fix("Give --spill-dir a folder on another disk.")],
        catalogue_fixes=False,
    )
