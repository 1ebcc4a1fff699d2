"""Giving a process the host name of its simulated node, as Python sees it. It uses no torch.

The nodes' names all stand for loopback, and never reach a name server.
"""

import os
import platform
import re
import socket
from typing import Any

from harness._util.imports import once_imported
from harness._util.patching import wrap

LOOPBACK = "127.0.0.1"
_NAME = re.compile(r"sim-node\d+")


def name_of(node: int) -> str:
    return f"sim-node{node}"


def _address(host: object) -> object:
    return LOOPBACK if isinstance(host, str) and _NAME.fullmatch(host) else host


def _with_addresses(original: Any, *args: object, **kwargs: object) -> Any:
    return original(*map(_address, args), **{key: _address(v) for key, v in kwargs.items()})


def _with_address_pair(original: Any, own: socket.socket, address: object) -> Any:
    if isinstance(address, tuple) and address:
        address = _address(address[0]), *address[1:]
    return original(own, address)


def _resolve_in_stores(distributed: Any) -> None:
    """torch's store looks a name up in C++."""
    wrap(distributed.TCPStore, "__init__")(_with_addresses)


def become(node: int) -> None:
    own, system = name_of(node), os.uname()

    def full_name(original: Any, name: str = "") -> Any:
        return name or own if _NAME.fullmatch(name or own) else original(name)

    wrap(socket, "gethostname")(lambda _: own)
    wrap(socket, "getfqdn")(full_name)
    wrap(os, "uname")(lambda _: os.uname_result((system[0], own, *system[2:])))
    vars(platform)["_uname_cache"] = None
    for function in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr"):
        wrap(socket, function)(_with_addresses)
    for method in ("bind", "connect", "connect_ex"):
        wrap(socket.socket, method)(_with_address_pair)
    once_imported("torch.distributed", _resolve_in_stores)
