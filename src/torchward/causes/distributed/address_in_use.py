import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import RAISED, Priority, certain, errno, likely, winerror

_TAKEN = (errno(98), winerror(10048), "EADDRINUSE")
_CANNOT_LISTEN = "The server socket has failed to listen on any local network address"


def _fixes(situation: Situation) -> Iterator[Fix]:
    found = re.search(r"(?:port: |\]:|0\.0\.0\.0:|\d', )(\d{2,5})\b", situation.message)
    port = int(found[1]) if found else None
    command = situation.job.command
    if situation.says("attempting to bind on address"):  # This is from asyncio, so the port is a web server's.
        yield Fix("Give the server another port.")
    elif situation.raised_in("/elastic/") or "torchrun" in "".join(command[:1]):
        # torchrun takes its port from its own options, and ignores MASTER_PORT.
        is_plain = "torchrun" in "".join(command[:1]) and not re.search("master.port|rdzv|nnodes", " ".join(command))
        free_port = situation.rerun(command=(command[0], "--standalone", *command[1:])) if is_plain else None
        yield Fix("Give torchrun another --master-port. On one machine, --standalone picks a free one.", free_port)
    elif situation.on("slurm"):
        yield Fix("Give each job its own port.", "export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))")
    elif situation.is_here:
        yield Fix("Choose another port: in MASTER_PORT, in the script's init_method, or in its launcher's options.")
    else:
        yield Fix("Choose another port: with torchrun's --master-port, in MASTER_PORT, or in the script's init_method.")
    holder = "Get-NetTCPConnection -LocalPort {port}" if situation.on("windows") else "lsof -i :{port}"
    yield Fix(
        "Or stop what is using the port. It is often a rank left over from an earlier run.",
        situation.shell(holder, port=port)
        or situation.shell("Get-NetTCPConnection" if situation.on("windows") else "ss -ltnp"),
    )


CAUSE = Cause(
    id="address-in-use",
    summary="A port that the job needs, usually the rendezvous port, is already in use.",
    explanation="""Rank 0 listens on `MASTER_PORT`, which is 29500 by default. Another job on the machine is using that
    port, a rank from an earlier run is still alive, or two processes both think that they are rank 0.""",
    signs=(
        certain(*_TAKEN, given=(RAISED,)),
        certain(*_TAKEN, unless=("[c10d]",)),
        likely(_CANNOT_LISTEN, given=(RAISED,), unless=(errno(13), errno(99))),
        # Each of torchrun's agents on one host tries to be the server, and all but one log this and continue.
        likely(*_TAKEN, _CANNOT_LISTEN, unless=(errno(13), errno(99)), priority=Priority.LAST_RESORT),
        likely("Stop_waiting response is expected"),
    ),
    fixes=_fixes,
    restart_helps=True,
    later_errors="process group",
)
