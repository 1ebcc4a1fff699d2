"""Ops that torch builds differently on an accelerator, written here in differentiable ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.dispatcher import composite, register

aten = torch.ops.aten


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    from_input = _biased(input_gates, input_bias).chunk(3, dim=1)
    from_hidden = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset, update = ((from_input[gate] + from_hidden[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return (hidden - candidate) * update + candidate, candidate


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _can_swap_data(first: Tensor, second: Tensor) -> bool:
    """``x.data = y`` works between the CPU and CUDA, and FSDP's offloading relies on that."""
    kinds = {first.device.type, second.device.type}
    if first.layout is second.layout and kinds <= {"cpu", "cuda"}:
        return True
    return bool(aten._has_compatible_shallow_copy_type.default.decompose(first, second))


def _softmax(name: str, values: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """CUDA reads float16 and writes float32 in one kernel, with no copy of the input."""
    if values.dtype is torch.float16 and dtype is torch.float32:
        return getattr(aten, f"_{name}").default(values, dim, True)
    return composite(f"aten::{name}.int")(values, dim, dtype)


_COMPOSITES: dict[str, Callable[..., Any]] = {
    "aten::softmax.int": functools.partial(_softmax, "softmax"),
    "aten::log_softmax.int": functools.partial(_softmax, "log_softmax"),
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_has_compatible_shallow_copy_type": _can_swap_data,
}


def install() -> None:
    torch.backends.mha.set_fastpath_enabled(False)  # it needs nested tensors
    for name, built in _COMPOSITES.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the second is for inference mode
            register(name, key, built)
