"""Autocast, with CUDA's policy for each op. A test holds these lists against torch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from harness._compat.dispatcher import has_kernel, library, op_named, op_names, register
from harness._util.patching import wrap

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
    native_layer_norm nll_loss nll_loss2d nuclear_norm pdist poisson_nll_loss pow reciprocal
    renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d linalg_matrix_sqrth
"""
_FLOAT32_UNLESS_TOLD = """
    cumprod cumsum linalg_matrix_norm linalg_vector_norm log_softmax norm prod softmax sum
"""
_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
"""

_STATE = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")

# norm's overloads that take no dtype, and those that do.
_WITH_DTYPE = {
    "aten::norm.Scalar": "aten::norm.ScalarOpt_dtype",
    "aten::norm.ScalarOpt_dim": "aten::norm.ScalarOpt_dim_dtype",
    "aten::norm.names_ScalarOpt_dim": "aten::norm.names_ScalarOpt_dim_dtype",
}
_HALF_TO_FLOAT = {f"aten::{op}.int": f"aten::_{op}" for op in ("softmax", "log_softmax")}

# By the address of each weight: the weight, so that no other takes that address, and its cast.
_casts: dict[int, tuple[Tensor, Tensor]] = {}


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.device.type == "cuda"
        and value.is_floating_point()
        and value.dtype is not torch.float64
    )


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Cast a tensor. A float32 weight's copy is cached, and serves even if the weight changes."""
    if not (
        tensor.requires_grad
        and tensor.is_leaf
        and tensor.dtype is torch.float32
        and dtype is torch.get_autocast_dtype("cuda") is not torch.float32
        and not tensor._is_view()
        and torch.is_autocast_cache_enabled()
        and not torch.is_inference_mode_enabled()
    ):
        return tensor.to(dtype)
    if (cached := _casts.get(tensor._cdata)) is None:
        with torch.enable_grad():  # a later use may need a gradient
            cached = _casts[tensor._cdata] = tensor, tensor.to(dtype)
    return cached[1]


def _clear_casts(original: Callable[[], None]) -> None:
    """Empty the cache of casts, as the outermost autocast block ends."""
    if not torch.compiler.is_dynamo_compiling():  # a compiled graph has casts of its own
        _casts.clear()
    original()


def _call_in(dtype: torch.dtype, name: str, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only(_is_eligible, functools.partial(_cast, dtype), (args, kwargs))
    return op_named(name)(*args, **kwargs)


def _lower_precision(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call_in(torch.get_autocast_dtype("cuda"), name, *args, **kwargs)


def _widest(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if any(_is_eligible(t) and t.dtype is torch.float32 for t in tree_leaves((args, kwargs))):
        return _call_in(torch.float32, name, *args, **kwargs)
    return _lower_precision(name, *args, **kwargs)


def _float32_unless_told(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Ask the op for a float32 result, which needs no copy of its input."""
    if not _is_eligible(args[0]):
        return op_named(name)(*args, **kwargs)
    if name in _HALF_TO_FLOAT:  # these take the dtype by position
        values, dim, dtype = args[0], args[1], args[2] if len(args) > 2 else torch.float32
        if (values.dtype, dtype, values.layout) == (torch.half, torch.float32, torch.strided):
            return op_named(_HALF_TO_FLOAT[name])(values, dim, True)
        return op_named(name)(values, dim, dtype)
    if name in _WITH_DTYPE:  # and these have no defaults
        name, args = _WITH_DTYPE[name], (*args, 2)[:2] if len(args) < 3 else (*args, False)[:4]
    return op_named(name)(*args, **{**kwargs, "dtype": kwargs.get("dtype") or torch.float32})


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


# Each takes the op's name and then its arguments, and calls it.
POLICIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_LOWER_PRECISION.split(), _lower_precision),
    **dict.fromkeys(_FLOAT32.split(), functools.partial(_call_in, torch.float32)),
    **dict.fromkeys(_FLOAT32_UNLESS_TOLD.split(), _float32_unless_told),
    **dict.fromkeys(_WIDEST.split(), _widest),
    "binary_cross_entropy": _refuse,
}


def _apply(policy: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        return policy(name, *args, **kwargs)


def autocast_ops() -> dict[str, str]:
    """The overloads that CUDA autocasts, each with its op's bare name."""
    names = (name for name in op_names("aten") if has_kernel(name, "AutocastCUDA"))
    return {name: name.removeprefix("aten::").partition(".")[0] for name in names}


def _on_the_simulator(original: Any, /, *args: Any) -> Any:
    """Make the simulator the default of torch's functions for autocast's state."""
    return original(*args) if args and isinstance(args[0], str) else original("cuda", *args)


def install() -> None:
    for name in _STATE:
        wrap(torch, name, traceable=True)(_on_the_simulator)
    wrap(torch, "clear_autocast_cache", traceable=True)(_clear_casts)
    vars(torch).update(
        get_autocast_gpu_dtype=lambda: torch.get_autocast_dtype("cuda"),
        set_autocast_gpu_dtype=lambda dtype: torch.set_autocast_dtype("cuda", dtype),
    )
    library("_").fallback(torch.library.fallthrough_kernel, _KEY)
    for name, bare in autocast_ops().items():
        if bare in POLICIES:
            register(name, _KEY, functools.partial(_apply, POLICIES[bare], name))
