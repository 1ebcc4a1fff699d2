"""Futures of GPU work. Waiting for one orders the current stream, and a callback gets its own.

NCCL's future is complete as soon as its call is queued, so its callbacks run in ``then``. Those of
other futures run later, and count as run by the thread that attached them.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from harness._util import PACKAGE_ROOT
from harness._util.patching import wrap
from harness.sim.machine import machine
from harness.sim.machine.clocks import NOTHING, Clock, Event, Host, join
from harness.sim.memory import storages

_POWER_SGD = "torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook"


@dataclasses.dataclass(eq=False)
class Promise:
    """What waiting for a future orders. The clocks are filled in before the future is done."""

    index: int | None  # the device. None for a future of the program's that names no device.
    work: Clock = dataclasses.field(default_factory=dict)
    hosts_clock: Clock = dataclasses.field(default_factory=dict)  # of the thread that completed it


promises = weakref.WeakKeyDictionary[Any, Promise]()
_turns = itertools.count()


def _tensors_in(value: Any) -> list[Tensor]:
    plain = (each for each in tree_leaves(value) if type(each) in (Tensor, torch.nn.Parameter))
    return [tensor for tensor in plain if tensor.device.type == "cuda"]


def notes_in(value: Any) -> list[dict[str, Any]]:
    """The attributes of its tensors' host storages, which last for as long as a work does."""
    touches = (touch for each in _tensors_in(value) for touch in storages.touches_of(each, False))
    return [vars(backing.host) for backing, _, _ in touches]


def _value_of(future: Any) -> Any:
    with contextlib.suppress(Exception):  # its owner will meet the error
        return future.value()


def _take(promise: Promise, value: Any) -> None:
    """Order the current stream after the future, as torch does for a wait and for a callback."""
    machine.wait_on_host(Event(promise.hosts_clock))
    if promise.index is not None:
        machine.wait(current := machine.current_stream(promise.index), Event(promise.work))
        for tensor in _tensors_in(value):
            storages.record_stream(tensor, current)


def _keep(promise: Promise, value: Any) -> None:
    if (host := machine.host) is not None:
        promise.hosts_clock = host.clock
        if promise.index is not None:
            promise.work = machine.record(machine.current_stream(promise.index)).clock
            for notes in notes_in(value):
                notes["promise"] = promise


def _promise_of(future: Any, value: Any) -> Promise:
    """Find a future's promise, by its tensors if ``collect_all`` has made it a new object."""
    if (promise := promises.get(future)) is not None:
        return promise
    promise = Promise(None)
    for notes in () if isinstance(future, torch.futures.Future) else notes_in(value):
        if (known := notes.get("promise")) is not None:
            promise.index, promise.work = known.index, join(promise.work, known.work)
    return promise


def _attach(original: Any, future: Any, callback: Callable[[Any], Any]) -> Any:
    host, source = machine.host, promises.get(future)
    is_ours = getattr(getattr(callback, "__code__", None), "co_filename", "").startswith(
        PACKAGE_ROOT
    )
    if host is None or is_ours or machine.driver.is_forked:  # ours only pass the value on
        following = original(future, callback)
        if following is not None and source is not None:
            promises[following] = source
        return following
    source = source or Promise(None)
    if isinstance(future, torch.futures.Future):
        source = promises.setdefault(future, source)
    result = Promise(source.index, NOTHING, NOTHING)
    attached = Host(host.clock, runs_callback=True), machine.current_index(), next(_turns)
    run = functools.partial(_run, [callback], source, result, *attached)
    if (following := original(future, run)) is not None:
        promises[following] = result
    return following


def _run(
    held: list[Callable[[Any], Any]],
    source: Promise,
    result: Promise,
    host: Host,
    attached_on: int,
    turn: int,
    done: Any,
) -> Any:
    promises[done], tensors = source, _tensors_in(_value_of(done))
    place = machine.using(tensors[0].device.index if tensors else attached_on)
    if source.index is not None:
        place = machine.using_stream(machine.devices[source.index].callback_stream(turn))
    with machine.acting_as(host), place:
        _take(source, [tensors, _lacking_record_stream(held[0])])
        del tensors
        value = held.pop()(done)  # so that its closure's tensors die now, whatever the timing
        _keep(result, value)
        return value


def _lacking_record_stream(callback: Callable[..., Any]) -> Any:
    """Spot PowerSGD's last callback, which reads a tensor that is then freed (docs/faults.md)."""
    if getattr(callback, "__module__", None) == _POWER_SGD and callback.__name__ == "decompress":
        return inspect.getclosurevars(callback).nonlocals.get("input_tensor_cp")
    return None


def wait_as_cpp_does(wait: Callable[[], None]) -> None:
    """Record a wait made in C++. Assume that DDP waits after backward, and others at once."""
    node = torch._C._current_autograd_node()
    if node is not None and not node.next_functions:
        torch.autograd.Variable._execution_engine.queue_callback(wait)
    else:
        wait()


def _wait_as_ddp(future: Any) -> None:
    with contextlib.suppress(Exception):  # DDP meets the error in its own wait
        future.wait()


def install() -> None:
    for name in ("then", "add_done_callback"):
        wrap(torch._C.Future, name)(_attach)

    @wrap(torch._C.Future, "wait")
    def wait(original: Any, future: Any) -> Any:
        value = original(future)
        if machine.host is not None:
            _take(_promise_of(future, value), value)
        return value

    @wrap(torch.futures.Future, "__init__")
    def make(original: Any, future: Any, *, devices: Any = None) -> None:
        original(future)  # torch would ask the device's allocator, which the simulator lacks
        promises[future] = Promise(machine.index_of(devices[0]) if devices else None)

    @wrap(torch.futures.Future, "set_result")
    def set_result(original: Any, future: Any, result: Any) -> None:
        if (promise := promises.get(future)) is not None:
            _keep(promise, result)
        original(future, result)

    @wrap(dist, "_register_comm_hook")
    def register_hook(original: Any, reducer: Any, state: Any, hook: Any) -> None:
        @functools.wraps(hook)
        def awaited(state: Any, bucket: Any) -> Any:
            future = hook(state, bucket)
            wait_as_cpp_does(functools.partial(_wait_as_ddp, future))
            return future

        original(reducer, state, awaited)
