"""Collects a sharded model's parameters, gradients and optimizer state by unsharded name."""

import collections
import contextlib
import dataclasses
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness._compat import modules, wrappers
from harness._compat.sharded import local_tensor
from harness.checks import walk
from harness.checks.pieces import Piece, flat_piece, pieces_of
from harness.checks.training.optimizers import state_entries
from harness.checks.values import from_every_rank

Label = TypeVar("Label")
NamedPieces = dict[str, list[Piece]]
FullState = Callable[[Any], Mapping[str, Tensor | None]]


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


class ModelState:
    """Copies this rank's pieces of a model's tensors. Each rank's ``ShardedRun`` owns one.

    Gradients, optimizer state and hyperparameters come in by *owner*: the tensor that an optimizer
    was given. That is a parameter, or else something that only ``full_state`` can give a name to,
    such as a flat master copy.
    """

    def __init__(
        self,
        model: nn.Module,
        full_state: FullState | None = None,
        buffers: Collection[str] = (),
        root: nn.Module | None = None,
    ) -> None:
        """Find the model's parameters and buffers.

        ``buffers`` names the unsharded model's, to tell them apart in ``full_state``. Names start
        at ``root``, which an engine's wrappers may hold at any depth.
        """
        self._model, self._root = model, model if root is None else root
        self.full_state = full_state
        self._shards = list(_shards_of(model, self._root))
        self._buffer_names = {*buffers, *self._own_buffers()}
        self.hidden: set[str] = set()  # the names for which full_state gave None

    @property
    def owners(self) -> list[Tensor]:
        return [*{shard.owner: None for shard in self._shards}]

    def unmapped(self) -> "ModelState":
        """The same model under its own names."""
        return ModelState(self._model, root=self._root)

    def names(self) -> dict[Tensor, str]:
        """Name each parameter, tied ones by their first. FSDP1's flat parameters have no name."""
        prefixes = self.prefixes()
        flat = [
            _Shard(prefixes[shard.module] + shard.name, shard.owner)
            for shard in wrappers.flat_shards(self._model)  # with those that this rank has none of
        ]
        shards = reversed([*flat, *self._shards])
        return {each.owner: each.name for each in shards if not wrappers.is_flat(each.owner)}

    def prefixes(self) -> dict[nn.Module, str]:
        """What the names of each module's tensors begin with."""
        return {module: prefix for prefix, module in reversed([*_modules(self._root)])}

    def parameters(self) -> NamedPieces:
        return self.named({owner: owner for owner in self.owners})

    def buffers(self) -> NamedPieces:
        own = self._own_buffers()
        if self.full_state is not None:  # it may gather some of them
            own |= {k: v for k, v in self._mapped().items() if k in self._buffer_names}
        return {name: pieces_of(buffer) for name, buffer in own.items()}

    def extra_state(self) -> NamedPieces:
        """Copy the modules' extra state, without its device: a module may save it from any."""
        return {
            name: [dataclasses.replace(piece, device="") for piece in pieces_of(value)]
            for name, value in extra_state(self._root).items()
        }

    def named(self, values: Mapping[Tensor, Tensor | None]) -> NamedPieces:
        """Copies of ``values``, each of which is laid out like its owner."""
        if self.full_state is None:
            held = ((shard, values.get(shard.owner)) for shard in self._shards)
            return {shard.name: shard.pieces(value) for shard, value in held if value is not None}
        with _in_place_of_weights({**dict.fromkeys(self.owners), **values}):
            return {name: pieces_of(value) for name, value in self._mapped_parameters().items()}

    def optimizer_state(self, state: Mapping[Tensor, Mapping[str, object]]) -> NamedPieces:
        """Copy the optimizer's state, named as ``weight (exp_avg)``."""
        flat = {owner: state_entries(own) for owner, own in state.items()}
        entries = [(owner, key, v) for owner, own in flat.items() for key, v in own.items()]
        # State with an element for each of its parameter's is sharded as the parameter is.
        elementwise = {
            key: None
            for owner, key, value in entries
            if isinstance(value, Tensor) and value.shape == owner.shape and key != "step"
        }
        if self.full_state is not None:  # which may communicate, so all ranks call it alike
            elementwise = {key: None for own in from_every_rank(elementwise) for key in own}
        moments = {
            key: self.named({owner: cast(Tensor, own.get(key)) for owner, own in flat.items()})
            for key in elementwise
        }
        named = {f"{name} ({key})": own for key in moments for name, own in moments[key].items()}
        # full_state may rename, so a counter then stands for every parameter that has state.
        renamed = sorted({name for own in moments.values() for name in own})
        names = collections.defaultdict(list)
        for shard in self._shards:
            names[shard.owner].append(shard.name)
        for owner, key, value in entries:
            if key not in elementwise:
                own = names[owner] if self.full_state is None else renamed
                named |= dict.fromkeys([f"{n} ({key})" for n in own], _pieces_of_counter(value))
        return named

    def labels(self, by_owner: Mapping[Tensor, Label]) -> dict[str, list[Label]]:
        """For each name, the labels of the owners that hold it. One that they do not has none.

        Under ``full_state`` each owner is filled with a number, to see where that comes out.
        """
        if self.full_state is None:
            return {s.name: [by_owner[s.owner]] for s in self._shards if s.owner in by_owner}
        own = {repr(label): label for label in by_owner.values()}
        labels = {text: label for each in from_every_rank(own) for text, label in each.items()}
        numbers = {text: number for number, text in enumerate(labels, 1)}
        fillings = {owner: numbers[repr(label)] for owner, label in by_owner.items()}
        with _in_place_of_weights({**dict.fromkeys(self.owners), **fillings}):
            found = {name: _few_values(v) for name, v in self._mapped_parameters().items()}
        by_number: dict[complex, Label] = dict(enumerate(labels.values(), 1))
        return {
            name: [by_number[value] for value in values]
            for name, values in found.items()
            if values and all(value in by_number for value in values)
        }

    def _own_buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in _modules(self._root)
            for name, buffer in modules.own_buffers(module).items()
            if buffer is not None
        }

    def _mapped_parameters(self) -> dict[str, Tensor]:
        return {k: v for k, v in self._mapped().items() if k not in self._buffer_names}

    def _mapped(self) -> Mapping[str, Tensor]:
        assert self.full_state is not None
        with torch.no_grad():
            state = self.full_state(self._model)
        if not (
            isinstance(state, Mapping) and all(isinstance(v, Tensor | None) for v in state.values())
        ):
            raise TypeError(
                f"full_state must return tensors by their unsharded names, not {state!r}."
            )
        self.hidden = {name for name, value in state.items() if value is None}
        return {name: value for name, value in state.items() if value is not None}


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
    """Copy a counter, such as an optimizer's step.

    torch keeps a scalar on the CPU on purpose, so that one's device is left out.
    """
    pieces = pieces_of(torch.as_tensor(value))
    return [piece if piece.shape else dataclasses.replace(piece, device="") for piece in pieces]


