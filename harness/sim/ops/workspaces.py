"""The memory that CUDA's kernels take from the allocator beside their results.

cuBLAS keeps a workspace. The rest are large temporaries, estimated from the kernels' source, which
are freed as the op returns.
"""

import os
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.autograd import is_in_backward
from harness.sim.machine import machine
from harness.sim.memory import usage
from harness.sim.memory.breakdown import WORKSPACES

PRODUCTS = frozenset(
    "mm addmm bmm baddbmm addbmm mv addmv dot vdot _addmm_activation _scaled_mm _int_mm".split()  # noqa: SIM905
)
chosen_size: int | None = None  # by torch.backends.cuda.cublas_workspace_size


def cublas_size() -> int:
    if chosen_size is not None:
        return chosen_size
    pieces = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    if not pieces:
        return machine.model.cublas_workspace
    return sum(int(kib) * 1024 * int(count) for kib, count in pieces)


def take_for_cublas(index: int, for_backward: bool) -> None:
    """Allocate the workspace of this thread and stream. On CUDA, backward has its own thread."""
    used, stream = usage.by_device[index], machine.current_stream(index)
    key = for_backward or threading.get_ident(), stream
    is_needed = key not in used.workspaces and not machine.model.counts_only_tensors
    if is_needed and (nbytes := cublas_size()):
        used.workspaces[key] = used.allocate(nbytes, stream, None, None, WORKSPACES)


def take(short: str, index: int, args: tuple[Any, ...]) -> None:
    """Allocate what that op needs, after its results."""
    if machine.host is None or machine.model.counts_only_tensors:
        return
    if short in PRODUCTS:
        take_for_cublas(index, is_in_backward())
    if sizes := _TEMPORARIES[short](*args):
        usage.allocate_briefly(usage.by_device[index], machine.current_stream(index), sizes)


def _for_product(*args: Any) -> list[int]:
    """cuBLAS needs a stride of 1 in each matrix, so torch copies those without."""
    matrices = [each for each in args if isinstance(each, Tensor)][-2:]
    return [
        each.nbytes
        for each in matrices
        if each.layout is torch.strided and each.ndim > 1 and 1 not in each.stride()[-2:]
    ]


def _copies_of(*positions: int) -> Callable[..., list[int]]:
    """For a kernel that makes those of its arguments contiguous."""

    def sizes(*args: Any) -> list[int]:
        inputs = (args[at] for at in positions if args[at].layout is torch.strided)
        return [each.nbytes for each in inputs if not each.is_contiguous()]

    return sizes


def _for_flash_backward(_: Tensor, query: Tensor, key: Tensor, *rest: Any) -> list[int]:
    """The query's gradient is summed in float32. Shared keys get a gradient for each head."""
    batch, heads, length, features = query.shape
    rows = batch * heads * (length + -length % 128)
    by_head = key.nbytes // key.shape[1] * heads if key.shape[1] != heads else 0
    return [rows * 4, rows * (features + -features % 32) * 4, by_head, by_head]


def _for_fused_backward(_: Tensor, query: Tensor, *rest: Any) -> list[int]:
    return [query.numel() * 4, query.numel() // max(1, query.shape[-1]) * 4]


def _for_safe_softmax(scores: Tensor, *rest: Any) -> list[int]:
    """It takes a softmax, finds the rows that are all masked, and writes a copy without them."""
    return [scores.nbytes, scores.numel()]


def _for_sort(keys: Tensor, *rest: Any) -> list[int]:
    """A radix sort has a second buffer for the keys, and for their indexes."""
    return [keys.nbytes, keys.numel() * 8] if max(keys.shape, default=0) > 4096 else []


def _for_loss(given: Tensor, target: Tensor, reduction: int = 1, *rest: Any) -> list[int]:
    return [given.nbytes] if reduction else []


_TEMPORARIES: dict[str, Callable[..., list[int]]] = {
    **dict.fromkeys(PRODUCTS, _for_product),
    **dict.fromkeys(("_softmax", "_log_softmax", "native_layer_norm"), _copies_of(0)),
    **dict.fromkeys(("_fused_rms_norm", "embedding_dense_backward"), _copies_of(0)),
    **dict.fromkeys(("_softmax_backward_data", "_log_softmax_backward_data"), _copies_of(0, 1)),
    **dict.fromkeys(("native_layer_norm_backward", "_fused_rms_norm_backward"), _copies_of(0, 1)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss"), _for_loss),
    "_scaled_dot_product_flash_attention_backward": _for_flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _for_fused_backward,
    "_scaled_dot_product_cudnn_attention_backward": _for_fused_backward,
    "_safe_softmax": _for_safe_softmax,
    "logsumexp": lambda values, *rest: [values.nbytes],
    "sort": _for_sort,
}
OPS = frozenset(_TEMPORARIES)
