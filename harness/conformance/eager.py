"""The rows for ``torch.distributed`` and ``torch.distributed.nn.functional``."""

import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from harness._compat.eager import coalescing
from harness.conformance.apis import Adapter, Api, Function, LocalCall
from harness.samples.collective_call import CollectiveCall

Output = TypeVar("Output")


def _after(work: object, output: Output) -> Output:
    for each in work if isinstance(work, list) else [work]:
        if hasattr(each, "wait"):
            each.wait()
    return output


def _in_place(f: Function, x: object, local: LocalCall) -> object:
    root = [local.root] if local.call.form.root else []
    return _after(f(x, *root, **local.options), x)


def _into_output(f: Function, x: object, local: LocalCall) -> object:
    return _after(f(local.out, x, **local.options), local.out)


def _into_stack(f: Function, x: Tensor, local: LocalCall) -> object:
    return _after(f(local.out.view(local.size, *x.shape), x, **local.options), local.out)


def _from_stack(f: Function, x: Tensor, local: LocalCall) -> object:
    return _into_output(f, x.view(local.size, *local.out.shape), local)


def _gather(f: Function, x: Tensor, local: LocalCall) -> object:
    return _after(f(x, local.out, local.root, **local.options), local.out if local.is_root else [])


def _scatter(f: Function, x: list[Tensor], local: LocalCall) -> object:
    return _after(
        f(local.out, x if local.is_root else None, local.root, **local.options), local.out
    )


def _all_to_all_single(f: Function, x: Tensor, local: LocalCall) -> object:
    splits = local.splits if local.call.splits else ()
    return _after(f(local.out, x, *splits, **local.options), local.out)


def _coalescing(f: Function, x: list[Tensor], local: LocalCall) -> object:
    options = {**local.options, "async_op": False}
    is_in_place = local.call.name == "all_reduce_coalesced"
    with coalescing(local.group, local.call.async_op) as manager:
        for buffers in zip(*([x] if is_in_place else [local.out, x]), strict=True):
            f(*buffers, **options)
    return _after(manager, x if is_in_place else local.out)


def _message(send: str, recv: str, f: Function, x: Any, local: LocalCall) -> object:
    src, dst = (local.call.ranks[end] for end in local.call.routes[0])
    if dist.get_rank() == src:
        _after(getattr(dist, send)(x, dst, group=local.group), None)
    elif dist.get_rank() == dst:
        out = [None] * len(x) if local.call.form.objects else local.out
        return _after(getattr(dist, recv)(out, src, group=local.group), out)
    return []


def _batch(f: Function, x: list[Tensor], local: LocalCall) -> object:
    unsent, unfilled, batch = iter(x), iter(local.out), []
    for src, dst in local.call.routes:
        if src == local.member:
            batch.append(dist.P2POp(dist.isend, next(unsent), local.call.ranks[dst], local.group))
        if dst == local.member:
            batch.append(dist.P2POp(dist.irecv, next(unfilled), local.call.ranks[src], local.group))
    return _after(f(batch), local.out)


def _objects(f: Function, x: Any, local: LocalCall) -> object:
    name, slots = local.call.name, [None] * local.size
    if name == "all_gather_object":
        return _after(f(slots, x, local.group), slots)
    if name == "gather_object":
        return _after(f(x, slots if local.is_root else None, local.root, local.group), slots)
    if name == "scatter_object_list":
        slots = [None]
        return _after(f(slots, x if local.is_root else None, local.root, local.group), slots)
    objects = x if local.is_root else [None] * len(x)
    return _after(f(objects, local.root, local.group), objects)


def _keeps_other_buffers(call: CollectiveCall, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The reference of a ``reduce`` that leaves other ranks' buffers alone.

    NCCL's does, and much code relies on that.
    """
    return [
        total if member == call.root else inputs[member]
        for member, total in enumerate(call.outputs(inputs))
    ]


def _dist(name: str, adapter: Adapter, **rest: Any) -> Api:
    return Api(f"dist.{name}", adapter, **{"has_async": True, **rest})


def _nn(name: str, adapter: Adapter) -> Api:
    # Its all_gather cannot be told the other ranks' sizes.
    return Api(f"nn.{name}", adapter, has_gradient=True, has_uneven=name != "all_gather")


def _nn_buffers(local: LocalCall) -> object:
    """Clone the output buffers: autograd refuses to return a view that a function wrote to."""
    out = local.out
    return out.clone() if isinstance(out, Tensor) else [*map(torch.clone, out)]


_PLAIN = ("basic", "subgroup")
_GATHERS = ("all_gather_into_tensor", "all_gather_single")
_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single")

ROWS = [
    *(
        _dist(name, _in_place, in_place=True)
        for name in ("all_reduce", "all_reduce_coalesced", "reduce", "broadcast")
    ),
    _dist(
        "reduce",
        _in_place,
        variant="other_buffers",
        in_place=True,
        features=["large"],
        reference=_keeps_other_buffers,
    ),
    *(
        _dist(name, _into_output)
        for name in ("all_gather", "all_gather_coalesced", *_GATHERS, "reduce_scatter", *_SCATTERS)
    ),
    *(_dist(name, _into_stack, variant="stacked", features=_PLAIN) for name in _GATHERS),
    *(_dist(name, _from_stack, variant="stacked", features=_PLAIN) for name in _SCATTERS),
    *(_dist(name, _gather) for name in ("gather", "gather_into_tensor", "gather_single")),
    _dist("scatter", _scatter),
    _dist("all_to_all", _into_output),
    _dist("all_to_all_single", _all_to_all_single),
    *(
        _dist(
            name,
            _coalescing,
            variant="coalescing",
            computes=f"{name}_coalesced",
            in_place=name == "all_reduce",
        )
        for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
    ),
    Api("dist.send", functools.partial(_message, "send", "recv")),
    Api("dist.isend", functools.partial(_message, "isend", "irecv")),
    Api("dist.batch_isend_irecv", _batch),
    _dist("barrier", lambda f, x, local: f(**local.options)),
    Api("dist.monitored_barrier", lambda f, x, local: f(local.group)),
    *(
        Api(f"dist.{name}", _objects)
        for name in (
            "all_gather_object",
            "gather_object",
            "broadcast_object_list",
            "scatter_object_list",
        )
    ),
    Api(
        "dist.send_object_list",
        functools.partial(_message, "send_object_list", "recv_object_list"),
    ),
    _nn("all_reduce", lambda f, x, s: f(x, s.call.reduce_op, s.group)),
    _nn("reduce", lambda f, x, s: f(x, s.root, s.call.reduce_op, s.group)),
    _nn("broadcast", lambda f, x, s: f(x, s.root, s.group)),
    _nn("all_gather", lambda f, x, s: f(x, s.group)),
    _nn("gather", lambda f, x, s: f(x, s.root, s.group)),
    _nn("scatter", lambda f, x, s: f(x, s.root, s.group)),
    _nn("reduce_scatter", lambda f, x, s: f(_nn_buffers(s), x, s.call.reduce_op, s.group)),
    _nn("all_to_all", lambda f, x, s: f(_nn_buffers(s), x, s.group)),
    _nn("all_to_all_single", lambda f, x, s: f(_nn_buffers(s), x, *s.splits, s.group)),
]
