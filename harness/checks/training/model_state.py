"""Collects a sharded model's parameters, gradients and optimizer state by unsharded name."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness._compat import modules, wrappers
from harness._compat.sharded import local_tensor
from harness.checks import walk
from harness.checks.pieces import Piece, flat_piece, pieces_of

NamedPieces = dict[str, list[Piece]]
FullState = Callable[[Any], Mapping[str, Tensor]]


class _Shard(NamedTuple):
    """This rank's shard of a parameter. Its gradient and optimizer state are laid out alike."""

    name: str
    owner: Tensor  # what the optimizer was given
    flat: wrappers.FlatShard | None = None  # under FSDP1

    def pieces(self, tensor: Tensor) -> list[Piece]:
        if self.flat is None:
            return pieces_of(tensor)
        values = tensor.detach().reshape(-1)[self.flat.span]
        return [flat_piece(values, self.flat.shape, self.flat.start)]

    def is_shaped_like(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self.owner.shape


class ModelState:
    """Copies this rank's pieces of a model's tensors. Each rank's ``ShardedRun`` owns one."""

    def __init__(
        self, model: nn.Module, full_state: FullState | None = None, buffers: Collection[str] = ()
    ) -> None:
        """``buffers`` names the unsharded model's, to tell them apart in ``full_state``."""
        self._model = model
        self._full_state = full_state
        self._shards = list(_shards_of(model))
        self._buffer_names = {*buffers, *self._own_buffers()}

    def parameters(self) -> NamedPieces:
        return self._like_parameters(lambda owner: owner)

    def gradients(self) -> NamedPieces:
        return self._like_parameters(lambda owner: owner.grad)

    def buffers(self) -> NamedPieces:
        own = self._own_buffers()
        if self._full_state is not None:  # it may gather some of them
            own |= {k: v for k, v in self._mapped().items() if k in self._buffer_names}
        return {name: pieces_of(buffer) for name, buffer in own.items()}

    def extra_state(self) -> NamedPieces:
        """A module may save it from any device, so that is left out."""
        return {
            name: [dataclasses.replace(piece, device="") for piece in pieces_of(value)]
            for name, value in extra_state(self._model).items()
        }

    def optimizer_state(self, optimizer: Optimizer) -> NamedPieces:
        """Named as ``weight (exp_avg)``."""
        state = getattr(optimizer, "optim", optimizer).state  # ZeRO keeps its share in another
        entries = [
            (shard, key, value)
            for shard in self._shards
            for key, value in state.get(shard.owner, {}).items()
            if isinstance(value, Tensor | int | float)
        ]

        def read(key: str, owner: Tensor) -> Any:
            return state.get(owner, {}).get(key)

        # State with an element for each of its parameter's is sharded as the parameter is.
        elementwise = {
            key: None
            for shard, key, value in entries
            if shard.is_shaped_like(value) and key != "step"
        }
        moments = {key: self._like_parameters(functools.partial(read, key)) for key in elementwise}
        named = {f"{name} ({key})": own for key in moments for name, own in moments[key].items()}
        # full_state may rename, so a counter then stands for every parameter that has state.
        renamed = sorted({name for own in moments.values() for name in own})
        for shard, key, value in entries:
            if key not in elementwise:
                names = [shard.name] if self._full_state is None else renamed
                named |= {f"{name} ({key})": _pieces_of_counter(value) for name in names}
        return named

    def hyperparameters(self, optimizer: Optimizer) -> dict[str, object]:
        """Named as ``weight (lr)``."""
        groups = {parameter: g for g in optimizer.param_groups for parameter in g["params"]}
        return {
            f"{shard.name} ({key})": _as_numbers(value)
            for shard in self._shards
            for key, value in groups.get(shard.owner, {}).items()
            if not key.startswith("param")
            and isinstance(value, Tensor | tuple | list | int | float)
        }

    def _own_buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in _modules(self._model)
            for name, buffer in modules.own_buffers(module).items()
            if buffer is not None
        }

    def _like_parameters(self, read: Callable[[Tensor], Tensor | None]) -> NamedPieces:
        values = [(shard, read(shard.owner)) for shard in self._shards]
        if self._full_state is None:
            return {shard.name: shard.pieces(value) for shard, value in values if value is not None}
        with _in_place_of_weights({shard.owner: value for shard, value in values}):
            mapped = self._mapped().items()
            return {name: pieces_of(v) for name, v in mapped if name not in self._buffer_names}

    def _mapped(self) -> Mapping[str, Tensor]:
        assert self._full_state is not None
        with torch.no_grad():
            state = self._full_state(self._model)
        if not (isinstance(state, Mapping) and all(isinstance(v, Tensor) for v in state.values())):
            raise TypeError(
                f"full_state must return tensors by their unsharded names, not {state!r}."
            )
        return state


