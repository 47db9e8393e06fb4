"""The interface over which a host's ranks reach their peers."""

import socket
from typing import NamedTuple

import psutil

from shardmesh_common.addresses import Address
from shardmesh_common.errors import OperatorError


class Interface(NamedTuple):
    name: str
    ip: str


def named_interface(name: str) -> Interface:
    interfaces = _interfaces()
    for interface in interfaces:
        if interface.name == name:
            return interface
    names = ", ".join(sorted({interface.name for interface in interfaces}))
    raise OperatorError(f"--interface {name} has no address on this host. Choose from: {names}.")


def interface_towards(scheduler: Address) -> Interface:
    """The one on the route to the scheduler. What the hostname resolves to is often useless."""
    try:
        routes = socket.getaddrinfo(*scheduler, type=socket.SOCK_DGRAM)
    except OSError:
        routes = []
    for family, kind, _, _, target in sorted(routes, key=lambda route: route[0]):  # IPv4 first
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # picks a route and sends nothing
                source = probe.getsockname()[0]
        except OSError:
            continue
        for interface in _interfaces():
            if interface.ip == source:
                return interface
    raise OperatorError(f"Cannot tell which interface leads to {scheduler}. Pass --interface NAME.")


def _interfaces() -> list[Interface]:
    return [
        Interface(name, address.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == family and "%" not in address.address
    ]
