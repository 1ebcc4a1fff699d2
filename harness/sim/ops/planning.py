"""The shapes of an op's results before it runs, from torch's meta kernels.

With values, they let a result that is too large for the device be refused. Computing it first could
end the process on a laptop. Meta kernels are slow the first time, so there they are asked only if a
result may be large. Under ``shapes_only`` they are all that runs.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness._compat.autograd import unobserved
from harness._util import callers, regions
from harness.sim.memory.storages import Backing
from harness.sim.memory.usage import by_device
from harness.sim.ops.call import Call
from harness.sim.ops.schemas import Op, leaves, map_tensors

_MANY_ELEMENTS = 2**22
_SHRUNK_LOSSES = ("mse_loss", "smooth_l1_loss")  # whose one number keeps the storage of all terms
# These are their own keys in the cache. True and 1.0 are not, since they equal 1.
_PLAIN = frozenset([int, str, type(None), torch.dtype, torch.layout, torch.memory_format])


class New:
    """A result that needs new memory."""

    def __init__(self, meta: Tensor) -> None:
        self.shape, self.strides, self.dtype = meta.shape, meta.stride(), meta.dtype
        self.view: regions.View = self.shape, self.strides, 0, self.dtype
        self.nbytes = regions.span(self.view)[1]


class Given:
    """A result that is an argument, by its place among the call's tensors."""

    def __init__(self, at: int) -> None:
        self.at = at


class Plan(NamedTuple):
    """What an op returns. If its meta kernel raised, there is only the error."""

    result: Any = None  # with a New or a Given for each tensor
    new: tuple[New, ...] = ()
    resized: tuple[tuple[int, New], ...] = ()  # arguments, as out= may be
    error: tuple[type[Exception], str] | None = None


def may_be_large(call: Call) -> bool:
    """Guess generously at a result's size: as if all tensors were broadcast, and then repeated."""
    if not call.op.makes_tensors:
        return False
    args, elements = call.args, 1.0
    if call.has_large_input:
        shapes = [each.shape[::-1] for arg in args for each in leaves(arg)]
        elements = math.prod(max(dim) for dim in itertools.zip_longest(*shapes, fillvalue=1))
    for given in (args[at] for at in call.op.size_arguments if at < len(args)):
        for size in given if isinstance(given, list) else [given]:
            if isinstance(size, int | float):
                elements *= max(1, abs(size))
    return elements >= _MANY_ELEMENTS


def allocate(call: Call) -> list[Backing]:
    """Allocate the new results. If they are unknown, the op computes before it allocates."""
    if call.index is None or call.op.depends_on_values:
        return []
    usage, site, backings = by_device[call.index], callers.user_site(), []
    for new in plan(call.op, call.host_args, call.host_kwargs, []).new:
        if new.nbytes:
            backings.append(Backing(usage, site, new.view))
            backings[-1].allocate(new.nbytes, call.op.short)
    return backings


def plan(op: Op, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Plan:
    """Look a call up. ``tensors`` gets its tensors, in the order that the plan counts them."""
    if op.takes_device:
        kwargs = kwargs | {"device": "meta", "pin_memory": None}
    try:
        arguments = _freeze((*args, *kwargs.values()), tensors, not op.slots)
    except RuntimeError as error:  # a sparse tensor has no strides
        return Plan(error=(NotImplementedError, str(error)))
    return _plan(op, arguments, torch.get_default_dtype(), *kwargs)


def _freeze(given: Iterable[Any], tensors: list[Tensor], keeps_floats: bool) -> tuple[Any, ...]:
    """Make them a key for the cache. Only a factory's floats decide a size, as in ``arange``."""
    key: list[Any] = []
    for value in given:
        if (kind := type(value)) in _PLAIN:
            key.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            key.append((Tensor, value.shape, value.stride(), value.dtype))
        elif kind is list or kind is tuple:
            key.append((list, _freeze(value, tensors, keeps_floats)))
        elif kind is float:
            key.append((kind, value if keeps_floats else 0.5))
        else:
            key.append(None if isinstance(value, torch._C.Generator) else (kind, value))
    return tuple(key)


def _thaw(frozen: Any, inputs: list[Tensor]) -> Any:
    if type(frozen) in _PLAIN:
        return frozen
    kind, value, *rest = frozen
    if kind is Tensor:
        inputs.append(torch.empty_strided(value, rest[0], dtype=rest[1], device="meta"))
        return inputs[-1]
    return [_thaw(each, inputs) for each in value] if kind is list else value


@functools.lru_cache(maxsize=2**14)
def _plan(op: Op, arguments: Any, default_dtype: torch.dtype, *names: str) -> Plan:
    """Run the meta kernel. The last of the ``arguments`` go by those ``names``."""
    inputs: list[Tensor] = []
    try:
        with unobserved(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the op itself gives them
            args, count = [_thaw(each, inputs) for each in arguments], len(arguments) - len(names)
            shapes = [each.shape for each in inputs]
            result = op.overload(*args[:count], **dict(zip(names, args[count:], strict=True)))
    except Exception as error:
        return Plan(error=(type(error), str(error)))
    places = {} if op.makes_tensors else {id(each): at for at, each in enumerate(inputs)}
    new: list[New] = []

    def describe(meta: Tensor) -> New | Given:
        if id(meta) in places:
            return Given(places[id(meta)])
        new.append(New(meta))
        return new[-1]

    resized = [(at, New(each)) for at, each in enumerate(inputs) if each.shape != shapes[at]]
    described = map_tensors(describe, result)
    if op.short in _SHRUNK_LOSSES and new:
        new[0].nbytes = max(each.numel() for each in inputs) * new[0].dtype.itemsize
    return Plan(described, tuple(new), tuple(resized))
