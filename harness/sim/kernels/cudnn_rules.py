"""What changes for the ops that CUDA hands to cuDNN: recurrent layers and the CTC loss."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from harness._compat.dispatcher import composite, register
from harness._util.callers import where
from harness.sim.memory import storages

_TRAIN_AT = {"input": 6, "data": 7}  # the position of ``train`` in each overload


def _refuse_backward(forward: str, _: object) -> NoReturn:
    raise RuntimeError(
        "cudnn RNN backward can only be called in training mode. The layer ran in eval mode at "
        f"{forward}. Call train() on it, or run it under torch.backends.cudnn.flags(enabled=False)."
    )


def _recur(name: str, train_at: int, /, *args: Any) -> Any:
    results = composite(name)(*args)
    if torch.backends.cudnn.enabled and not args[train_at] and args[0].numel():
        refuse = functools.partial(_refuse_backward, where())
        for result in results:
            # A view gets a new node if it is changed in place, and its base keeps this one.
            if (node := (result if result._base is None else result._base).grad_fn) is not None:
                node.register_prehook(refuse)
    return results


def _ctc_loss(name: str, log_probs: Tensor, targets: Tensor, /, *args: Any) -> Any:
    """Note on the input whether cuDNN would take it, since cuDNN's backward is deterministic."""
    if torch.are_deterministic_algorithms_enabled() and type(log_probs) is Tensor:
        lengths, target_lengths = (torch.as_tensor(each).cpu() for each in args[:2])
        vars(storages.host_view(log_probs).untyped_storage())["for_cudnn"] = (
            torch.backends.cudnn.enabled
            and (log_probs.dtype, targets.dtype, targets.ndim) == (torch.float32, torch.int32, 1)
            and not any(args[2:3])  # the blank is 0
            and bool((lengths == len(log_probs)).all() and (target_lengths < 256).all())
        )
    return composite(name)(log_probs, targets, *args)


def install() -> None:
    for layer in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload, train_at in _TRAIN_AT.items():
            name = f"aten::{layer}.{overload}"
            register(name, "AutogradPrivateUse1", functools.partial(_recur, name, train_at))
    for name in ("aten::ctc_loss.IntList", "aten::ctc_loss.Tensor"):
        register(name, "AutogradPrivateUse1", functools.partial(_ctc_loss, name))
