from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("never entered"):
        yield Fix("Find out what that rank waits for at that line. The other ranks only wait for it.")
    elif situation.says("every rank entered"):
        yield from situation.set_variables("Have NCCL log its connections and errors.", NCCL_DEBUG="INFO")
        yield Fix("Check each node's network links, and its kernel log for errors of a GPU.")
    else:
        yield Fix("Compare the processes' stacks: the one that differs is holding up the rest.")
    if situation.says("DataLoader") or not situation.message:
        text = "If a DataLoader worker is stuck, have the DataLoader spawn its workers."
        yield Fix(text, 'multiprocessing_context="spawn"')
    if situation.uses("--hang-timeout"):
        yield Fix("If the job was only in a long quiet step, raise --hang-timeout.")
    else:
        yield from situation.add_option("To have such a job ended", "--hang-timeout", "10m")


CAUSE = Cause(
    id="hang",
    summary="The job is alive but has stopped making progress.",
    explanation="""The job keeps its machine but does no work, because of a deadlock, a dead network mount, or a rank
    that never reaches a collective. `torchward run` warns of it and says where each rank is. With `--hang-timeout` it
    also ends the attempt. `torchward explain` finds the rank in flight-recorder dumps.""",
    signs=(),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.STALL,
)
