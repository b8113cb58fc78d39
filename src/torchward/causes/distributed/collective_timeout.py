import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.distributed import READ_ALL_RANKS
from torchward.causes.signs import COMMUNICATING, Priority, certain, in_frames, likely
from torchward.findings.units import format_time

_CONNECTING = in_frames("while the ranks connect", r"rendezvous|:init_process_group")
_AT_THE_START = ("clients joined", "initializing process group", "members to join", "RendezvousTimeoutError")


def _details(situation: Situation) -> Iterator[str]:
    if waited := re.search(r"(?:Timeout\(ms\)=|waiting )(\d{1,12})", situation.message):
        yield f"It waited {format_time(int(waited[1]) / 1000)}. The rank that reports this is not the late one."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if any(word in situation.message for word in _AT_THE_START):
        yield Fix("Not all ranks arrived. Start every node, each with the same address, port and number of nodes.")
        yield READ_ALL_RANKS
        return
    yield Fix("Give every rank the same number of batches, and call no collective under `if rank == 0`.")
    yield Fix(
        "If one rank does slow work alone, such as saving or evaluating, give `init_process_group` a longer timeout.",
        "timeout=datetime.timedelta(hours=2)",
    )
    if situation.under_run:
        return
    yield from situation.add_option("To have the late rank and its line named", "--hang-timeout", "5m")
    yield Fix("If NCCL wrote flight-recorder dumps, `torchward explain` names the late rank from their folder.")
    yield READ_ALL_RANKS


CAUSE = Cause(
    id="collective-timeout",
    summary="Ranks waited in a collective for a rank that never joined it.",
    explanation="""Every rank must make the same collective calls in the same order. One rank was slow, stuck, in
    another branch or out of batches, and the others timed out. The ranks that report the timeout are usually the
    healthy ones.""",
    signs=(
        certain(
            "Watchdog caught collective operation timeout",
            "ran for # milliseconds before timing out",
            "Timed out waiting #ms for * operation to complete",
            "failed to pass monitoredBarrier",
            "timed out in monitoredBarrier",
            "Timeout at NCCL work",
            "Caught collective operation timeout",
            or_else=("peer-lost",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "Timed out initializing process group in store based barrier",
            "Timed out after # seconds waiting for clients",
            "Timed out waiting on barrier on rank",
            "timed out waiting for all # members to join",
            "Wait timeout for key(s)",
            "watchdog got stuck for",
            "Heartbeat monitor timed out",
            "Received a dump signal due to a collective timeout",
            "Observed flight recorder dump signal from another rank",
            "wait timeout after #ms",
            "RendezvousTimeoutError",
            "RuntimeError: Socket Timeout",
            "DistStoreError: Socket Timeout",
            "got error: Socket Timeout",
            "Application timeout caused pair closure",
            or_else=("network-fault", "peer-lost"),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "Operation timed out",
            "Wait timeout",
            "Read timeout",
            during=(COMMUNICATING,),
            unless=(_CONNECTING,),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "NCCL communicator was aborted",
            "NCCL operations have failed or timed out",
            or_else=("peer-lost", "network-fault"),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    details=_details,
    confirm=lambda situation: READ_ALL_RANKS,
    follows=("loader-timeout", "worker-crash", "shm-exhausted"),
    restart_helps=True,
    traits=Trait.RANK_TIMEOUT,
)
