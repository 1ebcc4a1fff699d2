"""What an op's schema, its tags and its name say of the tensors that it takes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import op_named
from harness.sim.machine import CPU
from harness.sim.ops import host_arguments, workspaces

# Like views, these read or change only sizes and strides, though their schemas do not say so.
METADATA_OPS = frozenset(
    """
    _unsafe_view unsafe_split unsafe_split_with_sizes is_set_to is_same_size dense_dim sparse_dim
    _has_same_storage_numel _assert_tensor_metadata is_pinned _pin_memory is_coalesced lift
    sym_size sym_stride sym_numel sym_storage_offset sym_is_contiguous _version
    """.split()  # noqa: SIM905
)
_WRAPPED = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_MASKS = (torch.bool, torch.uint8)
# These make the host wait, though no tag says so: CUDA's kernel checks a result on the host.
_CHECKED_ON_HOST = ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig")
_COUNTED_ON_HOST = ("_to_sparse", "_to_sparse_csr", "_to_sparse_csc")
_FILLS = ("masked_fill", "masked_fill_", "index_fill", "index_fill_")  # which call value.item()
_REPLACING = ("copy_", "fill_", "zero_")
_PUTS = ("index_put", "index_put_", "_index_put_impl_")
_UNINITIALISED = frozenset(
    ["empty", "empty_strided", "empty_like", "empty_permuted", "new_empty", "new_empty_strided"]
)
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SIZES = ("size", "repeats", "output_size", "pad", "n", "m", "end", "steps", "num_samples")
# A random op leaves the generator alone when this argument is 0 or False.
_RANDOM_SWITCHES = ("dropout_p", "train", "training")


@dataclasses.dataclass(frozen=True, slots=True)
class Slot:
    """An argument that holds tensors."""

    key: int | str  # its position, or its name if it is keyword-only
    name: str
    is_written: bool
    may_be_on_host: bool
    may_be_scalar: bool  # on the host
    is_template: bool  # only its sizes, strides and dtype are read


class Op:
    """What each call of one op needs to know of it."""

    def __init__(self, name: str) -> None:
        self.overload = op = op_named(name)
        arguments, tags = op._schema.arguments, {*op.tags}
        self.name = name
        self.short = short = short_name(name)
        self.slots = slots_of(name)
        self.takes_numbers = takes_numbers(name)
        self.takes_device = any(each.name == "device" and each.kwarg_only for each in arguments)
        self.may_mix_devices = short in ("copy_", "fill_")
        self.copies_from = {"copy_": 1, "_to_copy": 0}.get(short)  # that argument's position
        self.is_foreach, self.is_pointwise = (
            short.startswith("_foreach_"),
            torch.Tag.pointwise in tags,
        )
        is_elementwise = self.is_foreach or self.is_pointwise or short in _REPLACING
        self.keeps_shapes = is_elementwise and short.endswith("_")  # of what it writes
        self.fills_results = short not in _UNINITIALISED
        self.depends_on_values = bool(tags & _DEPENDS_ON_VALUES)
        self.makes_tensors = any(each.alias_info is None for each in op._schema.returns)
        self.needs_plan = bool(op._schema.returns) or not short.endswith("_")
        self.size_arguments = [at for at, each in enumerate(arguments) if each.name in _SIZES]
        self.has_workspace = short in workspaces.OPS
        by_name = (*_CHECKED_ON_HOST, *_COUNTED_ON_HOST, *_FILLS, *_PUTS)
        self.may_block_the_host = self.depends_on_values or short in by_name
        # Attention's backward ops have the tag too, but they only replay what forward drew.
        self.is_random = torch.Tag.nondeterministic_seeded in tags and "backward" not in short
        self._switches = [
            (at, a.default_value) for at, a in enumerate(arguments) if a.name in _RANDOM_SWITCHES
        ]

    def draws(self, args: list[Any]) -> bool:
        """Whether this call of a random op takes numbers from its generator."""
        return all((args[at] if at < len(args) else usual) != 0 for at, usual in self._switches[:1])


def leaves(value: Any) -> list[Tensor]:
    """The tensors of an argument, which is a tensor, a list, or a list of lists."""
    if isinstance(value, Tensor):
        return [value]
    return [tensor for each in value for tensor in leaves(each)] if isinstance(value, list) else []


def map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(convert, each) for each in value])
    return value


def short_name(name: str) -> str:
    return name.partition("::")[2].partition(".")[0]


@functools.cache
def slots_of(name: str) -> list[Slot]:
    short = short_name(name)
    return [
        Slot(
            argument.name if argument.kwarg_only else position,
            argument.name,
            bool(argument.alias_info and argument.alias_info.is_write),
            host_arguments.takes_tensor(name, argument.name),
            "List" not in str(argument.type) and host_arguments.takes_scalar(name, argument.name),
            argument.name == "self" and (short.endswith("_like") or short.startswith("new_")),
        )
        for position, argument in enumerate(op_named(name)._schema.arguments)
        if "Tensor" in str(argument.type)
    ]


@functools.cache
def reads_no_data(name: str) -> bool:
    op = op_named(name)
    return op.is_view or short_name(name) in METADATA_OPS or torch.Tag.inplace_view in op.tags


def takes_numbers(name: str) -> bool:
    """Whether the op can be called from Python with a number in place of a tensor."""
    return bool(torch._C._should_allow_numbers_as_tensors(short_name(name)))


def tensor_for(number: complex) -> Tensor:
    """Wrap a number again, which the dispatcher has handed Python in place of a tensor."""
    return torch.tensor(number, dtype=_WRAPPED[type(number)], device=CPU)


def with_tensors_for_numbers(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if takes_numbers(name):
        return args
    places = {slot.key for slot in slots_of(name)}
    return tuple(
        tensor_for(each) if at in places and type(each) in _WRAPPED else each
        for at, each in enumerate(args)
    )


def blocks_the_host(short: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether the host needs a value or a size from the device in this call."""
    if short in _FILLS:
        return isinstance(args[-1], Tensor) and not args[-1].is_cpu
    if short == "index" or short in _PUTS:
        indexes = [index for index in args[1] if index is not None]
        if any(index.is_cpu and index.numel() for index in indexes):  # a blocking copy brings it
            return True
        is_masked = any(index.dtype in _MASKS for index in indexes)
        if short == "index" or not is_masked:
            return is_masked
        value = args[2]  # one number under one mask becomes masked_fill_
        is_number = not isinstance(value, Tensor) or value.numel() == 1
        return not (is_number and len(indexes) == 1 and not any(args[3:4]))
    return short != "repeat_interleave" or kwargs.get("output_size") is None
