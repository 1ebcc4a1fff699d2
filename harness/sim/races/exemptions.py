"""Lines of torch and of libraries that really race, which users cannot mend. See docs/faults.md."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness._compat.autograd import unobserved
from harness._util import callers
from harness._util.imports import once_imported
from harness._util.patching import wrap

# Lightning builds DDP on a new stream, with no wait before or after. It ships under two names.
_LINES = {
    "_setup_model": ("lightning/pytorch/strategies/ddp.py", "pytorch_lightning/strategies/ddp.py"),
    "setup_module": ("lightning/fabric/strategies/ddp.py", "lightning_fabric/strategies/ddp.py"),
}


def covers(site: callers.Site) -> bool:
    if site is None:
        return False
    code = site[0]
    return code.co_filename.replace(os.sep, "/").endswith(_LINES.get(code.co_name, ()))


def _record(tensors: Iterable[Tensor | None], stream: Any = None) -> None:
    """Call ``record_stream`` with one of torch's streams, or with the current one."""
    for tensor in tensors:
        if tensor is not None and tensor.device.type == "cuda":
            with unobserved():
                tensor.record_stream(stream or torch.cuda.current_stream())


def _cast_down(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Add the waits that DDP's mixed precision lacks."""
    parameters = list(model.module.parameters())
    model._mp_stream.wait_stream(torch.cuda.current_stream())
    _record((each.grad for each in parameters), model._mp_stream)
    original(model, *args, **kwargs)
    _record((*parameters, *(each.grad for each in parameters)))


def _cast_up(original: Any, hook_state: Any, bucket: Any) -> Any:
    parameters = bucket.parameters()
    _record((each.grad for each in parameters), hook_state.upcast_stream)
    future = original(hook_state, bucket)
    _record(each.grad for each in parameters)
    return future


def _reshard(original: Any, handle: Any, /, *args: Any, **kwargs: Any) -> None:
    """Add FSDP1's missing ``record_stream``. Under NO_SHARD it drops a copy that compute reads."""
    if handle._offload_params and not handle.uses_sharded_strategy:
        _record([handle.flat_param])
    original(handle, *args, **kwargs)


def install() -> None:
    wrap(DistributedDataParallel, "_root_copy_hook")(_cast_down)
    once_imported(
        "torch.distributed.algorithms.ddp_comm_hooks.mixed_precision_hooks",
        lambda hooks: wrap(hooks, "_reducer_allreduce_and_upcast_hook")(_cast_up),
    )
    once_imported(
        "torch.distributed.fsdp._flat_param",
        lambda module: wrap(module.FlatParamHandle, "reshard")(_reshard),
    )
