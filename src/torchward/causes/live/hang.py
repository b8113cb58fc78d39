from collections.abc import Iterator

from torchward.causes.cause import Cause, Trait
from torchward.causes.situation import Situation
from torchward.findings import Fix


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Compare the processes' stacks: the one that differs is holding up the rest.")
    yield Fix(
        "If it is a DataLoader worker, spawn the workers.", 'DataLoader(dataset, ..., multiprocessing_context="spawn")'
    )
    yield Fix("If the job was only in a long quiet step, raise --hang-timeout.")


CAUSE = Cause(
    id="hang",
    summary="The job is alive but has stopped making progress.",
    explanation="""A deadlock, a dead network mount, or ranks that wait for each other in different collectives hold the
    machine and print nothing. `torchward run --hang-timeout` notices, takes every process's stack, and ends the
    attempt.""",
    signs=(),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.STALL,
)
