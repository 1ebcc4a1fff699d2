"""The waits that DDP's mixed precision lacks. It really races: see docs/faults.md."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim import machine, streams


def _record(tensors: Iterable[Tensor | None], stream: Any) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.device.type == machine.TYPE:
            streams.record_stream(tensor, stream)


def _cast_down(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    current, parameters = streams.current_stream(), list(model.module.parameters())
    model._mp_stream.wait_stream(current)
    _record((each.grad for each in parameters), model._mp_stream)
    original(model, *args, **kwargs)
    _record((*parameters, *(each.grad for each in parameters)), current)


def _cast_up(original: Any, hook_state: Any, bucket: Any) -> Any:
    __tracebackhide__ = True
    parameters = bucket.parameters()
    _record((each.grad for each in parameters), hook_state.upcast_stream)
    future = original(hook_state, bucket)
    _record((each.grad for each in parameters), streams.current_stream())
    return future


def install() -> None:
    wrap(DistributedDataParallel, "_root_copy_hook")(_cast_down)
    once_imported(
        "torch.distributed.algorithms.ddp_comm_hooks.mixed_precision_hooks",
        lambda hooks: wrap(hooks, "_reducer_allreduce_and_upcast_hook")(_cast_up),
    )
