"""The ``record_stream`` that FSDP1 lacks when it offloads whole parameters. See docs/faults.md."""

from typing import Any

from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim import machine, streams


def _reshard(original: Any, handle: Any, /, *args: Any, **kwargs: Any) -> None:
    """Under NO_SHARD, compute reads the very copy that another stream made, and this drops it."""
    __tracebackhide__ = True
    is_offloaded_whole = handle._offload_params and not handle.uses_sharded_strategy
    if is_offloaded_whole and handle.flat_param.device.type == machine.TYPE:
        streams.record_stream(handle.flat_param, streams.current_stream())
    original(handle, *args, **kwargs)


def install() -> None:
    once_imported(
        "torch.distributed.fsdp._flat_param",
        lambda module: wrap(module.FlatParamHandle, "reshard")(_reshard),
    )
