"""Choosing the network interface for a gloo group.

gloo listens on the address of the machine's host name. Debian, Ubuntu and many containers resolve that to loopback,
which no other node can reach. NCCL chooses for itself, so such a job works until something in it needs gloo.
"""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from torchward.checkpoint import internals
from torchward.findings.debug import debug
from torchward.host.procfs import read_text

_VARIABLE = "GLOO_SOCKET_IFNAME"
_KEY = "torchward/address/{rank}"
_SIOCGIFADDR = 0x8915


@contextmanager
def reachable_interface() -> Iterator[None]:
    """Have a gloo group that is made in this block use an interface that the other nodes reach. All ranks call this.

    The user's own choice stands, and so does a host name that resolves to a real address.
    """
    store = internals.default_store()
    own = _address_towards(internals.store_host(store) or os.environ.get("MASTER_ADDR", ""))
    store.set(_KEY.format(rank=dist.get_rank()), own or "-")
    name = None
    if sys.platform == "linux" and not os.environ.get(_VARIABLE) and not _host_name_is_reachable():
        # On the first node MASTER_ADDR may be that very host name. There, take the way to another node.
        others = (store.get(_KEY.format(rank=rank)).decode() for rank in reversed(range(dist.get_world_size())))
        own = own or next((_address_towards(other) for other in others if other != "-"), None)
        name = own and _interface_with(own)
    if not name:
        yield
        return
    debug("gloo uses %s, because this machine's host name does not resolve to an address that others reach", name)
    os.environ[_VARIABLE] = name
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def _host_name_is_reachable() -> bool:
    """gloo takes the first address of the name that it can bind, and loopback if there is none."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not ipaddress.ip_address(address[0]).is_loopback
    return False


def _address_towards(host: str) -> str | None:
    """Return this machine's address on the route to `host`, unless that is loopback. No packet is sent."""
    with suppress(OSError, UnicodeError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM) if host else ():
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                own: str = probe.getsockname()[0]
                return None if ipaddress.ip_address(own).is_loopback else own
    return None


def _interface_with(address: str) -> str | None:
    if sys.platform != "linux":
        return None
    import fcntl

    wanted = ipaddress.ip_address(address)
    if wanted.version == 6:
        rows = map(str.split, read_text("/proc/net/if_inet6").splitlines())
        return next((row[-1] for row in rows if row[0] == wanted.packed.hex()), None)
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                if fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(name).ljust(40, b"\0"))[20:24] == wanted.packed:
                    return name
    return None
