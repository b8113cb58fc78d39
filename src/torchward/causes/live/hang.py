from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Compare the processes' stacks: the one that differs is holding up the rest.")
    yield Fix(
        "If it is a DataLoader worker, spawn the workers.", 'DataLoader(dataset, ..., multiprocessing_context="spawn")'
    )
    yield Fix("If the job was only in a long quiet step, raise --hang-timeout.")


CAUSE = Cause(
    id="hang",
    summary="The job is alive but has stopped making progress.",
    explanation="""The job keeps its machine but prints nothing, because of a deadlock, a dead network mount, or ranks
    that wait in different collectives. `torchward run --hang-timeout` detects this, dumps the stack of every process,
    and ends the attempt.""",
    signs=(),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.STALL,
)
