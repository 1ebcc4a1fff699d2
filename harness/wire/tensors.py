"""Pickling torch's objects. It imports torch only where one of them arrives.

Tensors arrive on the CPU, since the receiver may not own the sender's device. Unlike torch's own
pickling, this keeps gradients, and keeps the views of one storage together.
"""

import functools
import pickle
import sys
from typing import Any

from harness.wire import bulk


class TorchReducer:
    """Reduces torch's objects for one pickle."""

    def __init__(self) -> None:
        self._contents: dict[Any, _Contents] = {}

    def __call__(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return NotImplemented
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            untyped = getattr(value, "_untyped_storage", value)
            contents = self._contents.setdefault(untyped, _Contents(untyped))
            return _typed, (contents, torch.uint8 if untyped is value else value.dtype)
        if type(value) in (torch.Tensor, torch.nn.Parameter):
            stand_ins = sys.modules.get("harness.stand_ins")  # or there are none
            if stand_ins and type(value) is torch.Tensor and stand_ins.lacks_values(value):
                return stand_ins.reduce(value, may_leave=True)
            if value.is_leaf and value.grad is not None:
                return *value.__reduce_ex__(4)[:2], value.grad, None, None, _set_gradient
        elif isinstance(value, torch.device):
            return _device_or_name, (str(value),)
        elif isinstance(value, torch.Generator) and hasattr(value, "reduce_for_any_process"):
            return value.reduce_for_any_process()  # a simulated device's
        else:
            from harness._compat.op_names import dotted_name

            if (name := dotted_name(value)) is not None:
                return _op_named, (name,)
        return NotImplemented


class _Contents:
    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        as_bytes = torch.empty(0, dtype=torch.uint8, device=self._storage.device).set_(
            self._storage
        )
        return _untyped, (pickle.PickleBuffer(as_bytes.cpu().numpy().data),)


def _untyped(data: bytearray | memoryview) -> Any:
    import torch

    if not data:
        return torch.UntypedStorage(0, device="cpu")
    if isinstance(data, memoryview):
        storage = torch.UntypedStorage(len(data), device="cpu")
        bulk.fill(storage.data_ptr(), data)
        return storage
    # The clone owns its memory, so it can be resized like any other storage.
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def _typed(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _set_gradient(tensor: Any, gradient: Any) -> None:
    tensor.grad = gradient


def _device_or_name(name: str) -> Any:
    import torch

    try:
        return torch.device(name)
    except RuntimeError:  # only the sender's process has that kind of device
        return name


def _op_named(name: str) -> Any:
    import torch

    return functools.reduce(getattr, name.split("."), torch.ops)
