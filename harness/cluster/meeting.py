"""How the processes that torchrun started find each other, through its store.

Anyone can write to that store, so it carries only a port number and plain text.
"""

import contextlib
import datetime
import importlib.metadata
import ipaddress
import os
import platform
import socket
import time
from typing import TYPE_CHECKING, NamedTuple

import psutil

from harness import devices
from harness._util.text import shorten
from harness.cluster import agent, channel
from harness.cluster.node import Node
from harness.driver.hosts import LocalHost, Machines, listen
from harness.errors import HarnessError
from harness.wire import messages

if TYPE_CHECKING:
    from torch.distributed import Store

JOIN_SECONDS = 300.0


class Launch(NamedTuple):
    """What torchrun told this process."""

    node: int
    nodes: int
    local_rank: int
    address: str

    @classmethod
    def current(cls) -> "Launch | None":
        variables = os.environ
        if variables.get("TORCHELASTIC_RUN_ID", devices.RUN_ID) == devices.RUN_ID:
            return None
        return cls(
            node=int(variables["GROUP_RANK"]),
            nodes=int(variables["GROUP_WORLD_SIZE"]),
            local_rank=int(variables["LOCAL_RANK"]),
            address=variables["MASTER_ADDR"],
        )


def gather_nodes(launch: Launch) -> tuple[Machines, list[Node]]:
    """Wait on node 0 for the other nodes to join."""
    if launch.nodes == 1:
        return Machines(), []
    key, store = channel.shared_key(), _store()
    listen_on = _listening_address(launch.address)
    nodes: dict[int, Node] = {}
    give_up = time.monotonic() + JOIN_SECONDS
    with listen(listen_on) as listener:
        store.set("port", str(listener.getsockname()[1]))
        while missing := sorted({*range(1, launch.nodes)} - {*nodes}):
            if store.check(["refusal"]):
                refusal = shorten(store.get("refusal").decode(errors="replace"), 500)
                raise HarnessError(ascii(refusal)[1:-1])  # no escape codes from a stranger
            if time.monotonic() > give_up:
                raise HarnessError(f"node {missing[0]} did not join within {JOIN_SECONDS:g} s.")
            with contextlib.suppress(TimeoutError):
                connection = channel.accept(listener, key, 0.2)
                number, name, interface, facts = messages.receive(connection)
                nodes[number] = Node(connection, key, f"node {number} ({name})", interface)
                _check_alike(number, facts)
                here = _interface(connection)
    hosts = [nodes[number] for number in sorted(nodes)]
    return Machines([LocalHost(here), *hosts], launch.address, listen_on, dict(os.environ)), hosts


def join(launch: Launch) -> int:
    """Join node 0 and host its ranks. Returns the run's exit status when it has ended."""
    store = _store()
    try:
        key = channel.shared_key()
        connection = channel.connect((launch.address, int(store.get("port"))), key)
    except (HarnessError, OSError) as error:
        refusal = (
            f"node {launch.node} could not join node 0: {error}. Each node must reach the first "
            f"directly, and have the same {channel.KEY_VARIABLE}, or else the same key file."
        )
        store.set("refusal", refusal)
        raise HarnessError(refusal) from None
    greeting = launch.node, socket.gethostname(), _interface(connection), _facts()
    connection.sendall(messages.encode(greeting))
    return agent.serve(connection, key)


_stores: "list[Store]" = []  # node 0 may be its host, and the others may read it late


def _store() -> "Store":
    import torch.distributed as dist

    try:
        store, _, _ = next(
            dist.rendezvous("env://", timeout=datetime.timedelta(seconds=JOIN_SECONDS))
        )
    except dist.DistError as error:
        raise HarnessError(f"torchrun's store cannot be reached: {error}") from None
    _stores.append(store)
    return dist.PrefixStore(f"harness/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)


def _facts() -> dict[str, str]:
    """Return what must be the same on all nodes, since code travels as bytecode and as paths."""
    return {
        "working directory": os.getcwd(),
        "Python": ".".join(platform.python_version_tuple()[:2]),
        **{name: importlib.metadata.version(name) for name in ("torch", "sharding-harness")},
    }


def _check_alike(node: int, theirs: dict[str, str]) -> None:
    for name, ours in _facts().items():
        if theirs.get(name) != ours:
            raise HarnessError(
                f"every node needs the same {name}, but node 0 has {ours} and node {node} has "
                f"{theirs.get(name)}."
            )


def _interface(connection: socket.socket) -> str:
    """Return the network interface by which this machine reaches the other."""
    own = connection.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            return name
    return devices.LOOPBACK


def _listening_address(master: str) -> str:
    """Choose where to listen: on all interfaces, unless the user named loopback.

    A machine's own name may mean loopback there.
    """
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(address := master.replace("localhost", "127.0.0.1")).is_loopback:
            return address
    families = {family for family, *_ in socket.getaddrinfo(master, None)}
    return "0.0.0.0" if socket.AF_INET in families else "::"
