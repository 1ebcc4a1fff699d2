"""``torch.cuda.FloatTensor`` and its family. torch's own are tied to real GPUs in C++."""

from typing import Any

import torch
from torch import Tensor

from harness._util.patching import wrap
from harness.sim.machine import machine

_DTYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
    "CharTensor": torch.int8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "ShortTensor": torch.int16,
}


class _TensorType(type):
    """The type of these classes. They have no instances: calling one makes a plain tensor."""

    dtype: torch.dtype
    layout = torch.strided
    is_cuda = True
    is_sparse = is_sparse_csr = is_xpu = False

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        target = torch.device("cuda", machine.index_of(device))
        made: Tensor = torch.empty(0, dtype=cls.dtype, device=target).new(*args)
        return made

    def __instancecheck__(cls, value: object) -> bool:
        return (
            isinstance(value, Tensor)
            and value.device.type == "cuda"
            and (value.dtype, value.layout) == (cls.dtype, cls.layout)
        )


def _dtype_on_device(legacy_type: object) -> torch.dtype | None:
    """The dtype of one of these classes or of its name, and None for anything else."""
    if isinstance(legacy_type, type):
        legacy_type = f"{legacy_type.__module__}.{legacy_type.__name__}"
    if not isinstance(legacy_type, str):
        return None
    module, _, name = legacy_type.rpartition(".")
    return _DTYPES.get(name) if module == "torch.cuda" else None


def _type(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    dtype = _dtype_on_device(args[0] if args else kwargs.get("dtype"))
    if dtype is None:
        return original(tensor, *args, **kwargs)
    kwargs.pop("dtype", None)
    device = tensor.device if tensor.device.type == "cuda" else torch.device("cuda")
    return tensor.to(device, dtype, *args[1:], **kwargs)


def _install_default_type() -> None:
    has_set_device = False

    @wrap(torch._C, "_set_default_tensor_type")
    def set_default(original: Any, legacy_type: object) -> None:
        nonlocal has_set_device
        if (dtype := _dtype_on_device(legacy_type)) is not None:
            torch.set_default_dtype(dtype)
            torch.set_default_device("cuda")
        else:
            original(legacy_type)
            if has_set_device:
                torch.set_default_device(None)
        has_set_device = dtype is not None


def install() -> None:
    # Dynamo knows a legacy type by the name of its type.
    _TensorType.__module__, _TensorType.__name__ = "torch", "tensortype"
    _TensorType.__qualname__ = "tensortype"
    for name, dtype in _DTYPES.items():
        vars(torch.cuda)[name] = _TensorType(name, (), {"__module__": "torch.cuda", "dtype": dtype})
    wrap(Tensor, "type", traceable=True)(_type)
    _install_default_type()
