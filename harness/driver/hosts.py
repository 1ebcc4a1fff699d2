"""A machine that runs ranks, and where each rank of a world sits among several."""

import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import psutil

from harness import devices
from harness.driver import deaths, procfs
from harness.driver.launcher import Launcher, Needs

# In the order in which the fork server takes them.
LINES = ("lifeline", "stdout", "stderr", "channel", "stacks")


class Host(Protocol):
    """A machine that runs ranks, as the driver asks things of it."""

    interface: str  # the network interface for the ranks' traffic

    def start_rank(
        self, launcher: Launcher, rank: int, needs: Needs, shared: Sequence[int]
    ) -> dict[str, int]:
        """Start a rank, and return the driver's end of each of ``LINES``."""

    def signal(self, pid: int, number: int) -> None: ...

    def kill_group(self, pid: int) -> None: ...

    def sent_if_asleep(self, pid: int) -> int | None:
        """The bytes that gloo has sent from the process, or None if one of its threads runs."""

    def dying(self, pids: Sequence[int]) -> list[int]:
        """The ranks among ``pids`` that will never run again, reaped or not."""

    def device_count(self, kind: str) -> int: ...

    def check(self) -> None:
        """Raises ``NodeLost`` if the machine has gone."""


class LocalHost:
    """The machine that this process is on."""

    def __init__(self, interface: str = devices.LOOPBACK) -> None:
        self.interface = interface

    def start_rank(
        self, launcher: Launcher, rank: int, needs: Needs, shared: Sequence[int]
    ) -> dict[str, int]:
        pairs = {
            name: [end.detach() for end in socket.socketpair()]
            if name in ("lifeline", "channel")
            else os.pipe()
            for name in LINES
        }
        try:
            launcher.launch(rank, [*(far for _, far in pairs.values()), *shared], needs)
        except BaseException:
            for near, _ in pairs.values():
                os.close(near)
            raise
        finally:
            for _, far in pairs.values():
                os.close(far)
        return {name: near for name, (near, _) in pairs.items()}

    def signal(self, pid: int, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    def kill_group(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)

    def sent_if_asleep(self, pid: int) -> int | None:
        try:
            if os.path.isdir("/proc/self/task"):
                return procfs.sent_if_asleep(pid)
            return None if psutil.Process(pid).status() == psutil.STATUS_STOPPED else 0
        except (OSError, psutil.Error):
            return None

    def dying(self, pids: Sequence[int]) -> list[int]:
        return deaths.dying_ranks(pids)

    def device_count(self, kind: str) -> int:
        return devices.named(kind).count()

    def check(self) -> None:
        """Do nothing: this machine is here for as long as anyone can ask."""


def listen(address: str) -> socket.socket:
    """Listen on a port that the system chooses."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family, backlog=1024)


class Machines(NamedTuple):
    """The machines of a run. The first is this one."""

    hosts: Sequence[Host] = (LocalHost(),)
    address: str = "127.0.0.1"  # by which the others reach this one
    listen_on: str = "127.0.0.1"
    # This process's variables when the run began. Other machines keep their own instead.
    inherited: dict[str, str] | None = None

    def seats(self, world_size: int) -> list[devices.Seat]:
        """Place the ranks on the machines.

        Consecutive ranks share a machine, and the machines get as equal a number as can be.
        """
        nodes = min(len(self.hosts), world_size)
        counts = [len(range(node, world_size, nodes)) for node in range(nodes)]
        return [
            devices.Seat(sum(counts[:node]) + local, world_size, local, count, node, nodes)
            for node, count in enumerate(counts)
            for local in range(count)
        ]
