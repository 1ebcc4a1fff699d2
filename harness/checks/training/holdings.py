"""What one rank holds of a model, under the unsharded names.

This is the one module that reads the private state of FSDP and of the other wrappers.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from harness.checks import walk
from harness.checks.pieces import Piece, flat_piece, pieces_of
from harness.checks.walk import attributes

Named = dict[str, list[Piece]]
FullState = Callable[[Any], Mapping[str, Tensor]]

_WRAPPERS: dict[type, str] = {
    nn.parallel.DistributedDataParallel: "module",
    fsdp.FullyShardedDataParallel: "_fsdp_wrapped_module",
    ActivationWrapper: "_checkpoint_wrapped_module",
    torch._dynamo.OptimizedModule: "_orig_mod",
}


class _Slot(NamedTuple):
    """Where a parameter lives, and so where its gradient and optimizer state do."""

    name: str
    owner: Tensor  # what the optimizer was given
    # Under FSDP1: the full shape, where this rank's part starts in it, and that part of the owner.
    flat: tuple[torch.Size, int, slice] | None = None

    def pieces(self, tensor: Tensor) -> list[Piece]:
        if self.flat is None:
            return pieces_of(tensor)
        shape, start, part = self.flat
        return [flat_piece(tensor.detach().reshape(-1)[part], shape, start)]

    def is_shaped_like(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.shape == self.owner.shape


class Holdings:
    def __init__(
        self,
        model: nn.Module,
        full_state: FullState | None = None,
        buffer_names: Collection[str] = (),
    ) -> None:
        """``buffer_names`` are the unsharded model's, to tell them apart in ``full_state``."""
        self._model = model
        self._full_state = full_state
        self._slots = list(_slots(model))
        self._buffer_names = {*buffer_names, *self._own_buffers()}

    def parameters(self) -> Named:
        return self._like_parameters(lambda owner: owner)

    def gradients(self) -> Named:
        return self._like_parameters(lambda owner: owner.grad)

    def buffers(self) -> Named:
        own = self._own_buffers()
        if self._full_state is not None:  # it may gather some of them
            own |= {k: v for k, v in self._mapped().items() if k in self._buffer_names}
        return {name: pieces_of(buffer) for name, buffer in own.items()}

    def extra_state(self) -> Named:
        """A module may save it from any device, so that is left out."""
        return {
            name: [dataclasses.replace(piece, device="") for piece in pieces_of(value)]
            for name, value in extra_state(self._model).items()
        }

    def optimizer_state(self, optimizer: Optimizer) -> Named:
        """Named as ``weight (exp_avg)``."""
        state = getattr(optimizer, "optim", optimizer).state  # ZeRO keeps its share in another
        entries = [
            (slot, key, value)
            for slot in self._slots
            for key, value in state.get(slot.owner, {}).items()
            if isinstance(value, Tensor | int | float)
        ]

        def read(key: str, owner: Tensor) -> Any:
            return state.get(owner, {}).get(key)

        # State with an element for each of its parameter's is sharded as the parameter is.
        elementwise = {
            key: None
            for slot, key, value in entries
            if slot.is_shaped_like(value) and key != "step"
        }
        moments = {key: self._like_parameters(functools.partial(read, key)) for key in elementwise}
        named = {f"{name} ({key})": own for key in moments for name, own in moments[key].items()}
        # full_state may rename, so a counter then stands for every parameter that has state.
        renamed = sorted({name for own in moments.values() for name in own})
        for slot, key, value in entries:
            if key not in elementwise:
                names = [slot.name] if self._full_state is None else renamed
                named |= {f"{name} ({key})": _pieces_of_counter(value) for name in names}
        return named

    def hyperparameters(self, optimizer: Optimizer) -> dict[str, Any]:
        """Named as ``weight (lr)``."""
        groups = {parameter: g for g in optimizer.param_groups for parameter in g["params"]}
        return {
            f"{slot.name} ({key})": _as_numbers(value)
            for slot in self._slots
            for key, value in groups.get(slot.owner, {}).items()
            if not key.startswith("param")
            and isinstance(value, Tensor | tuple | list | int | float)
        }

    def _own_buffers(self) -> dict[str, Tensor]:
        return {
            prefix + name: buffer
            for prefix, module in _modules(self._model)
            for name, buffer in module._buffers.items()
            if buffer is not None
        }

    def _like_parameters(self, read: Callable[[Tensor], Any]) -> Named:
        values = [(slot, read(slot.owner)) for slot in self._slots]
        if self._full_state is None:
            return {slot.name: slot.pieces(value) for slot, value in values if value is not None}
        with _in_place_of_weights({slot.owner: value for slot, value in values}):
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
        if (saved := attributes.extra_state(module))
        for leaf in walk.result_leaves(types.SimpleNamespace(**saved)).values()
    }
    return {
        name: value.dequantize() if value.is_quantized else value
        for name, value in found.items()
        if isinstance(value, Tensor)
    }


