"""The ops that CUDA refuses under ``torch.use_deterministic_algorithms(True)``.

These are the callers of ``alertNotDeterministic`` in torch's CUDA library. That function's
docstring also lists ``cumsum`` and ``ReflectionPad2d``, which have deterministic kernels by now.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from harness._util.callers import where

_BACKWARDS = """
    avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d fractional_max_pool2d
    fractional_max_pool3d max_pool3d_with_indices grid_sampler_2d grid_sampler_3d replication_pad1d
    replication_pad2d replication_pad3d
"""
_OUT_BACKWARDS = """
    reflection_pad1d reflection_pad3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_MAX_MODE = 2  # of EmbeddingBag
# CUDA's name for the kernel of each op. The CPU itself refuses max_unpool and a plain put_.
_KERNELS = {
    **{f"{op}_backward": f"{op.lstrip('_')}_backward_cuda" for op in _BACKWARDS.split()},
    **{f"{op}_backward": f"{op.lstrip('_')}_backward_out_cuda" for op in _OUT_BACKWARDS.split()},
    **dict.fromkeys(("median", "nanmedian"), "median CUDA with indices output"),
    **dict.fromkeys(
        ("_embedding_bag_backward", "_embedding_bag_dense_backward"),
        "embedding_bag_backward_cuda_max",
    ),
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "bincount": "_bincount_cuda",
    "histc": "_histc_cuda with floating point input",
    "index_reduce": "index_reduce_cuda",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "put": "put_",
    "scatter": "scatter_reduce_cuda_kernel",
    "scatter_reduce": "scatter_reduce_cuda_prod_",
}
# For an op that is refused only sometimes: whether it is, given its arguments.
_ONLY_IF: dict[str, Callable[..., bool]] = {
    "upsample_bilinear2d_backward": lambda *_, **__: torch.__version__ < "2.16",
    **dict.fromkeys(("median", "nanmedian"), lambda *args, **_: len(args) > 1),
    "_embedding_bag_backward": lambda *args, **_: args[8] == _MAX_MODE,
    "_embedding_bag_dense_backward": lambda *args, **_: args[7] == _MAX_MODE,
    "_ctc_loss_backward": lambda *args, **_: not vars(args[1].untyped_storage()).get("for_cudnn"),
    "bincount": lambda *args, **_: len(args) > 1 and args[1] is not None,
    "histc": lambda *args, **_: args[0].is_floating_point(),
    "nll_loss2d_forward": lambda *args, **_: args[3] != 0,  # any reduction but "none"
    "put": lambda *args, **_: any(args[3:]),
    "scatter": lambda *args, reduce=None, **_: reduce == "multiply" and torch.is_tensor(args[3]),
    "scatter_reduce": lambda *args, **_: args[4] == "prod",
}


def _alerting(op: str, compute: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_on = torch.are_deterministic_algorithms_enabled()
    if is_on and (op not in _ONLY_IF or _ONLY_IF[op](*args, **kwargs)):
        is_warning = torch.is_deterministic_algorithms_warn_only_enabled()
        message = (
            f"{_KERNELS[op]} does not have a deterministic implementation, but you set "
            f"'torch.use_deterministic_algorithms(True{', warn_only=True' * is_warning})'. "
        )
        if not is_warning:
            advice = "Turn determinism off for this op, or pass warn_only=True"
            raise RuntimeError(f"{message}{advice}. Called at {where()}.")
        warnings.warn(f"{message}Called at {where()}.", UserWarning, stacklevel=1)
    return compute(*args, **kwargs)


RULES = dict.fromkeys(_KERNELS, _alerting)
