"""The rows for ``torch.distributed`` and ``torch.distributed.nn.functional``."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness._compat.eager import coalescing
from harness.conformance.apis import Api, Site
from harness.samples.collective_call import CollectiveCall


def _after(work: Any, output: Any) -> Any:
    for each in work if isinstance(work, list) else [work]:
        if hasattr(each, "wait"):
            each.wait()
    return output


def _in_place(f: Any, x: Any, site: Site) -> Any:
    root = [site.root] if site.call.form.root else []
    return _after(f(x, *root, **site.options), x)


def _into_output(f: Any, x: Any, site: Site) -> Any:
    return _after(f(site.out, x, **site.options), site.out)


def _into_stack(f: Any, x: Tensor, site: Site) -> Tensor:
    _after(f(site.out.view(site.size, *x.shape), x, **site.options), None)
    return site.out  # type: ignore[no-any-return]


def _from_stack(f: Any, x: Tensor, site: Site) -> Any:
    return _into_output(f, x.view(site.size, *site.out.shape), site)


def _gather(f: Any, x: Tensor, site: Site) -> Any:
    return _after(f(x, site.out, site.root, **site.options), site.out if site.is_root else [])


def _scatter(f: Any, x: list[Tensor], site: Site) -> Any:
    return _after(f(site.out, x if site.is_root else None, site.root, **site.options), site.out)


def _all_to_all_single(f: Any, x: Tensor, site: Site) -> Any:
    splits = site.splits if site.call.splits else ()
    return _after(f(site.out, x, *splits, **site.options), site.out)


def _coalescing(f: Any, x: list[Tensor], site: Site) -> Any:
    options = {**site.options, "async_op": False}
    is_in_place = site.call.name == "all_reduce_coalesced"
    with coalescing(site.group, site.call.async_op) as manager:
        for buffers in zip(*([x] if is_in_place else [site.out, x]), strict=True):
            f(*buffers, **options)
    return _after(manager, x if is_in_place else site.out)


def _message(send: str, recv: str, f: Any, x: Any, site: Site) -> Any:
    src, dst = (site.call.ranks[end] for end in site.call.routes[0])
    if dist.get_rank() == src:
        _after(getattr(dist, send)(x, dst, group=site.group), None)
    elif dist.get_rank() == dst:
        out = [None] * len(x) if site.call.form.objects else site.out
        return _after(getattr(dist, recv)(out, src, group=site.group), out)
    return []


def _batch(f: Any, x: list[Tensor], site: Site) -> Any:
    unsent, unfilled, batch = iter(x), iter(site.out), []
    for src, dst in site.call.routes:
        if src == site.member:
            batch.append(dist.P2POp(dist.isend, next(unsent), site.call.ranks[dst], site.group))
        if dst == site.member:
            batch.append(dist.P2POp(dist.irecv, next(unfilled), site.call.ranks[src], site.group))
    return _after(f(batch), site.out)


def _objects(f: Any, x: Any, site: Site) -> Any:
    name, slots = site.call.name, [None] * site.size
    if name == "all_gather_object":
        return _after(f(slots, x, site.group), slots)
    if name == "gather_object":
        return _after(f(x, slots if site.is_root else None, site.root, site.group), slots)
    if name == "scatter_object_list":
        slots = [None]
        return _after(f(slots, x if site.is_root else None, site.root, site.group), slots)
    objects = x if site.is_root else [None] * len(x)
    return _after(f(objects, site.root, site.group), objects)


def _keeps_other_buffers(call: CollectiveCall, inputs: Sequence[Any]) -> list[Any]:
    """What NCCL's ``reduce`` does, and much code relies on."""
    return [
        total if member == call.root else inputs[member]
        for member, total in enumerate(call.outputs(inputs))
    ]


def _dist(name: str, adapter: Any, **rest: Any) -> Api:
    return Api(f"dist.{name}", adapter, **{"has_async": True, **rest})


def _nn(name: str, adapter: Any) -> Api:
    # Its all_gather cannot be told the other ranks' sizes.
    return Api(f"nn.{name}", adapter, has_gradient=True, has_uneven=name != "all_gather")


def _nn_buffers(site: Site) -> Any:
    """Autograd refuses to return a view that a function has written to."""
    out = site.out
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
    _dist("barrier", lambda f, x, site: f(**site.options)),
    Api("dist.monitored_barrier", lambda f, x, site: f(site.group)),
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
