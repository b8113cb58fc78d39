from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.distributed import READ_ALL_RANKS
from torchward.causes.signs import COMMUNICATING, Priority, certain, errno, likely, winerror

_BETWEEN_RANKS = (COMMUNICATING, "gloo", "NCCL", "c10d", "TCPStore", "DistNetworkError", "socketStartConnect")
# On a host without IPv6, c10d reports these for its first try, and then connects.
_HARMLESS = (
    errno(97),
    errno(99),
    winerror(10049),
    "IPv6 network addresses",
    "is not yet listening",
    "hostname of the client socket",
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    if "ibv_reg_mr" in situation.message or "ibv_create" in situation.message:
        yield Fix("Let InfiniBand lock memory (in Docker, --ulimit memlock=-1).", "ulimit -l unlimited")
    elif "NET/IB" in situation.message:
        yield Fix("Check the InfiniBand ports of both nodes, and exclude any that is down.", "ibstat")
    yield Fix(
        "From another node, while the job starts, check that rank 0 can be reached.",
        'nc -vz "$MASTER_ADDR" "$MASTER_PORT"',
    )
    yield Fix(
        "Set the interface that connects the nodes (`ip addr` lists them), and turn on NCCL's logging.",
        "export NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0 NCCL_DEBUG=INFO",
    )


CAUSE = Cause(
    id="network-fault",
    summary="The ranks could not reach each other over the network.",
    explanation="""The ranks cannot connect because of a wrong `MASTER_ADDR`, a firewall, the wrong network interface
    (such as `docker0`) or a failing InfiniBand link. The errors look the same if rank 0 died before the others
    connected.""",
    signs=(
        certain(
            "NET/IB : Got completion * error",
            "NET/IB: Got completion * status",
            "NET/IB/GIN: Got completion * status",
            "NET/IB : * async fatal event",
            "NET/IB : Attempted to connect incompatible devices",
            "No usable listening interface found",
            "exceeded error retry count",
            "NET/IB : Got async event : port error",
            "IBV_WC_RETRY_EXC_ERR",
            "NCCL WARN Call to ibv_* failed",
            "Call to ibv_* failed with error",
            "no socket interface found",
            "NET/Socket : no interface found",
            "NET/OFI Request * completed with error",
            "Unable to find address for",
            unless=("ibv_open_device", "ibv_get_async_event"),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            errno(110),
            errno(111),
            errno(113),
            errno(101),
            winerror(10060),
            winerror(10061),
            "Name or service not known",
            "Temporary failure in name resolution",
            "Software caused connection abort",
            given=_BETWEEN_RANKS,
            unless=(*_HARMLESS, "ConnectionPool(host", "urlopen error"),
            or_else=("peer-lost",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "The client socket has timed out after",
            "The client socket has failed to connect to any network address",
            "connectFullMesh failed",
            "pair.cc:#] Connect timeout",
            "makeDeviceFor*: unsupported gloo device",
            "timed out connecting:",
            "RuntimeError: connect() timed out",
            "RuntimeError: Connection timed out",
            "RuntimeError: No route to host",
            "ValueError: host not found: Name or service",
            "ValueError: host not found: Temporary failure",
            "RuntimeError: Network is unreachable",
            "socketStartConnect: Connect to * failed",
            "socketPollConnect",
            "Call to connect returned * exceeded",
            "UCX ERROR * Destination is unreachable",
            "NCCL WARN *Connect to * failed",
            or_else=("peer-lost",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely("Proxy Call to rank # failed (Connect)", or_else=("shm-exhausted",), priority=Priority.LAST_RESORT),
        likely("DistNetworkError", "RendezvousConnectionError", or_else=("peer-lost",), priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
    confirm=lambda situation: READ_ALL_RANKS,
    restart_helps=True,
)
