"""Autocast on sim, with CUDA's policy for each op. A test holds these lists against torch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from harness._compat.dispatcher import has_kernel, library, op_named, op_names, register
from harness._util.patching import wrap
from harness.sim import machine

_KEY = "AutocastPrivateUse1"
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))

_LOWER_PRECISION = """
    _convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
    addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d conv_transpose3d convolution cudnn_convolution cudnn_convolution_transpose
    einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell
    rnn_tanh_cell scaled_dot_product_attention _cudnn_rnn
"""
_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits
    cdist cosh cosine_embedding_loss cosine_similarity dist erfinv exp expm1 frobenius_norm
    group_norm hinge_embedding_loss huber_loss kl_div l1_loss layer_norm log log10 log1p log2
    logsumexp margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    native_layer_norm nll_loss nll_loss2d norm nuclear_norm pdist poisson_nll_loss pow reciprocal
    renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d linalg_matrix_sqrth
"""
_FLOAT32_UNLESS_TOLD = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax prod softmax sum
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_STATE = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")

Policy = Callable[[tuple[Any, ...], dict[str, Any]], torch.dtype | None]


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == machine.TYPE
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )


def _float32_unless_told(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype | None:
    return None if kwargs.get("dtype") is not None else torch.float32


def _widest(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    dtypes = {each.dtype for each in tree_leaves((args, kwargs)) if _is_eligible(each)}
    return torch.float32 if torch.float32 in dtypes else torch.get_autocast_dtype(machine.TYPE)


def _refuse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


POLICIES: dict[str, Policy] = {
    **dict.fromkeys(_LOWER_PRECISION.split(), lambda *_: torch.get_autocast_dtype(machine.TYPE)),
    **dict.fromkeys(_FLOAT32.split(), lambda *_: torch.float32),
    **dict.fromkeys(_FLOAT32_UNLESS_TOLD.split(), _float32_unless_told),
    **dict.fromkeys(_WIDEST.split(), _widest),
    "binary_cross_entropy": _refuse,
}


def _cast_and_call(name: str, policy: Policy, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        told = name.endswith("softmax.int") and len(args) > 2 and args[2] is not None
        if not told and (dtype := policy(args, kwargs)) is not None:
            args, kwargs = tree_map_only(_is_eligible, lambda t: t.to(dtype), (args, kwargs))
        return op_named(name)(*args, **kwargs)


def autocast_ops() -> dict[str, str]:
    """The overloads that CUDA autocasts, each with its op's bare name."""
    names = (name for name in op_names("aten") if has_kernel(name, "AutocastCUDA"))
    return {name: name.removeprefix("aten::").partition(".")[0] for name in names}


def _on_the_simulator(original: Any, /, *args: Any) -> Any:
    """Without a device type, torch's functions for autocast's state mean real CUDA."""
    if not (args and isinstance(args[0], str)):
        return original(machine.TYPE, *args)
    return original(machine.TYPE if args[0] == "cuda" else args[0], *args[1:])


def install() -> None:
    for name in _STATE:
        wrap(torch, name, traceable=True)(_on_the_simulator)
    vars(torch).update(
        get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype(machine.TYPE),
        set_autocast_gpu_dtype=lambda dtype: torch.set_autocast_dtype(machine.TYPE, dtype),
    )
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    for name, bare in autocast_ops().items():
        if bare in POLICIES:
            register(name, _KEY, functools.partial(_cast_and_call, name, POLICIES[bare]))
