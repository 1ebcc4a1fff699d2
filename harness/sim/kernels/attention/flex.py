"""``flex_attention``, through torch's unfused implementation.

That applies ``mask_mod`` to every score and ignores the blocks of the mask, as it does on CUDA.
Inductor's kernel works by blocks, so a graph that was meant for Inductor is made to honour them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch.overrides import TorchFunctionMode

_Key = torch._C.DispatchKey
_BY_BLOCKS = "SIMULATOR_BY_BLOCKS"  # a kernel option of ours, which torch hands on to backward
# Where each op has its block mask. The kernel options come two places later.
_MASK_AT = {flex_attention: 4, flex_attention_backward: 9}


def honour_blocks(graph: torch.fx.GraphModule) -> None:
    at = _MASK_AT[flex_attention] + 2
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=flex_attention):
                node.update_arg(at, {**node.args[at], _BY_BLOCKS: True})
                module.recompile()


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Whether each block of keys is among the first ``counts`` of its row of ``indices``."""
    device = indices.device
    is_used = torch.arange(indices.shape[-1], device=device) < counts.unsqueeze(-1)
    matches = indices.unsqueeze(-1) == torch.arange(columns, device=device)
    return (matches & is_used.unsqueeze(-1)).any(-2)


def _by_blocks(mask: tuple[Any, ...], keys: int) -> Callable[..., Tensor]:
    """A ``mask_mod`` that shows all of a full block, and nothing of one that is not listed."""
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = mask
    columns = -(-keys // width)
    partial = _listed(counts, indices, columns)
    full = (
        torch.zeros_like(partial)
        if full_counts is None
        else _listed(full_counts, full_indices, columns)
    )

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor, *rest: Any) -> Tensor:
        block = batch % partial.shape[0], head % partial.shape[1], query // height, key // width
        visible: Tensor = full[block] | (partial[block] & mask_mod(batch, head, query, key, *rest))
        return visible

    return is_visible


class _FillingConstants(TorchFunctionMode):
    """The unfused code copies -inf from the host, a sync that Inductor's kernel does not have."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and type(args[0]) is float:
            return torch.full((), *args, **kwargs or {})
        return func(*args, **kwargs or {})


def _run(op: Any, /, *args: Any) -> Any:
    at = _MASK_AT[op]
    unfused = op.py_kernels[_Key.CompositeExplicitAutograd]
    if not args[at + 2].get(_BY_BLOCKS):
        return unfused(*args)
    mask = (*args[at][:-1], _by_blocks(args[at], args[1].shape[2]))
    with _FillingConstants():
        return unfused(*args[:at], mask, *args[at + 1 :])


def install() -> None:
    for op in _MASK_AT:
        op.py_impl(_Key.PrivateUse1)(functools.partial(_run, op))