def extra_state(model: nn.Module) -> dict[str, Tensor]:
    """The tensors and numbers that modules save beside their parameters and buffers."""
    found = {
        prefix + leaf.path.lstrip("."): walk.as_tensor(leaf.value)
        for prefix, module in _modules(model)
        if (saved := modules.extra_state(module))
        for leaf in walk.result_leaves(types.SimpleNamespace(**saved)).values()
    }
    return {
        name: value.dequantize() if value.is_quantized else value
        for name, value in found.items()
        if isinstance(value, Tensor)
    }


def merge_ranks(
    by_rank: Iterable[NamedPieces], aliases: Mapping[str, str] | None = None
) -> NamedPieces:
    """All ranks' pieces by name. A rank may lack some names, and ``aliases`` joins tied weights."""
    merged: NamedPieces = {}
    for named in by_rank:
        for name, own in named.items():
            stem, gap, key = name.partition(" (")
            merged.setdefault((aliases or {}).get(stem, stem) + gap + key, []).extend(own)
    return {name: own for name, own in merged.items() if own}


def _pieces_of_counter(value: Tensor | float) -> list[Piece]:
    """torch keeps a scalar on the CPU on purpose, so that one's device is left out."""
    pieces = pieces_of(torch.as_tensor(value))
    return [piece if piece.shape else dataclasses.replace(piece, device="") for piece in pieces]


@contextlib.contextmanager
def _in_place_of_weights(values: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """So that one function which gathers weights also gathers gradients and optimizer state."""
    saved = []
    with torch.no_grad():
        for weight, value in values.items():
            if value is not weight:
                if isinstance(weight, DTensor) and isinstance(value, DTensor):
                    value = value.redistribute(placements=weight.placements)
                local = local_tensor(weight).data
                saved.append((local, local.clone()))
                local.copy_(
                    torch.zeros_like(local) if value is None else local_tensor(value).to_dense()
                )
    try:
        yield
    finally:
        for local, original in saved:
            local.copy_(original)


def _as_numbers(value: object) -> object:
    if isinstance(value, tuple | list):
        return [*map(_as_numbers, value)]
    return value.tolist() if isinstance(value, Tensor) else value


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, less the level that each wrapper adds."""
    yield prefix, module
    hidden = wrappers.wrapped_child(module)
    for name, child in modules.children(module).items():
        if child is not None:
            yield from _modules(child, prefix if name == hidden else f"{prefix}{name}.")


def _shards_of(model: nn.Module) -> Iterator[_Shard]:
    prefixes = {id(module): prefix for prefix, module in _modules(model)}
    flattened: set[int] = set()
    for shard in wrappers.flat_shards(model):
        flattened.add(id(shard.owner))
        if shard.span is not None:
            yield _Shard(prefixes[id(shard.module)] + shard.name, shard.owner, shard)
    for prefix, module in _modules(model):
        for name, parameter in modules.own_parameters(module).items():
            if not (parameter is None or wrappers.is_flat(parameter) or id(parameter) in flattened):
                yield _Shard(prefix + name, parameter)
