"""``torch.fft`` in half precision, which torch allows only on CUDA, and for powers of two."""

import functools
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import composite, op_named, register
from harness._util.callers import where

_WIDER = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_FROM_REAL = ("aten::fft_rfft", "aten::fft_ihfft")  # whose last dimension is halved


def _signal_sizes(name: str, signal: Tensor, result: Tensor, given: tuple[Any, ...]) -> list[int]:
    defaults = [each.default_value for each in op_named(name)._schema.arguments[1:3]]
    sizes, dims = (
        [each] if isinstance(each, int) else each for each in (*given, *defaults[len(given) :])
    )
    dims = dims or range(-len(sizes or signal.shape), 0)
    found = [result.shape[dim] for dim in dims]
    if name.startswith(_FROM_REAL):
        found[-1] = sizes[-1] if sizes and sizes[-1] != -1 else signal.shape[dims[-1]]
    return found


def _transform(name: str, signal: Tensor, /, *args: Any) -> Any:
    if signal.dtype not in _WIDER:
        return composite(name)(signal, *args)
    result = composite(name)(signal.to(_WIDER[signal.dtype]), *args)
    sizes = _signal_sizes(name, signal, result, args[:2])
    if any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of{sizes}. Called at {where()}."
        )
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def install() -> None:
    for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        for name in (f"aten::fft_{kind}{dims}" for dims in ("", "2", "n")):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the second is for inference mode
                register(name, key, functools.partial(_transform, name))
