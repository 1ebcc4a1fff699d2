"""The ``world`` that a test or a function receives on each rank."""

import math
import numbers
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from harness.collectives.recording import CollectiveLog
from harness.errors import HarnessError
from harness.protocol import Gather
from harness.wire import parcels

if TYPE_CHECKING:
    from harness.rank.runtime import Runtime

Value = TypeVar("Value")


class World:
    """One rank's view of the ranks that run a test. The harness makes it; do not construct it."""

    rank: int
    """This rank, from 0 to ``size - 1``."""
    size: int
    """The number of ranks."""
    device: torch.device
    """The device that this rank owns."""
    backend: str
    """The backend of the default group."""
    seed: int
    """A number derived from the test, the same on all ranks."""

    def __init__(
        self, rank: int, size: int, device: torch.device, backend: str, runtime: "Runtime"
    ) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.backend = backend
        self.seed = 0
        self._runtime = runtime

    def mesh(self, *shape: int, names: Sequence[str] | None = None) -> DeviceMesh:
        """A device mesh over all ranks; 1-D without a shape. All ranks must call it.

        One dimension may be -1, as in ``reshape``. Equal calls in one test return one mesh.
        """
        resolved = _resolve_shape(shape, self.size)
        labels = None if names is None else (names,) if isinstance(names, str) else tuple(names)
        if labels is not None and len(labels) != len(resolved):
            raise ValueError(
                f"a mesh of shape {resolved} needs {len(resolved)} names, not {labels}."
            )
        mesh: DeviceMesh = self._runtime.once_per_test(
            (resolved, labels),
            lambda: init_device_mesh(self.device.type, resolved, mesh_dim_names=labels),
        )
        return mesh

    def group(self, ranks: Iterable[int] | None = None) -> dist.ProcessGroup | None:
        """The process group of those ranks, or None on the other ranks. All ranks must call it.

        Equal calls in one test return one group, so Hypothesis examples do not each pay for it.
        """
        members = tuple(range(self.size) if ranks is None else sorted(ranks))
        if not members or len({*members} & {*range(self.size)}) != len(members):
            raise ValueError(f"a group takes distinct ranks below {self.size}, not {members}.")
        members = tuple(map(int, members))
        if len(members) == self.size:
            return dist.group.WORLD
        group = self._runtime.once_per_test(members, lambda: dist.new_group(members))
        return group if self.rank in members else None

    def gather(self, obj: Value, *, dst: int | None = None) -> list[Value]:
        """Every rank's ``obj``, in rank order, with tensors on the CPU. All ranks must call it.

        It goes through the driver, so it needs no process group and is not a collective. With
        ``dst``, only that rank gets the objects, and the others an empty list.
        """
        if dst is not None and dst not in range(self.size):
            raise ValueError(f"dst={dst!r} is not among {self.size} ranks.")
        parcel = parcels.pack(obj, "the object given to world.gather")
        question = Gather(parcel, wants_all=dst in (None, self.rank))
        return [each.open() for each in self._runtime.link.ask(question)]

    def collectives(self) -> AbstractContextManager[CollectiveLog]:
        """Record what this rank communicates in a ``with`` block, however deep in a library."""
        return self._runtime.interceptor.recording()

    def __repr__(self) -> str:
        return f"World(rank={self.rank}, size={self.size}, device='{self.device}')"

    def __reduce__(self) -> tuple[object, ...]:
        # A strategy that closes over world is drawn in the driver, and may read world.size there.
        facts = {"size": self.size, "backend": self.backend, "seed": self.seed}
        return _WorldFacts, (facts, str(self.device))


class _WorldFacts:
    """What is left of a World outside its rank."""

    def __init__(self, facts: dict[str, object], device: str) -> None:
        vars(self).update(facts, _device=device)

    def __getattr__(self, name: str) -> object:
        if name == "device" and self._device == "cpu":
            return torch.device("cpu")
        if name in ("rank", "device", "mesh", "group", "gather", "collectives"):
            raise HarnessError(f"world.{name} works only inside its rank, not in a pickled copy.")
        raise AttributeError(name)


def _resolve_shape(shape: tuple[Any, ...], size: int) -> tuple[int, ...]:
    if len(shape) == 1 and isinstance(shape[0], tuple | list):
        shape = tuple(shape[0])
    if not all(isinstance(n, numbers.Integral) and (int(n) > 0 or n == -1) for n in shape):
        raise ValueError(f"a mesh shape is made of positive ints and at most one -1, not {shape}.")
    resolved = tuple(map(int, shape)) or (size,)
    if resolved.count(-1) == 1:
        rest = -math.prod(resolved)
        resolved = tuple(size // rest if extent == -1 else extent for extent in resolved)
    if math.prod(resolved) != size or -1 in resolved:
        raise ValueError(
            f"a mesh of shape {shape} does not cover {size} ranks: its extents must multiply "
            f"to {size}."
        )
    return resolved
