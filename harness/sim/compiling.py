"""``torch.compile`` on sim: Dynamo and AOTAutograd trace as they would for CUDA."""

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import torch as dynamo_rules
from torch._subclasses import FakeTensor

from harness._compat.dispatcher import op_names, register
from harness._util.patching import wrap
from harness.sim import machine
from harness.sim.attention import flex

_RESIZE_STORAGE = "inductor::resize_storage_bytes_"
# Dynamo knows these as constants by their identity, and we have replaced them. is_available must
# stay out: it answers by who calls it, and the caller would be Dynamo.
_CONSTANTS = ("current_device", "get_device_properties")


def _compile_graph(_: Any, wrapper: object, graph: Any, inputs: Any, **options: Any) -> Any:
    """Inductor writes kernels for real devices. Tracing, the part that can go wrong, still runs."""
    flex.honour_blocks(graph)
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _new_fake(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Tracing never reaches the kernels that turn cuda into sim."""
    if len(args) > 2:  # the mode, a meta tensor, the device
        args = (*args[:2], _resolved(args[2]), *args[3:])
    elif "device" in kwargs:
        kwargs["device"] = _resolved(kwargs["device"])
    return original(cls, *args, **kwargs)


def _resolved(device: torch.device | str | None) -> torch.device | str | None:
    is_cuda = device is not None and torch.device(device).type == "cuda"
    return machine.resolve(torch.device(device)) if device and is_cuda else device


def _resize_storage(tensor: Tensor, nbytes: int) -> None:
    tensor.untyped_storage().resize_(nbytes)


def install() -> None:
    wrap(torch._TorchCompileInductorWrapper, "__call__")(_compile_graph)
    wrap(FakeTensor, "__new__")(_new_fake)
    rules = vars(dynamo_rules)
    rules["constant_fold_functions"] |= dict.fromkeys(getattr(torch.cuda, n) for n in _CONSTANTS)
    rules["constant_fold_functions_need_guards"][torch.cuda.current_device] = None
    if _RESIZE_STORAGE in op_names("inductor"):
        register(_RESIZE_STORAGE, "PrivateUse1", _resize_storage)
