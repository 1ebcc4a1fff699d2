"""Private parts of DTensor's planning of ops."""

from typing import Any

from harness._util.imports import once_imported
from harness._util.patching import wrap

_SCAN = "_propagate_use_strided_shard_flag"


def spare_repeated_scans() -> None:
    """Keep the plan of an optimizer's step from taking time in the square of the parameters.

    For each tensor of a list, torch searches the whole list for a strided shard, and does nothing
    if there is none. One search is enough.
    """
    once_imported("torch.distributed.tensor._sharding_prop", _patch)


def _patch(module: Any) -> None:
    def scan(original: Any, strategy: Any, call: Any) -> None:
        if (has_any := vars(call).get("_harness_is_strided")) is None:
            placements = (each for spec in call.args_spec for each in spec.placements)
            has_any = any(isinstance(each, module._StridedShard) for each in placements)
            call._harness_is_strided = has_any
        if has_any:
            original(strategy, call)

    if hasattr(module, _SCAN):
        wrap(module, _SCAN)(scan)
