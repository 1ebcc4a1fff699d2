"""The settings that torch keeps for a process or a thread: reading them, and putting them back."""

import contextvars
import copy
import functools
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_C: Any = torch._C
_CPU = torch.device("cpu")
_CONFIG_MODULES = (
    "torch._dynamo.config",
    "torch._functorch.config",
    "torch._inductor.config",
    "torch.compiler.config",
    "torch.distributed.config",
    "torch.fx.experimental._config",
    "torch.utils.serialization.config",
)
# Each has a _get_ and a _set_ function in torch._C, if this build of torch has it.
_FLAGS = {
    "cudnn_enabled": "torch.backends.cudnn.enabled",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic",
    "mkldnn_enabled": "torch.backends.mkldnn.enabled",
    "mkldnn_deterministic": "torch.backends.mkldnn.deterministic",
    "nnpack_enabled": "torch.backends.nnpack",
    "qengine": "torch.backends.quantized.engine",
    "cublas_allow_fp16_accumulation": "torch.backends.cuda.matmul.allow_fp16_accumulation",
    "math_sdp_allow_fp16_bf16_reduction": "torch.backends' reductions in math attention",
    "sdp_priority_order": "torch.backends' order of attention kernels",
    "linalg_preferred_backend": "torch.backends.cuda.preferred_linalg_library",
    "deterministic_fill_uninitialized_memory": "torch's filling of new memory",
    "warnAlways": "torch's warn-always mode",
}
# A backend's precision is the default of its ops', so it is put back before them.
_PRECISIONS = (
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
)
_CONTAINERS = (list, set, dict)

function_modes = torch._C._len_torch_function_stack


class _Setting(NamedTuple):
    name: str  # as a report gives it
    get: Callable[[], object]
    set: Callable[[Any], object] | None = None


def read(only: Container[str] | None = None) -> dict[str, object]:
    """Return the settings, by the names that a report gives them."""
    return {name: get() for name, get, _ in _settings() if only is None or name in only}


def restore(values: Mapping[str, object]) -> bool:
    """Put back some of what ``read`` gave, and return whether all of that could be."""
    chosen = [each for each in _settings() if each.name in values]
    for name, get, put in chosen:
        if put is not None and get() != values[name]:
            put(values[name])
    return all(get() == values[name] for name, get, _ in chosen)


@functools.cache
def _settings() -> tuple[_Setting, ...]:
    return (*_modes(), *_backends(), *_hooks(), *map(_config, _CONFIG_MODULES))


def _modes() -> Iterator[_Setting]:
    yield _Setting("torch's default dtype", torch.get_default_dtype, torch.set_default_dtype)
    yield _Setting("torch's default device", _default_device, _set_default_device)
    yield _Setting("torch's function modes", function_modes, _leave_function_modes)
    yield _Setting("torch's dispatch modes", _C._len_torch_dispatch_stack)
    yield _Setting("torch's grad mode", torch.is_grad_enabled, torch.set_grad_enabled)
    yield _Setting("torch's inference mode", torch.is_inference_mode_enabled)
    yield _Setting(
        "torch's anomaly detection",
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda both: torch.set_anomaly_enabled(*both),
    )
    yield _Setting(
        "torch's deterministic algorithms",
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda both: _C._set_deterministic_algorithms(both[0], warn_only=both[1]),
    )
    yield _Setting(
        "torch's threads for backward",
        _C._is_multithreading_enabled,
        _C._set_multithreading_enabled,
    )
    yield _Setting("torch's number of threads", torch.get_num_threads, torch.set_num_threads)
    yield _Setting(
        "torch's flushing of denormals",
        lambda: sys.float_info.min / 2 == 0,
        torch.set_flush_denormal,
    )
    yield _Setting(
        "torch's checks of sparse tensors",
        _C._check_sparse_tensor_invariants,
        _C._set_check_sparse_tensor_invariants,
    )
    yield _Setting(
        "torch.cuda's sync debug mode",
        lambda: _C._cuda_get_sync_debug_mode() if torch.cuda.is_initialized() else 0,
        torch.cuda.set_sync_debug_mode,
    )
    printing = vars(torch._tensor_str.PRINT_OPTS)
    yield _Setting("torch's print options", printing.copy, printing.update)
    yield _Setting(
        "torch's strategy for sharing memory",
        torch.multiprocessing.get_sharing_strategy,
        torch.multiprocessing.set_sharing_strategy,
    )
    for kind in ("cpu", "cuda"):
        yield _pair(f"autocast on {kind}", _C.is_autocast_enabled, _C.set_autocast_enabled, kind)
        yield _pair(
            f"autocast's dtype on {kind}", _C.get_autocast_dtype, _C.set_autocast_dtype, kind
        )
    yield _Setting("autocast's cache", _C.is_autocast_cache_enabled, _C.set_autocast_cache_enabled)
    for verb in ("overwrite", "swap"):
        name = f"{verb}_module_params_on_conversion"
        get, put = (getattr(torch.__future__, f"{each}_{name}") for each in ("get", "set"))
        yield _Setting(f"torch.__future__'s {name}", get, put)


