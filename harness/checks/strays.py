"""Catching a tensor on the wrong device at the line that makes it."""

import collections
import contextlib
import gc
import linecache
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from harness._util import callers
from harness.checks.placement import Device, resolve_device
from harness.checks.precision import op_tensors
from harness.rank import runtime

# Modules that keep CPU or meta tensors on purpose: rank tables, random state, shape inference.
_BOOKKEEPERS = (
    "torch.distributed.device_mesh",
    "torch.distributed._mesh_layout",
    "torch.distributed.tensor._random",
    "torch.distributed.tensor._sharding_prop",
    "harness.sim.generators",
)
# And these keep integers there: a packed sequence's batch sizes, DDP's map of used parameters.
_COUNTERS = ("torch.nn.parallel.distributed", "torch.nn.utils.rnn")


@contextlib.contextmanager
def watch_devices(device: Device, *, allow: Iterable[Device] | Device = ()) -> Iterator[None]:
    """Fail when the block leaves a new tensor on another device, naming the line that made it.

    A temporary on the CPU or on this rank's own device is fine once it is dropped. One on another
    rank's accelerator never is, since that alone costs a CUDA context there. ``allow`` lists other
    devices that are fine. Only this thread and its backward passes are watched.
    """
    __tracebackhide__ = True
    expected = resolve_device(device)
    fine = {expected, *map(resolve_device, [allow] if isinstance(allow, Device) else allow)}
    with _Watcher(fine) as watcher:
        yield
    if watcher.strays():
        gc.collect()
    if strays := watcher.strays():
        lines = []
        for birth, count in collections.Counter(strays).items():
            many = "a tensor" if count == 1 else f"{count} tensors"
            lines.append(
                f"  {callers.describe(birth.line)} made {many} on {birth.device} ({birth.op})"
            )
            if birth.line is not None:
                lines.append(f"      {linecache.getline(*birth.line).strip()}")
        raise AssertionError(
            f"the block put tensors on devices other than {expected}:\n" + "\n".join(lines) + "\n"
            "Pass device= where they are made. If one is meant to be there, use allow=[device]."
        )


class _Birth(NamedTuple):
    line: tuple[str, int] | None
    device: torch.device
    op: str


class _Watcher(TorchDispatchMode):
    def __init__(self, fine: set[torch.device]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fine = fine
        rank = runtime.current()
        self._own = rank.world.device if rank else None
        self._if_kept: weakref.WeakKeyDictionary[Any, _Birth] = weakref.WeakKeyDictionary()
        self._regardless: list[_Birth] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would refuse to compile in the block

    def strays(self) -> list[_Birth]:
        return [*self._regardless, *self._if_kept.values()]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = op_tensors((args, kwargs))
        if any(is_traceable_wrapper_subclass(tensor) for tensor in inputs):
            return NotImplemented  # a DTensor, say: see the ops on its local tensors instead
        result = op(*args, **(kwargs or {}))
        for tensor in op_tensors(result):
            if tensor.device not in self._fine and not isinstance(tensor, FakeTensor):
                self._consider(op, tensor, inputs)
        return result

    def _consider(self, op: Any, tensor: torch.Tensor, inputs: list[torch.Tensor]) -> None:
        memory = _memory_of(tensor)
        # torch.tensor() and unpickling allocate out of sight, and then show their result like this.
        is_adopted = op is torch.ops.aten.lift_fresh.default or "Storage" in op.name()
        if not is_adopted and any(_memory_of(each) is memory for each in inputs):
            return
        is_off_accelerator = tensor.device.type in ("cpu", "meta")
        if is_off_accelerator and _is_bookkeeping(tensor):
            return
        birth = _Birth(callers.user_line(), tensor.device, op.name())
        if is_off_accelerator or tensor.device == self._own:
            self._if_kept.setdefault(memory, birth)
        else:
            self._regardless.append(birth)


def _memory_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """What stays alive for as long as the tensor, or any view of it, does."""
    if tensor.layout is torch.strided:
        return tensor.untyped_storage()
    with torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()


def _is_bookkeeping(tensor: torch.Tensor) -> bool:
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        if module in _BOOKKEEPERS or (module.startswith("torch.optim.") and tensor.ndim == 0):
            return True
        is_counting = not tensor.is_floating_point() and frame.f_code is not pad_sequence.__code__
        if module in _COUNTERS and is_counting:
            return True
        if not module.startswith(("torch", "harness.")):
            break
    return False
