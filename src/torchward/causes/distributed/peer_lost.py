from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.distributed import READ_ALL_RANKS
from torchward.causes.signs import COMMUNICATING, Priority, errno, likely, winerror


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("nothing is heard"):
        yield Fix("Check that the node is up, and that it can reach the network and the record's folder.")
    elif situation.says("killed by SIGKILL"):
        yield Fix("Find out who killed it: the kernel's OOM killer, the scheduler or a person.")
    elif situation.says("(pid "):
        yield Fix("Read the last lines that this rank wrote.")
    else:
        yield READ_ALL_RANKS
        if not situation.under_run:
            yield Fix("To keep each rank's output next time, give torchrun these options.", "--log-dir logs --tee 3")
    if situation.on("slurm"):
        command = situation.shell("sacct --format=JobID,State,MaxRSS")
        yield Fix("If no rank logged an error, one was killed. See how each step ended.", command)
    elif not situation.on("windows", "macos"):
        command = situation.shell("sudo dmesg -T | tail -30")
        yield Fix("If no rank logged an error, one was killed. Check the kernel's log on its node.", command)


CAUSE = Cause(
    id="peer-lost",
    summary="Another rank went away. The reason is in that rank's log, not in this one.",
    explanation="""When one rank dies, every other rank reports that its connection was closed. These errors come from
    the surviving ranks, and torchrun's table of failures often names a survivor too.""",
    signs=(
        likely(
            "Connection closed by peer",
            "Connection closed by remote peer",
            "remote process exited or there was a network error",
            "remote process exiting prematurely",
            "ncclRemoteError",
            "failed to recv, got 0 bytes",
            "Connection was likely closed. Did the remote server shutdown or crash",
            "TCPStore server has shut down too early",
            "RendezvousClosedError",
            "pair.cc:#] Socket closed",
            "Socket unexpectedly closed",
            or_else=("network-fault",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            errno(104),
            errno(32),
            winerror(10054),
            given=(COMMUNICATING, "gloo", "NCCL", "c10d", "TCPStore", "DistNetworkError", "DistStoreError"),
            or_else=("network-fault",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "RuntimeError: Connection reset by peer",
            "failed to send a keep-alive heartbeat to the rendezvous",
            or_else=("network-fault", "collective-timeout"),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    confirm=lambda situation: READ_ALL_RANKS,
    restart_helps=True,
    traits=Trait.LOST_PEER,
)
