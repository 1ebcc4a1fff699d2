"""``torch.compile`` on the simulator: Dynamo and AOTAutograd trace as they would for CUDA."""

import functools
import importlib.util
import inspect
import types
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from harness._compat.dispatcher import op_names, register
from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.kernels.attention import flex
from harness.sim.machine import machine
from harness.sim.ops.generators import SimGenerator
from harness.sim.torch_api import bindings, graph_streams, graph_trees, inductor
from harness.sim.torch_api.properties import DeviceProperties
from harness.stand_ins import state

_RESIZE_STORAGE = "inductor::resize_storage_bytes_"


def _wants_inductor() -> bool:
    """With values it is slow, and changes few of them. Without, memory is the question."""
    if machine.runs_inductor is None:
        return state.is_on and importlib.util.find_spec("triton") is not None
    return machine.runs_inductor


def _is_for_gpu(graph: torch.fx.GraphModule) -> bool:
    examples = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    return any(isinstance(each, Tensor) and each.device.type == "cuda" for each in examples)


def _compile_graph(original: Any, wrapper: Any, graph: Any, inputs: Any, **options: Any) -> Any:
    if not (_is_for_gpu(graph) and _wants_inductor()):
        compiled = _op_by_op(graph, inputs)
    else:
        with mock.patch.dict(wrapper.config, {"triton.cudagraphs": False}):
            compiled = original(wrapper, graph, inputs, **options)
    has_graphs = wrapper.config.get("triton.cudagraphs")
    return graph_trees.reusing_outputs(compiled, inputs) if has_graphs else compiled


def _op_by_op(graph: torch.fx.GraphModule, inputs: Any) -> Any:
    flex.honour_blocks(graph)
    backend: Any = torch._dynamo.lookup_backend("aot_eager")
    part, is_for_gpu = graph_streams.compile_part, _is_for_gpu(graph)
    compiled = backend(graph, inputs, fw_compiler=part, bw_compiler=part)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        machine.has_unfused_code |= is_for_gpu
        return compiled(*args)

    return run


def _new_fake(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Give a fake tensor's device its index. Tracing never reaches the kernels that would."""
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


def _untraced(original: Any, /, *args: Any) -> Any:
    """Call a generator's method outside fake mode, since CUDA makes its state with no op."""
    with torch._C._DisableTorchDispatch():
        return original(*args)


def _time_all_ops_alike(module: types.ModuleType) -> None:
    """Give all ops one cost, where AOTAutograd would ask Triton for the GPU's speed."""
    vars(module)["get_roofline_estimate"] = lambda node: 1.0


def _replace_inductor() -> None:
    backend: Any = torch._TorchCompileInductorWrapper
    wrap(backend, "__call__")(_compile_graph)
    # These would import the rest of Inductor, which takes seconds.
    backend.get_compiler_config = lambda self: dict(self.config)
    backend.reset = lambda self: None


def _update_dynamos_copies() -> None:
    """Replace what Dynamo took out of ``torch.cuda`` if it was imported before we came."""
    from torch._dynamo import device_interface, guards, utils
    from torch._dynamo.variables import ctx_manager

    cuda = torch.cuda
    interface = device_interface.CudaInterface
    for name in ("Event", "Stream"):
        setattr(interface, name, getattr(cuda, name))
    copies = [
        (interface, "get_raw_stream", torch._C._cuda_getCurrentRawStream),
        (interface, "exchange_device", cuda._exchange_device),
        (interface, "maybe_exchange_device", cuda._maybe_exchange_device),
        (ctx_manager.CUDADeviceVariable, "_exchange_fn", cuda._exchange_device),
        (ctx_manager.CUDADeviceVariable, "_maybe_exchange_fn", cuda._maybe_exchange_device),
    ]
    for owner, name, function in copies:
        setattr(owner, name, staticmethod(function))
    vars(utils).update(  # torch's own would make natives, which order nothing
        build_event=lambda args, kwargs, *_: torch.Event(*args, **kwargs),
        build_stream=lambda args, kwargs, *_: torch.Stream(*args, **kwargs),
    )
    for module in (utils, guards):  # a newer torch asks C++, which knows only the default stream
        vars(module)["get_current_stream"] = torch.accelerator.current_stream
    utils.common_constant_types.add(DeviceProperties)


def install() -> None:
    wrap(SimGenerator, "get_state")(_untraced)
    wrap(FakeTensor, "__new__")(_new_fake)
    once_imported("torch._functorch._aot_autograd.streams", _time_all_ops_alike)
    once_imported("torch._dynamo", _adapt_dynamo)  # which takes as long to import as torch


def _adapt_dynamo(_: types.ModuleType) -> None:
    from torch._dynamo.variables import torch as dynamo_rules

    _replace_inductor()
    inductor.install()
    _update_dynamos_copies()
    rules = vars(dynamo_rules)
    # Dynamo knows constants by identity, and steps into our Tensor.cuda.
    guarded = dict.fromkeys((torch.cuda.current_device, bindings.current_index))
    rules["constant_fold_functions"] |= guarded | {torch.cuda.get_device_properties: None}
    rules["constant_fold_functions_need_guards"] |= guarded
    for table in (rules["constant_fold_functions"], rules["constant_fold_functions_need_guards"]):
        # If it is imported after we came, it finds our wrappers, and then steps into them too.
        table |= dict.fromkeys(map(inspect.unwrap, table))
    if _RESIZE_STORAGE in op_names("inductor"):
        register(_RESIZE_STORAGE, "PrivateUse1", _resize_storage)
