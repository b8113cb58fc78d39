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
    if situation.says("ibv_reg_mr", "ibv_create"):
        if situation.on("docker", "compose"):
            yield Fix("Let InfiniBand lock memory, with this option of `docker run`.", "--ulimit memlock=-1")
        yield from situation.raise_limit("Let InfiniBand lock memory.", "l", "MEMLOCK")
    elif situation.says("NET/IB"):
        yield Fix("Check the InfiniBand ports of both nodes, and exclude any that is down.", situation.shell("ibstat"))
        yield from situation.set_variables("Or do without InfiniBand, which is slower.", NCCL_IB_DISABLE="1")
    if not {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"} & situation.job.environment.keys():
        yield Fix(
            "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the network interface that connects the nodes.",
            situation.shell("Get-NetAdapter" if situation.on("windows") else "ip -brief address"),
        )
    address, port = map(situation.job.environment.get, ("MASTER_ADDR", "MASTER_PORT"))
    yield Fix(
        "Check that MASTER_ADDR is rank 0's address, and that the other nodes can reach its port as the job starts.",
        situation.shell("nc -vz {address} {port}", address=address, port=port),
    )
    if "nccl" in situation.message.lower():
        yield from situation.set_variables("Have NCCL log what it tries.", NCCL_DEBUG="INFO")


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
