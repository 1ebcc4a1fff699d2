"""Which inputs each of CUDA's attention backends takes, on the chosen card."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from harness.sim.kernels.attention import efficient, flash
from harness.sim.machine import machine

# Newer torches have fused kernels for more: unbatched inputs, one head of keys without
# enable_gqa, and grouped queries in the efficient backend.
IS_NEWER_TORCH = torch.__version__ >= "2.14"
_OLD_CARD = "it needs a card of capability 8.0 or more"


class Request(NamedTuple):
    """A call of ``scaled_dot_product_attention``, with the fields of torch's ``SDPAParams``."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout: float = 0.0
    is_causal: bool = False
    enable_gqa: bool = False


@functools.cache  # flash says so of every call in float32
def _other_dtype(dtypes: tuple[torch.dtype, ...], given: torch.dtype) -> str:
    return f"it needs a query, key and value in one of {dtypes}, and got {given}"


def _general_objection(
    request: Request, dtypes: tuple[torch.dtype, ...], takes_groups: bool
) -> str | None:
    query, key, value, mask = request[:4]
    if query.device.type != "cuda":
        return "it needs tensors on cuda"
    if not query.ndim == key.ndim == value.ndim == 4:
        return "it needs a query, key and value of 4 dimensions"
    if query.dtype not in dtypes or not query.dtype == key.dtype == value.dtype:
        return _other_dtype(dtypes, query.dtype)
    if query.shape[3] != key.shape[3]:
        return "it needs a query and key with the same head dimension"
    if query.is_nested:
        return None
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        return "it needs a query, key and value with the same batch size"
    heads, groups = query.shape[1], key.shape[1]
    may_share = (takes_groups and request.enable_gqa) or (IS_NEWER_TORCH and groups == 1)
    if groups != value.shape[1] or (
        heads != groups and not (may_share and groups > 0 and heads % groups == 0)
    ):
        return f"it cannot share {groups} heads of keys among {heads} heads of queries here"
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # sympy is slow to import

    if guard_or_false(query.shape[2] == 0) or guard_or_false(key.shape[2] == 0):
        return "it takes no empty sequence"
    if any(each is not None and each.stride()[-1:] != (1,) for each in (query, key, value, mask)):
        return "it needs stride 1 in the last dimension of each input"
    return None


def _flash_objection(request: Request) -> str | None:
    query, key, value, mask = request[:4]
    if not torch._C._get_flash_sdp_enabled():
        return "it is disabled"
    if not machine.model.has_flash_attention:
        return _OLD_CARD
    if mask is not None:
        return "it takes no attn_mask"
    if objection := _general_objection(request, flash.HALVES, True):
        return objection
    if query.shape[3] != value.shape[3] or query.shape[3] > flash.MAX_FEATURES:
        return f"it needs one head dimension, of at most {flash.MAX_FEATURES}"
    is_wide = query.shape[3] > 192 and (query.shape[3] <= 224 or request.dropout > 0)
    is_trained = torch.is_grad_enabled() and any(each.requires_grad for each in request[:3])
    if is_wide and is_trained and not machine.model.trains_wide_flash_heads:
        return "on this card it cannot train with that head dimension"
    if request.is_causal and not query.is_nested and query.shape[2] != key.shape[2]:
        return "with is_causal it needs as many queries as keys"
    return None


def _efficient_objection(request: Request) -> str | None:
    if not torch._C._get_mem_efficient_sdp_enabled():
        return "it is disabled"
    if objection := _general_objection(request, efficient.dtypes(), IS_NEWER_TORCH):
        return objection
    multiple = 16 // request.query.dtype.itemsize
    if any(each.shape[3] % multiple or not each.shape[3] for each in request[:3]):
        return f"it needs head dimensions that are multiples of {multiple}"
    return None


def _cudnn_objection(request: Request) -> str | None:
    query, key, value, mask = request[:4]
    if not torch._C._get_cudnn_sdp_enabled():
        return "it is disabled"
    if not machine.model.has_flash_attention:
        return _OLD_CARD
    if objection := _general_objection(request, flash.HALVES, True):
        return objection
    if any(each.shape[3] % 8 or each.shape[3] > 128 for each in (query, value)):
        return "it needs head dimensions that are multiples of 8, and at most 128"
    if query.is_nested or key.shape[2] == 1:
        return "it needs dense inputs, with more than one key"
    if mask is not None and (mask.requires_grad or mask.ndim not in (2, 4)):
        return "it needs an attn_mask of 2 or 4 dimensions, with no gradient"
    if (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        return "it is not deterministic"
    return None


# For each backend, why it cannot serve a request, or None if it can.
OBJECTIONS: dict[SDPBackend, Callable[[Request], str | None]] = {
    SDPBackend.FLASH_ATTENTION: _flash_objection,
    SDPBackend.EFFICIENT_ATTENTION: _efficient_objection,
    SDPBackend.CUDNN_ATTENTION: _cudnn_objection,
    SDPBackend.MATH: lambda _: None if torch._C._get_math_sdp_enabled() else "it is disabled",
}
_BY_NUMBER = {backend.value: backend for backend in OBJECTIONS}


def choose(request: Request) -> SDPBackend | None:
    """The first backend that serves the request, in the order that ``sdpa_kernel`` can change."""
    for number in torch._C._get_sdp_priority_order():
        if (backend := _BY_NUMBER.get(number)) is not None and not OBJECTIONS[backend](request):
            return backend
    return None


def set_default_order() -> None:
    """Put cuDNN first on the cards where torch does."""
    is_wanted = os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    if is_wanted and machine.model.prefers_cudnn_attention:
        first, order = SDPBackend.CUDNN_ATTENTION.value, torch._C._get_sdp_priority_order()
        torch._C._set_sdp_priority_order(sorted(order, key=lambda each: each != first))
