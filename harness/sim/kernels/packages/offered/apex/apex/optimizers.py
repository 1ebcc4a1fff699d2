"""``FusedAdam``, with Apex's state: a step count in each group, and moments in float32."""

from collections.abc import Callable
from typing import Any

import torch

from harness.sim.kernels.packages import multi_tensor
from harness.sim.kernels.packages.extensions import refusing
from harness.sim.machine import limits

from .multi_tensor_apply import multi_tensor_applier

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def _refused(name: str) -> type:
    refuse = refusing(f"apex.optimizers.{name}", multi_tensor.ADVICE)
    return type(name, (torch.optim.Optimizer,), {"__init__": refuse})


FusedAdagrad, FusedLAMB = _refused("FusedAdagrad"), _refused("FusedLAMB")
FusedNovoGrad, FusedSGD = _refused("FusedNovoGrad"), _refused("FusedSGD")


class FusedAdam(torch.optim.Optimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support the AMSGrad variant.")
        if capturable or master_weights:
            advice = "Install Apex, which needs no compiled extensions here"
            raise limits.refusal("The offered apex's capturable FusedAdam", "code for it", advice)
        rates = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**rates, "bias_correction": bias_correction})
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device="cuda")

    def zero_grad(self) -> None:  # type: ignore[override]
        super().zero_grad()  # which Apex also leaves at its default, so the gradients always go

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        for group in filter(lambda each: each["params"], self.param_groups):
            group["step"] = group.get("step", 0) + 1
            params = [each for each in group["params"] if each.grad is not None]
            if any(each.dtype not in _DTYPES for each in params):
                raise RuntimeError("FusedAdam only support fp16 and fp32.")
            for dtype in _DTYPES:
                if rows := [self._row(each) for each in params if each.dtype == dtype]:
                    multi_tensor_applier(
                        multi_tensor.multi_tensor_adam,
                        self._dummy_overflow_buf,
                        [[*column] for column in zip(*rows, strict=True)],
                        *(group["lr"], *group["betas"], group["eps"], group["step"]),
                        *(self.adam_w_mode, group["bias_correction"], group["weight_decay"]),
                    )
        return loss

    def _row(self, param: Any) -> tuple[torch.Tensor, ...]:
        if not (state := self.state[param]):
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = torch.zeros_like(param).float()
        return param.grad, param, state["exp_avg"], state["exp_avg_sq"]
