"""DeepSpeed's ops, which it would compile at first use: ``fused_adam`` and ``cpu_adam``.

The CPU's Adam needs no GPU, but it needs a compiler, and reads memory where no check sees it and
where ``shapes_only`` has none.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.kernels.packages import multi_tensor
from harness.sim.kernels.packages.extensions import extension
from harness.sim.machine import limits
from harness.stand_ins import state

_OTHER_OPTIMIZER = "Choose Adam or AdamW in its configuration, or pass an optimizer of torch's"
_ADVICE = {
    "fused_lamb": _OTHER_OPTIMIZER,
    "fused_lion": _OTHER_OPTIMIZER,
    "quantizer": "Turn zero_quantized_weights and zero_quantized_gradients off",
    "transformer_inference": "Pass replace_with_kernel_inject=False",
}
_is_decoupled: dict[int, bool] = {}  # of each CPU Adam


def _fused_adam(chunk: int, overflow: Tensor, lists: multi_tensor.Lists, *numbers: float) -> None:
    multi_tensor.check(lists, [lists[0][0].dtype] * 4)
    multi_tensor.adam(lists, *numbers)


def _create_adam(number: int, *args: Any) -> None:
    _is_decoupled[number] = args[5]  # every step passes the others again


@torch.no_grad()
def _cpu_adam(number: int, step: int, *args: Any) -> None:
    *rates, decay, corrects = args[:6]
    param, grad, mean, square = given = args[6:10]
    scale = args[10] if args[10:] else 1.0
    multi_tensor.require_dtype(grad, param.dtype)
    multi_tensor.require_dtype(square, mean.dtype)
    dense = [each.contiguous() for each in given]
    lists = [[dense[at]] for at in (1, 0, 2, 3)]
    multi_tensor.adam(lists, *rates, step, _is_decoupled[number], corrects, decay, grad_scale=scale)
    for target, result in zip(given, dense, strict=True):
        if target is not result and target is not grad:
            target.copy_(result)
    for bfloat16_copy in args[11:]:
        bfloat16_copy.copy_(param)


def _op(name: str, advice: str, **functions: Any) -> Any:
    source = SimpleNamespace(PACKAGE="DeepSpeed", ADVICE=advice, __all__=[*functions], **functions)
    return extension(name, source)


def _replace_ops(builders: Any) -> None:
    fused = _op("fused_adam", _OTHER_OPTIMIZER, multi_tensor_adam=_fused_adam)
    on_cpu = _op(
        "cpu_adam",
        "Turn ZenFlow and SuperOffload off",
        create_adam=_create_adam,
        destroy_adam=_is_decoupled.pop,
        adam_update=_cpu_adam,
        adam_update_scaled=_cpu_adam,
        adam_update_scaled_copy=_cpu_adam,
        adam_copy_supported=lambda: True,
        adam_grad_scale_supported=lambda: True,
        adam_block_numel=lambda: 1,
    )

    @wrap(builders.OpBuilder, "load")
    def load(original: Callable[..., Any], builder: Any, /, *args: Any, **kwargs: Any) -> Any:
        name, needs_gpu = builder.name, isinstance(builder, builders.CUDAOpBuilder)
        if name == "cpu_adam":
            return on_cpu
        if name == "fused_adam" and needs_gpu:
            return fused
        what = f"DeepSpeed's op {name!r}"
        if needs_gpu:
            advice = _ADVICE.get(name, "Turn off the feature that loads it")
            raise limits.refusal(what, "equivalent of its CUDA kernels", advice)
        if state.is_on and "cpu_" in name:
            raise limits.refusal(what, "values for it under shapes-only", _OTHER_OPTIMIZER)
        return original(builder, *args, **kwargs)


def install() -> None:
    once_imported("deepspeed.ops.op_builder.builder", _replace_ops)