def _few_values(tensor: Tensor) -> set[complex]:
    """Its distinct values, found quickly where it is filled with one."""
    found: set[complex] = set()
    for piece in pieces_of(tensor):
        flat = piece.values.flatten().real
        found.update((flat[:1] if (flat == flat[:1]).all() else flat.unique()).tolist())
    return found


@contextlib.contextmanager
def _in_place_of_weights(values: Mapping[Tensor, Tensor | int | None]) -> Iterator[None]:
    """Swap ``values`` in for the weights during the block.

    One function that gathers weights then also gathers gradients and optimizer state.
    """
    saved = []
    try:
        with torch.no_grad():
            for weight, value in values.items():
                if value is not weight:
                    if isinstance(weight, DTensor) and isinstance(value, DTensor):
                        value = value.redistribute(placements=weight.placements)
                    local = local_tensor(weight).data
                    saved.append((local, local.clone()))
                    if isinstance(value, Tensor):
                        local.copy_(local_tensor(value).to_dense())
                    else:
                        local.fill_(value or 0)
        yield
    finally:
        for local, original in reversed(saved):  # an engine's owner may be a view of a parameter
            local.copy_(original)


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, less the level that each wrapper adds."""
    yield prefix, module
    hidden = wrappers.wrapped_child(module)
    for name, child in modules.children(module).items():
        if child is not None:
            yield from _modules(child, prefix if name == hidden else f"{prefix}{name}.")


def _shards_of(model: nn.Module, root: nn.Module) -> Iterator[_Shard]:
    prefixes = {id(module): prefix for prefix, module in _modules(root)}
    flattened: set[int] = set()
    for shard in wrappers.flat_shards(model):
        flattened.add(id(shard.owner))
        if shard.span is not None:
            yield _Shard(prefixes[id(shard.module)] + shard.name, shard.owner, shard)
    for prefix, module in _modules(root):
        for name, parameter in modules.own_parameters(module).items():
            if not (parameter is None or wrappers.is_flat(parameter) or id(parameter) in flattened):
                yield _Shard(prefix + name, parameter)
