"""NCCL's rule that each member of a group has a device of its own.

NCCL makes a communicator for a group and a device, when the group is bound or first used, and all
members must do so in the same call. So they compare devices then, and later only if one moves.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist

from harness._util.callers import where
from harness.sim.machine import CPU, machine
from harness.sim.nccl.operations import Operation

_ADVICE = (
    "Give each rank a device of its own: call torch.cuda.set_device(local_rank) before the first "
    'collective, and put tensors there. Without it, "cuda" and the object collectives use cuda:0.'
)
_node = 0


class _Place(NamedTuple):
    node: int
    device_index: int


class Membership:
    """One rank's knowledge of which device each member of one group uses."""

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self.device: torch.device | None = None
        """The device of this rank's latest collective."""
        self.is_bound = False
        self._store, self.rank, self.size = store, rank, size
        self._places: dict[int, _Place] = {}  # by rank in the group
        self._collectives = 0
        self._message_device: torch.device | None = None
        self._unchecked_peers: set[int] = set()

    def connect(self, gloo: dist.ProcessGroupGloo, device: torch.device) -> None:
        """Compare devices. As on NCCL, this blocks until every member has come."""
        own = torch.tensor([self.rank, _node, machine.slot_of(device.index)], device=CPU)
        rows = [torch.empty_like(own) for _ in range(gloo.size())]  # which lacks absent ones
        dist.ProcessGroupGloo.allgather(gloo, [rows], [own]).wait()  # type: ignore[attr-defined]
        places = {rank: _Place(*place) for rank, *place in map(torch.Tensor.tolist, rows)}
        _refuse_duplicates(places)
        self.device, self._places = device, places

    def check_bound(self, call: Operation, device: torch.device) -> None:
        if self.is_bound and device != self.device:
            raise dist.DistBackendError(
                f"Tensor found on device {device} but backend constrained to {self.device}: "
                f"{call.name} got a tensor on {device}, but this rank's device is {self.device}. "
                "The group is bound to it, so put the tensor there, and keep it current with "
                f"torch.cuda.set_device. Called at {where()}."
            )

    def begin_collective(
        self, gloo: dist.ProcessGroupGloo, call: Operation, device: torch.device
    ) -> bool:
        """True if this rank changes its device, and must call ``confirm_move`` after the call."""
        self._collectives += 1
        if self.device is None:
            self.connect(gloo, device)
        # gloo may end a call without data at once, which would prove nothing about the peers.
        if device == self.device or not any(t.numel() for t in call.tensors):
            return False
        self._publish(f"move {self._collectives}", device)
        return True

    def confirm_move(self, call: Operation, device: torch.device) -> None:
        """A peer that stays sends nothing extra, so we learn of it by what it has not published.

        That is proof only for the peers without which the call could not have ended.
        """
        root, everyone = call.get("root_rank"), list(self._places)
        heard = everyone if root is None else [(root + (root == self.rank)) % self.size]
        moved = {rank: self._published(f"move {self._collectives}", rank) for rank in everyone}
        stayed = [rank for rank in heard if rank in moved and moved[rank] is None]
        places = {rank: place for rank, place in moved.items() if place is not None}
        _refuse_duplicates(places | {r: self._places[r] for r in stayed})
        if stayed:
            raise dist.DistBackendError(
                f"rank {self.rank} of the group went from {self.device} to {device} in "
                f"{call.name}, while rank {stayed[0]} kept its device. NCCL would hang. {_ADVICE} "
                f"Called at {where()}."
            )
        self.device, self._places = device, places

    def begin_message(self, device: torch.device) -> None:
        """Publish this rank's device in the store, since only two ranks take part."""
        if device != (self._message_device or self.device):
            self._publish("messages", device)
            self._message_device = device
            self._unchecked_peers = set(range(self.size)) - {self.rank}

    def confirm_message(self, peer: int) -> None:
        """Compare devices once a message has ended, when its peer has published its own."""
        if peer in self._unchecked_peers and self._message_device is not None:
            if theirs := self._published("messages", peer) or self._places.get(peer):
                ours = _Place(_node, machine.slot_of(self._message_device.index))
                _refuse_duplicates({self.rank: ours, peer: theirs})
            self._unchecked_peers.discard(peer)

    def _publish(self, topic: str, device: torch.device) -> None:
        self._store.set(f"{topic} of {self.rank}", f"{_node} {machine.slot_of(device.index)}")

    def _published(self, topic: str, rank: int) -> _Place | None:
        key = f"{topic} of {rank}"
        return _Place(*map(int, self._store.get(key).split())) if self._store.check([key]) else None


def _refuse_duplicates(places: Mapping[int, _Place]) -> None:
    first_at: dict[_Place, int] = {}
    for rank, place in sorted(places.items()):
        if (first := first_at.setdefault(place, rank)) != rank:
            index = place.device_index % len(machine.driver.slots_of_node)
            raise dist.DistBackendError(
                f"Duplicate GPU detected : rank {first} and rank {rank} both on CUDA device "
                f"cuda:{index}, counting ranks within the group. NCCL "
                f"refuses that. {_ADVICE} Called at {where()}."
            )


def install() -> None:
    global _node
    _node = int(os.environ.get("GROUP_RANK", 0))  # now, since a test may change the variable
