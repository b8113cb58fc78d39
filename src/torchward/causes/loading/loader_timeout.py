from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.loading import WITHOUT_WORKERS
from torchward.causes.signs import Priority, certain, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("AF_UNIX"):
        yield from situation.set_variables(
            "Workers send batches through a socket in TMPDIR, whose path is too long.", TMPDIR="/tmp"
        )
        return
    yield Fix("If the workers are only slow, raise the DataLoader's `timeout`, or copy the data to a local disk.")
    yield from situation.add_option("To see where they are stuck", "--hang-timeout", "2m")
    yield WITHOUT_WORKERS


CAUSE = Cause(
    id="loader-timeout",
    summary="The DataLoader waited for a batch that never came.",
    explanation="""The workers are alive but did not send a batch in time. They are waiting on slow storage, are
    deadlocked on a lock that was held during the fork, or failed in the thread that sends their batches.""",
    signs=(
        certain("DataLoader timed out after", priority=Priority.SIDE_EFFECT),
        likely("AF_UNIX path too long"),
    ),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.STALL,
)
