"""Bringing the ranks' copies of their tensors to rank 0, one at a time, as it asks for them."""

import contextlib
import dataclasses
import datetime
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from harness._compat.eager import default_store
from harness.checks import agreement
from harness.checks.pieces import Piece, Whole, assemble, term_sizes_of
from harness.checks.training.model_state import NamedPieces
from harness.rank import runtime
from harness.rank.world import World

__tracebackhide__ = True

_SMALL = 1 << 18  # bytes, that are sent sooner through the driver than a connection is made
_PATIENCE = datetime.timedelta(days=30)  # the test's own timeout is the one that counts
_DONE = -1
_COMMUNICATES = (
    "while the check trained the unsharded model, which rank 0 does alone. Pass "
    "reference_step= or reference_optimizer= with the single-process version, and keep "
    "communication out of build and loss."
)


class Record(Protocol):
    def tensors(self) -> list[NamedPieces]: ...


Kind = TypeVar("Kind", bound=Record)
Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class _Absent(Piece):
    """A piece whose values are still on its rank. ``values`` is empty, and has their dtype."""

    number: int = 0
    local_shape: tuple[int, ...] = ()


def size_of(records: Sequence[Record]) -> int:
    named = (each for record in records for each in record.tensors())
    return sum(piece.values.nbytes for each in named for own in each.values() for piece in own)


class Transfer:
    """Lets rank 0 read all ranks' records. A check makes one on each rank.

    Its connection is a gloo backend that torch.distributed does not know of, so the traffic stays
    off the device, and out of the user's groups and logs of collectives.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._gloo: Any = None

    def on_rank_zero(
        self, records: Sequence[Kind], read: Callable[[list[Sequence[Kind]]], Value]
    ) -> Value:
        """Rank 0 calls ``read`` with the records by position and then by rank. This spends them.

        All ranks must call it, and all return its result or raise its exception.
        """
        world = self._world
        sizes = world.gather((size_of(records) if world.rank else 0, uuid.uuid4().hex))
        is_direct = max(sizes)[0] > _SMALL and dist.is_initialized()
        if is_direct and self._gloo is None:
            store = dist.PrefixStore(sizes[0][1], default_store())
            self._gloo = dist.ProcessGroupGloo(store, world.rank, world.size, _PATIENCE)
        kept = _keep_values(records) if is_direct and world.rank else []
        _, *others = world.gather(records if world.rank else None, dst=0) or [None]
        if is_direct and world.rank:
            self._serve(kept)

        def decide() -> Value:
            with self._releasing(is_direct), alone():
                return read(list(zip(records, *others, strict=True)))

        return agreement.run_on_rank_zero(world, decide)

    def values(self, piece: Piece) -> Tensor:
        if not isinstance(piece, _Absent):
            return piece.values
        values = piece.values.new_empty(piece.local_shape)
        arrival = self._gloo.recv([_as_bytes(values)], piece.rank, 0)
        self._gloo.send([_request(piece.number)], piece.rank, 0).wait()
        arrival.wait()
        return values

    def whole(self, pieces: Sequence[Piece]) -> Whole:
        """Fetch and assemble the pieces. Raises ``BadSharding`` unless they fit together."""
        whole = assemble([dataclasses.replace(p, values=self.values(p)) for p in pieces])
        # Only their places are of use from here on.
        views = [dataclasses.replace(p, values=p.within(whole.value)) for p in whole.pieces]
        return whole._replace(pieces=views, term_sizes=term_sizes_of(whole.pieces))

    def wholes(self, named: Mapping[str, Sequence[Piece]]) -> dict[str, Tensor]:
        return {name: self.whole(pieces).value for name, pieces in named.items()}

    def _serve(self, kept: Sequence[Tensor]) -> None:
        request = _request(_DONE)
        while self._gloo.recv([request], 0, 0).wait() and int(request) != _DONE:
            self._gloo.send([_as_bytes(kept[int(request)])], 0, 0).wait()

    @contextlib.contextmanager
    def _releasing(self, are_serving: bool) -> Iterator[None]:
        try:
            yield
        finally:
            for rank in range(1, self._world.size if are_serving else 0):
                self._gloo.send([_request(_DONE)], rank, 0).wait()


def alone() -> contextlib.AbstractContextManager[None]:
    """Refuse collectives in a block that rank 0 runs by itself, where one could only hang."""
    rank = runtime.current()
    assert rank is not None
    return rank.interceptor.refusing(_COMMUNICATES)


def _keep_values(records: Sequence[Record]) -> list[Tensor]:
    """Takes the values out of the records, and leaves their numbers in the list that it returns."""
    kept: list[Tensor] = []

    def absent(piece: Piece) -> Piece:
        if piece.values.numel() < 2:
            return piece
        kept.append(piece.values)
        fields = {**vars(piece), "values": piece.values.new_empty(0)}
        return _Absent(**fields, number=len(kept) - 1, local_shape=tuple(piece.values.shape))

    for named in (each for record in records for each in record.tensors()):
        named.update({name: [*map(absent, own)] for name, own in named.items()})
    return kept


def _request(number: int) -> Tensor:
    return torch.tensor([number], dtype=torch.int64, device="cpu")


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
