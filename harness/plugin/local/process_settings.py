"""The settings that torch and NumPy keep for a process or a thread, out of Python's sight."""

import sys
from collections.abc import Iterator
from typing import Any

SEED = "torch's seed"


def read() -> dict[str, object]:
    """By the names that a report gives them, for the libraries that are imported."""
    settings: dict[str, object] = {"the recursion limit": sys.getrecursionlimit()}
    if numpy := sys.modules.get("numpy"):
        settings["NumPy's handling of errors"] = numpy.geterr()
    if "torch" in sys.modules:
        settings.update(_of_torch())
    return settings


def changed(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """A library that was imported in between has nothing to compare with."""
    return [name for name, value in before.items() if after[name] != value]


def _of_torch() -> Iterator[tuple[str, object]]:
    import torch

    from harness._compat import settings

    backends: Any = torch.backends  # its modules make their attributes as they are read
    yield SEED, torch.initial_seed()
    yield "torch's default dtype", torch.get_default_dtype()
    yield "torch's grad mode", (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    yield "torch's anomaly detection", torch.is_anomaly_enabled()
    yield "torch's number of threads", torch.get_num_threads()
    yield "torch's warn-always mode", torch.is_warn_always_enabled()
    yield "torch's flushing of denormals", sys.float_info.min / 2 == 0
    for kind in ("cpu", "cuda"):
        yield (
            f"autocast on {kind}",
            (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)),
        )
    yield "torch's deterministic algorithms", torch.get_deterministic_debug_mode()
    yield (
        "torch's float32 precision",  # the older getters raise once the newer setters are used
        [
            each.fp32_precision
            for each in (
                backends,
                backends.cuda.matmul,
                backends.cudnn.conv,
                backends.mkldnn.matmul,
            )
        ],
    )
    yield (
        "torch.backends",
        (
            *(backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
            *(backends.mkldnn.enabled, backends.mha.get_fastpath_enabled()),
            *(backends.cuda.flash_sdp_enabled(), backends.cuda.mem_efficient_sdp_enabled()),
            *(backends.cuda.math_sdp_enabled(), backends.cuda.cudnn_sdp_enabled()),
            backends.quantized.engine,
        ),
    )
    yield (
        "torch.__future__",
        (
            torch.__future__.get_overwrite_module_params_on_conversion(),
            torch.__future__.get_swap_module_params_on_conversion(),
        ),
    )
    yield from settings.read()
