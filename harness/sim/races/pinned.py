"""The host's own use of pinned memory, which a ``non_blocking`` copy may still be working on."""

from typing import Any

import torch
from torch import Tensor

from harness._util import callers, regions
from harness._util.imports import once_imported
from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.machine.clocks import Stream, lock
from harness.sim.memory import pinning, storages
from harness.sim.ops import host_ops
from harness.sim.ops.host_ops import is_watched
from harness.sim.races import findings, host_copies, reports
from harness.sim.races.buffers import buffer_of

_THE_HOST = Stream("the host", -1, -1)
_READ_WITH_NO_OP = ("tolist", "__reduce_ex__", "__deepcopy__", "share_memory_")


def watch(tensor: Tensor) -> None:
    """Have the ops on a pinned tensor seen."""
    buffer_of(pinning.block_of(tensor), _THE_HOST, "pinning")
    host_ops.watch(tensor)


def access(name: str, tensor: Tensor, is_write: bool, part: regions.View | None = None) -> None:
    """Judge a read or write by the host of a CPU tensor, or of that ``part`` of its storage."""
    if tensor.layout is not torch.strided:
        return
    block = vars(tensor.untyped_storage()).get("block")
    if (host := machine.host) is None or not findings.is_on:
        host_copies.before_use(tensor)
    elif block is not None and (buffer := block.history) is not None:
        with lock:
            if copy := buffer.conflict(part or storages.view_of(tensor), is_write, host.clock):
                verb, site = "writes" if is_write else "reads", callers.user_site()
                findings.add(reports.with_the_host(buffer, copy, name, verb, site))
        findings.raise_due()


def _read_whole(original: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if is_watched(tensor):
        access(original.__name__, tensor, False)
    return original(tensor, *args, **kwargs)


def _split(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Judge the indexes of ``tensor_split``, which C++ reads with no op."""
    for each in (*args[1:2], kwargs.get("tensor_indices_or_sections")):
        if isinstance(each, Tensor) and not torch.compiler.is_compiling() and is_watched(each):
            access("tensor_split", each, False)
    return original(*args, **kwargs)


def _watch_safetensors(module: Any) -> None:
    """Judge what safetensors saves, which it reads through each tensor's address."""
    for name in ("save", "save_file"):

        @wrap(module, name)
        def save(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            for tensor in tensors.values() if isinstance(tensors, dict) else ():
                if isinstance(tensor, Tensor) and tensor.is_cpu:
                    access("safetensors", tensor, False)
            return original(tensors, *args, **kwargs)


def install() -> None:
    for name in _READ_WITH_NO_OP:
        wrap(Tensor, name, traceable=True)(_read_whole)
    for owner in (torch, Tensor):
        wrap(owner, "tensor_split", traceable=True)(_split)
    once_imported("safetensors.torch", _watch_safetensors)