def by_name(by_rank: Iterable[Named], aliases: Mapping[str, str] | None = None) -> Named:
    """Over the ranks, so that each may hold only some names, and over a tied weight's names."""
    united: Named = {}
    for named in by_rank:
        for name, own in named.items():
            stem, gap, key = name.partition(" (")
            united.setdefault((aliases or {}).get(stem, stem) + gap + key, []).extend(own)
    return {name: own for name, own in united.items() if own}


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
                local = _local(weight).data
                saved.append((local, local.clone()))
                local.copy_(torch.zeros_like(local) if value is None else _local(value).to_dense())
    try:
        yield
    finally:
        for local, original in saved:
            local.copy_(original)


def _as_numbers(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [*map(_as_numbers, value)]
    return value.tolist() if isinstance(value, Tensor) else value


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, less the level that each wrapper adds."""
    yield prefix, module
    hidden = next((name for kind, name in _WRAPPERS.items() if isinstance(module, kind)), None)
    for name, child in module._modules.items():
        if child is not None:
            yield from _modules(child, prefix if name == hidden else f"{prefix}{name}.")


def _slots(model: nn.Module) -> Iterator[_Slot]:
    prefixes = {id(module): prefix for prefix, module in _modules(model)}
    flattened: set[int] = set()
    for unit in fsdp.FullyShardedDataParallel.fsdp_modules(model):
        if (handle := unit._handle) is None:
            continue
        flat: Any = handle.flat_param
        originals = flat._params or [None] * len(flat._shapes)
        flattened.update(map(id, originals))
        for where, shape, shard, original in zip(
            flat._param_infos, flat._shapes, flat._shard_param_infos, originals, strict=True
        ):
            if shard.in_shard:
                first = shard.offset_in_shard if original is None else 0
                part = (
                    shape,
                    shard.intra_param_start_idx,
                    slice(first, first + shard.numel_in_shard),
                )
                name = prefixes[id(where.module)] + where.param_name
                yield _Slot(name, flat if original is None else original, part)
    for prefix, module in _modules(model):
        for name, parameter in module._parameters.items():
            is_own = not isinstance(parameter, FlatParameter) and id(parameter) not in flattened
            if parameter is not None and is_own:
                yield _Slot(prefix + name, parameter)


def declared_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Those that FSDP's mixed precision was asked to compute or reduce in."""
    policies = [
        unit.mixed_precision for unit in fsdp.FullyShardedDataParallel.fsdp_modules(model)
    ] + [state._mp_policy for state in _fsdp2_states(model)]
    names = ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype")
    return {dtype for each in policies for name in names if (dtype := getattr(each, name, None))}


def declares_offload(model: nn.Module) -> bool:
    units = fsdp.FullyShardedDataParallel.fsdp_modules(model)
    groups = (state._fsdp_param_group for state in _fsdp2_states(model))
    return any(unit.cpu_offload.offload_params for unit in units) or any(
        group and isinstance(group.offload_policy, fsdp.CPUOffloadPolicy) for group in groups
    )


def _fsdp2_states(model: nn.Module) -> list[Any]:
    modules: list[Any] = [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)]
    return [module._get_fsdp_state() for module in modules]
