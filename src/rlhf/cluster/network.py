"""Chooses the network interface on which a rank listens for the others.

Left to itself, gloo listens on the address that the host's name resolves to. Debian and Ubuntu make that 127.0.1.1,
which no other node can reach.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from rlhf.errors import UserError

SPANS_NODES = "RLHF_SPANS_NODES"  # set where ranks on one node may have engines on another
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def stay_on_loopback() -> None:
    """Keeps the ranks of a run on one machine from listening to the network."""
    for library in ("GLOO",) if SPANS_NODES in os.environ else ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", _interface_of("127.0.0.1"))


def choose_interface(store: dist.Store, rank: int, size: int) -> None:
    """Gives gloo the interface that leads to the first rank, unless the user has named one.

    The first rank's own node may reach that rank over loopback, and then takes the interface that leads to another.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    if _GLOO_INTERFACE in os.environ:
        return
    if _is_loopback(own):
        others = (store.get(f"address/{other}").decode() for other in reversed(range(size)))
        own = _address_towards(next((address for address in others if not _is_loopback(address)), own))
    os.environ[_GLOO_INTERFACE] = _interface_of("127.0.0.1" if _is_loopback(own) else own)


def _address_towards(host: str) -> str:
    """Returns the address from which this machine reaches the host. Connecting a UDP socket sends nothing."""
    failure = None
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except OSError as error:
            failure = error
    raise UserError(f"This node has no route to {host}: {failure}. Check MASTER_ADDR.")


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address.partition("%")[0] for entry in entries):
            return name
    raise UserError(f"No network interface has the address {address}. Name one in {_GLOO_INTERFACE}, such as eth0.")
