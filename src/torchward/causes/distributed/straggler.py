from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    if not situation.says("compute"):
        yield Fix("If the time goes to data, give that rank's DataLoader more workers, and check its node's storage.")
        yield Fix("Share the costly samples, such as long sequences, evenly between the ranks.")
    if not situation.says("loading data"):
        yield Fix("Look for work that only this rank does in each step, such as logging, or for larger batches on it.")
        text = "On its node, look for other processes, and for a GPU that is throttled."
        yield Fix(text, None if situation.on("macos") else situation.shell("nvidia-smi -q -d PERFORMANCE,PIDS"))
    if situation.on("slurm"):
        yield Fix("If the same node is slow in other jobs, leave it out with the --exclude option of sbatch.")


CAUSE = Cause(
    id="straggler",
    summary="One rank is slower than the others, which wait for it in every step.",
    explanation="""Ranks meet in each step's collectives, so the job runs at the pace of the slowest. `torchward run`
    warns of such a rank, and says what it costs and whether its time goes to data or to compute. In a log, it shows
    only if NVIDIA's straggler detection has ended the job.""",
    signs=(likely("Detected stragglers. Terminating training"),),
    fixes=_fixes,
    restart_helps=True,
)
