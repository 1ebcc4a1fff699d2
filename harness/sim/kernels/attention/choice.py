"""``scaled_dot_product_attention``, which hands its work to the backend that CUDA would choose."""

import functools
import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from harness._compat.dispatcher import register
from harness._util.callers import where
from harness.errors import HarnessWarning
from harness.sim.kernels.attention import rules
from harness.sim.kernels.attention.rules import Request

aten = torch.ops.aten
_SDPA = aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _request(*args: Any, scale: float | None = None, **kwargs: Any) -> Request:
    return Request(*args, **{name.removesuffix("_p"): value for name, value in kwargs.items()})


def _attention(*args: Any, scale: float | None = None, **kwargs: Any) -> Tensor:
    request = _request(*args, **kwargs)
    if request.query.device.type != "cuda" or not _is_valid(request):
        return _by_torch(request, scale)
    batched = _batched(request)
    backend = _choose(batched)
    if backend == SDPBackend.MATH:
        return _by_torch(request, scale)
    out = _fused(backend, batched, scale)
    return out if batched is request else out.squeeze(0)


def _is_valid(request: Request) -> bool:
    """Tell whether the dtypes agree. If not, torch's own function has the error."""
    query, key, value, mask = request[:4]
    return query.dtype == key.dtype == value.dtype and (
        mask is None or mask.dtype in (torch.bool, torch.float32, query.dtype)
    )


def _batched(request: Request) -> Request:
    query, key, value = request[:3]
    if rules.IS_NEWER_TORCH and query.ndim == key.ndim == value.ndim == 3:
        return request._replace(query=query[None], key=key[None], value=value[None])
    return request


def _choose(request: Request) -> SDPBackend:
    if (backend := rules.choose(request)) is not None:
        return backend
    reasons = "".join(
        f"\n  {each.name}: {objection(request)}" for each, objection in rules.OBJECTIONS.items()
    )
    raise RuntimeError(
        "No available kernel. Aborting execution. simcuda chooses attention's backend as CUDA "
        f"does, and none takes the inputs at {where()}:{reasons}\n"
        "Change the inputs, or allow SDPBackend.MATH in sdpa_kernel."
    )


def _by_torch(request: Request, scale: float | None) -> Tensor:
    """Call torch's own function, which on a simulated device is the math backend."""
    out: Tensor = _SDPA._op_dk(_COMPOSITE, *request[:6], scale=scale, enable_gqa=request.enable_gqa)
    return out


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)


def _fused(backend: SDPBackend, request: Request, scale: float | None) -> Tensor:
    query, key, value, mask, dropout, is_causal, _ = request
    if backend == SDPBackend.FLASH_ATTENTION:
        features = query.shape[3]
        if missing := -features % 8:
            scale = features**-0.5 if scale is None else scale
            query, key, value = (torch.constant_pad_nd(each, (0, missing)) for each in request[:3])
        out: Tensor = aten._scaled_dot_product_flash_attention.default(
            query, key, value, dropout, is_causal, scale=scale
        )[0]
        return out[..., :features] if missing else out
    bias = _additive(mask, query.dtype)
    op: Any = torch._scaled_dot_product_cudnn_attention
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        op = torch._scaled_dot_product_efficient_attention
        bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
    wants_lse = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (query, key, value, bias)
    )
    return cast(Tensor, op(query, key, value, bias, wants_lse, dropout, is_causal, scale=scale)[0])


def _choice_op(*args: Any, **kwargs: Any) -> int:
    return int(_choose(_batched(_request(*args, **kwargs))).value)


def _can_use(backend: SDPBackend, params: Any, debug: bool) -> bool:
    request = Request(*(getattr(params, field) for field in Request._fields))
    objection = rules.OBJECTIONS[backend](request)
    if objection and debug:
        warnings.warn(f"{backend.name} cannot be used: {objection}.", HarnessWarning, stacklevel=3)
    return objection is None


def install() -> None:
    for key in ("AutogradPrivateUse1", "PrivateUse1"):  # the second is for inference mode
        register(_SDPA.name(), key, _attention)
    # In inference mode a subclass such as DTensor meets the op first, and decomposes it with this.
    _SDPA.py_kernels[_COMPOSITE] = _attention
    _SDPA._dispatch_cache.clear()
    register("aten::_fused_sdp_choice", "PrivateUse1", _choice_op)
    vars(torch._C).update(
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=functools.partial(_can_use, SDPBackend.FLASH_ATTENTION),
        _can_use_cudnn_attention=functools.partial(_can_use, SDPBackend.CUDNN_ATTENTION),
        _can_use_mem_efficient_attention=functools.partial(
            _can_use, SDPBackend.EFFICIENT_ATTENTION
        ),
    )
