"""The host's side of ``shapes_only``: big CPU tensors take no RAM, and reads of stand-ins show."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._pytree import tree_leaves

from harness import stand_ins
from harness._util.patching import wrap
from harness.sim.machine import CPU, machine
from harness.sim.memory import pinning, storages, values
from harness.sim.ops import host_ops
from harness.sim.ops.planning import New
from harness.sim.ops.shapes_only import guesses

_PLAIN = (Tensor, nn.Parameter)
_MOST_FOR_NUMPY = 2**28


def missing_like(meta: Tensor) -> Tensor:
    """Make a CPU tensor of that layout, which must be big, without values."""
    return host_ops.watch_if_lacking(guesses.new_tensor(New(meta)))


def _new_storage(nbytes: int, device: torch.device) -> UntypedStorage:
    if device.type == "cuda":
        return storages.new_storage(nbytes, device)
    return (
        values.new_storage(nbytes)
        if device.type == "cpu"
        else UntypedStorage(nbytes, device=device)
    )


def _empty(
    op: Any, is_pinned: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """Answer the CPU's ``empty`` for a big tensor of floats. Data up to 16 MiB keeps its values."""
    dtype, limit = kwargs.get("dtype") or torch.get_default_dtype(), values.INTEGER_LIMIT
    nbytes = torch.Size(args[0]).numel() * dtype.itemsize
    if nbytes <= (values.FLOAT_LIMIT if is_pinned else limit) or not values.is_float(dtype):
        return None
    if host_ops.is_in_a_kernel() or machine.host is None:
        return None
    tensor = missing_like(op(*args, **kwargs | {"device": "meta"}))
    if (contents := values.of(tensor)) is not None:
        contents.is_fresh = True
    return tensor


def _parameter(original: Any, cls: type, data: Any = None, requires_grad: bool = True) -> Any:
    """Drop a big parameter's values. ``torch.empty`` has not touched its pages yet."""
    if type(data) is Tensor and data.is_cpu and data.layout is torch.strided:
        if (contents := values.of(data)) is not None and contents.is_missing:
            contents.is_fresh = False
        elif values.is_float(data.dtype) and data.nbytes > values.FLOAT_LIMIT:
            data = missing_like(torch.empty_like(data, device="meta"))
    return original(cls, data, requires_grad)


def _lacking_host(tensor: Tensor) -> Tensor | None:
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN:
        return None
    if stand_ins.contents_of(tensor) is None:
        return None
    return tensor if tensor.is_cpu else storages.host_view(tensor)


def _tolist(original: Any, tensor: Tensor) -> Any:
    if _lacking_host(tensor) is None:
        return original(tensor)
    values.note_read("tolist", [host := tensor.detach().cpu()])
    with host_ops.unwatched():
        return original(values.with_values(host))


def _share_memory(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Before NumPy gets the memory. What it writes there is unseen, so the number is spent."""
    if (host := _lacking_host(tensor)) is not None:
        values.note_read(original.__name__.strip("_"), [host])
        if values.is_missing(host):
            with host_ops.unwatched():
                if host.untyped_storage().nbytes() <= _MOST_FOR_NUMPY:
                    values.give_values(host)
                else:
                    values.spoil(host)
                    values.note_read(original.__name__.strip("_"), [host])
    return original(tensor, *args, **kwargs)


def _set(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = original(tensor, *args, **kwargs)
    if _lacking_host(tensor) is not None:
        host_ops.watch_if_lacking(tensor)
    return result


def _copy_storage(original: Any, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    """Copy between CPU storages as tensors, since C++ would make its own, which are unseen."""
    pair = target, source
    if not all(isinstance(each, UntypedStorage) and each.device == CPU for each in pair):
        return original(target, source, *args, **kwargs)
    ours, theirs = (torch.empty(0, dtype=torch.uint8, device=CPU).set_(each) for each in pair)
    if ours.shape != theirs.shape or not (values.of(ours) or values.of(theirs)):
        return original(target, source, *args, **kwargs)
    ours.copy_(theirs)
    return target


def _truncated_normal(
    original: Any,
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    *rest: Any,
    **named: Any,
) -> Any:
    """Put the stand-in, which is the mean, within the bounds. torch draws until it is."""
    mean = min(max(mean, a), b) if stand_ins.lacks_values(tensor) else mean
    values.options.reports_reads = False  # they are torch's own, and decide nothing
    try:
        return original(tensor, mean, std, a, b, *rest, **named)
    finally:
        values.options.reports_reads = True


def _assert_close(original: Any, actual: Any, expected: Any, **options: Any) -> Any:
    __tracebackhide__ = True
    tensors = (each for each in tree_leaves([actual, expected]) if isinstance(each, Tensor))
    stand_ins.refuse("torch.testing.assert_close", *tensors)
    return original(actual, expected, **options)


def install() -> None:
    stand_ins.state.make_storage, pinning.instead_of_empty[:] = _new_storage, [_empty]
    wrap(nn.Parameter, "__new__")(_parameter)
    nn.Parameter.__new__ = staticmethod(nn.Parameter.__new__)  # type: ignore[method-assign]
    wrap(Tensor, "tolist", traceable=True)(_tolist)
    wrap(Tensor, "set_", traceable=True)(_set)
    for name in ("numpy", "__dlpack__"):
        wrap(Tensor, name, traceable=True)(_share_memory)
    wrap(UntypedStorage, "copy_")(_copy_storage)
    wrap(nn.init, "_no_grad_trunc_normal_")(_truncated_normal)
    wrap(torch.testing, "assert_close")(_assert_close)