def _backends() -> Iterator[_Setting]:
    for flag, name in _FLAGS.items():
        if hasattr(_C, f"_get_{flag}"):
            yield _Setting(name, getattr(_C, f"_get_{flag}"), getattr(_C, f"_set_{flag}"))
    for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        get, put = getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kernel}")
        yield _Setting(f"torch.backends' {kernel} attention", get, put)
    for dtype in ("fp16", "bf16"):
        name = f"allow_{dtype}_reduced_precision_reduction"
        matmul = torch.backends.cuda.matmul
        get = getattr(_C, f"_get_cublas_{name}")
        yield _Setting(
            f"torch.backends.cuda.matmul.{name}", get, functools.partial(setattr, matmul, name)
        )
    attention = torch.backends.mha
    yield _Setting(
        "torch.backends.mha", attention.get_fastpath_enabled, attention.set_fastpath_enabled
    )
    yield _Setting("torch's float32 precision", _float32_precision, _set_float32_precision)


def _hooks() -> Iterator[_Setting]:
    """Yield the settings for torch's global hooks.

    They are never put back, since a library may have added its own for good, as it was imported.
    """
    members = vars(torch.nn.modules.module).items()
    tables = [
        each for name, each in members if name.startswith("_global_") and isinstance(each, dict)
    ]
    yield _Setting("torch's global module hooks", lambda: [key for each in tables for key in each])
    yield _Setting(
        "torch's global optimizer hooks",
        lambda: [*_global_optimizer_pre_hooks, *_global_optimizer_post_hooks],
    )
    yield _Setting(
        "torch's hooks for saved tensors",
        functools.partial(_C._autograd._top_saved_tensors_default_hooks, True),
    )


def _pair(name: str, get: Callable[..., object], put: Callable[..., object], key: str) -> _Setting:
    return _Setting(name, functools.partial(get, key), functools.partial(put, key))


def _default_device() -> torch.device:
    """Return the default device.

    torch keeps it as a function mode, and is slow to find that there is none.
    """
    return torch.get_default_device() if function_modes() else _CPU


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


def _leave_function_modes(depth: int) -> None:
    """Pop function modes down to ``depth``, such as a ``with torch.device(...)`` left open."""
    while function_modes() > depth:
        torch._C._pop_torch_function_stack()


def _float32_precision() -> tuple[object, ...]:
    older: list[object] = []
    for get in (_C._get_float32_matmul_precision, _C._get_cudnn_allow_tf32):
        try:
            older.append(get())
        except RuntimeError:  # once the newer settings contradict it
            older.append(None)
    return *older, *[_C._get_fp32_precision_getter(*each) for each in _PRECISIONS]


def _set_float32_precision(values: tuple[object, ...]) -> None:
    matmul, cudnn, *newer = values
    if matmul is not None:
        _C._set_float32_matmul_precision(matmul)
    if cudnn is not None:
        _C._set_cudnn_allow_tf32(cudnn)
    for place, value in zip(_PRECISIONS, newer, strict=True):
        if _C._get_fp32_precision_getter(*place) != value:
            _C._set_fp32_precision_setter(*place, value)


def _config(module: str) -> _Setting:
    """Make a setting of a config module.

    Its value has the entries that are not at their defaults.
    """

    def get() -> dict[str, object]:
        if (config := sys.modules.get(module)) is None or not hasattr(config, "_config"):
            return {}
        return {
            name: copy.copy(value) if isinstance(value, _CONTAINERS) else value
            for name, value in _overrides(config)
            if type(value) is not object and value != _default_of(config._config[name])
        }

    def put(values: dict[str, object]) -> None:
        config = sys.modules[module]
        for name, now in {**values, **get()}.items():
            # A library may have added its own to a container for good, as it was imported.
            if not isinstance(now, _CONTAINERS):
                setattr(config, name, values.get(name, _default_of(config._config[name])))

    return _Setting(module, get, put)


def _overrides(config: Any) -> list[tuple[str, object]]:
    """List a config module's overrides.

    Asking each of hundreds of entries would show in the cost of every test.
    """
    if names := _names_by_variable(config):
        return [(names[key], v) for key, v in contextvars.copy_context().items() if key in names]
    return [(name, entry.user_override) for name, entry in config._config.items()]


@functools.cache
def _names_by_variable(config: Any) -> dict[object, str]:
    """Map a config module's context variables to their entries' names.

    It is empty where this torch keeps its overrides in plain attributes.
    """
    overrides = ((entry.user_override, name) for name, entry in config._config.items())
    return {each: name for each, name in overrides if isinstance(each, contextvars.ContextVar)}


def _default_of(entry: Any) -> object:
    return entry.default if type(entry.env_value_default) is object else entry.env_value_default
