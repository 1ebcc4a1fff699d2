"""Ops that torch builds differently on an accelerator, written here in differentiable ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness._compat.dispatcher import register
from harness.sim import kernels, machine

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


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Take the CPU's fused kernel when the CPU would, which is quicker and rounds alike."""
    arguments = (query, key, value, mask, dropout, is_causal)
    if not torch.backends.cuda.math_sdp_enabled():  # the user asked for one of CUDA's own kernels
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return _attention(*arguments, **options)
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    is_plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in tensors)
    if (
        is_plain
        and not (mask is not None and mask.requires_grad)
        and len(query)
        and query.ndim == 4
    ):
        with torch.no_grad():
            choice = kernels.kernel_for("aten::_fused_sdp_choice")(*arguments, **options)
        if choice == SDPBackend.FLASH_ATTENTION.value and not options.get("enable_gqa"):
            if mask is not None and mask.dtype is torch.bool:
                mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
            fused = aten._scaled_dot_product_flash_attention_for_cpu
            scale = options.get("scale")
            return fused(query, key, value, dropout, is_causal, attn_mask=mask, scale=scale)[0]
    return aten.scaled_dot_product_attention.default.decompose(*arguments, **options)


def _histc(tensor: Tensor, *args: Any) -> Any:
    """CUDA also counts integers, as routers of experts have it do."""
    count = kernels.kernel_for("aten::histc")
    if tensor.is_floating_point():
        return count(tensor, *args)
    return count(tensor.double(), *args).to(tensor.dtype)


def _can_swap_data(first: Tensor, second: Tensor) -> bool:
    """``x.data = y`` works between the CPU and CUDA, and FSDP's offloading relies on that."""
    kinds = {first.device.type, second.device.type}
    if first.layout is second.layout and kinds <= {"cpu", machine.TYPE}:
        return True
    return bool(aten._has_compatible_shallow_copy_type.default.decompose(first, second))


_COMPOSITES: dict[str, Callable[..., Any]] = {
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::scaled_dot_product_attention": _attention,
    "aten::_has_compatible_shallow_copy_type": _can_swap_data,
}


def install() -> None:
    torch.backends.mha.set_fastpath_enabled(False)  # it needs nested tensors
    register("aten::histc", "PrivateUse1", _histc)
    for name, composite in _COMPOSITES.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the second is for inference mode
            register(name, key, composite)
