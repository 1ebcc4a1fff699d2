"""The rows for the functional collectives: their Python functions and the ops beneath those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness import reference
from harness._compat.functional import OPS, funcol, has_derivative
from harness._compat.pytree import tree_map_only
from harness.checks.collective import WrongResult
from harness.conformance.apis import Api, Function, LocalCall
from harness.samples.collective_call import CollectiveCall
from harness.samples.layouts import laid_out


def op_arguments(local: LocalCall) -> list[object]:
    """What follows the input, in the order that all the ops share."""
    call, arguments = local.call, list[object]()
    if call.form.reduces:
        arguments.append(call.op)
    if call.name.startswith(("all_gather", "reduce_scatter")):
        arguments.append(local.size)
    if call.form.root:
        arguments.append(call.root)
    if call.name == "all_to_all_single":
        arguments += local.splits
    return [*arguments, local.group.group_name]


def _waited(result: Any) -> Any:
    return tree_map_only(Tensor, funcol.wait_tensor, result)


def _op(f: Function, x: object, local: LocalCall) -> object:
    return _waited(f(x, *op_arguments(local)))


def _op_with_out(f: Function, x: Tensor, local: LocalCall) -> object:
    result = _waited(f(x, *op_arguments(local), out=local.out))
    if result.untyped_storage() is not local.out.untyped_storage():
        raise WrongResult("it returned another tensor than out")
    return local.out


def _message(f: Function, x: Tensor, local: LocalCall) -> object:
    src, dst = local.call.routes[0]
    if local.member == src:
        _waited(OPS.isend(x, dst, 0, local.group.group_name))
    elif local.member == dst:
        return _waited(OPS.irecv(local.out, src, 0, local.group.group_name))
    return []


def _batch(f: Function, x: list[Tensor], local: LocalCall) -> object:
    buffers = {"isend": iter(x), "irecv": iter(local.out)}
    steps = [
        (kind, peer, 0, next(buffers[kind]))
        for src, dst in local.call.routes
        for kind, own, peer in (("isend", src, dst), ("irecv", dst, src))
        if own == local.member
    ]
    _waited(f(*map(list, zip(*steps, strict=True)), local.group.group_name))
    return local.out


def _python(f: Function, x: Any, local: LocalCall) -> object:
    call, arguments = local.call, list[object]()
    if call.form.reduces:
        arguments.append(call.op)
    if call.name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        arguments.append(0)
    elif call.name == "reduce_scatter_tensor_coalesced":
        arguments.append([0] * len(x))
    elif call.name == "permute_tensor":
        arguments.append([dst for _, dst in call.routes])
    elif call.name == "all_to_all_single":
        arguments += local.splits if call.splits else (None, None)
    elif call.form.root:
        arguments.append(call.root)
    return f(x, *arguments, local.group)


def _rooted(f: Function, x: Any, local: LocalCall) -> Tensor:
    """Call ``reduce``, ``gather`` or ``scatter``, whose functions and ops take the same."""
    call = local.call
    if call.name == "scatter":  # which takes the pieces as one tensor
        x = laid_out(torch.cat(torch.atleast_1d(x)), call.layout, local.device)
    op = [call.op] if call.form.reduces else []
    result: Tensor = _waited(f(x, call.root, *op, local.group.group_name))
    return result.squeeze(0) if call.name == "scatter" and not call.shape else result


def _zeros_off_the_root(call: CollectiveCall, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The reference with zeros off the root.

    Unlike the eager forms, these promise a value everywhere.
    """
    outputs = call.outputs(inputs)
    zeros = torch.zeros_like(outputs[call.root])
    return [output if isinstance(output, Tensor) else zeros for output in outputs]


def _gather_last(call: CollectiveCall, inputs: Sequence[Tensor]) -> list[Tensor]:
    return reference.all_gather_into_tensor(inputs, dim=-1)


def _scatter_last(call: CollectiveCall, inputs: Sequence[Tensor]) -> list[Tensor]:
    return reference.reduce_scatter_tensor([t.movedim(0, -1) for t in inputs], call.op, dim=-1)


def _newest(*names: str) -> str:
    return next((name for name in names if hasattr(funcol, name)), names[-1])


# Those that have a derivative in every supported torch.
_DIFFERENTIABLE = (
    "all_reduce",
    "all_reduce_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced",
    "all_to_all_single",
)
_BROADCAST_HAS_GRADIENT = has_derivative("broadcast")  # from torch 2.16
_ROOTED = {"reduce": "reduce", "gather": "gather_into_tensor", "scatter": "scatter"}
# These only wrap the ops, so one pass over each kind of argument is enough.
_THIN = ("basic", "subgroup", "uneven", "transposed", "mixed", "gradient")
_GATHER = _newest("all_gather_single", "all_gather_tensor")
_SCATTER = _newest("reduce_scatter_single", "reduce_scatter_tensor")


def _wrapper(name: str, computes: str = "", **rest: Any) -> Api:
    has_gradient = name != "broadcast" or _BROADCAST_HAS_GRADIENT
    options = {"adapter": _python, "features": _THIN, "has_gradient": has_gradient, **rest}
    return Api(f"funcol.{name}", computes=computes, **options)


ROWS = [
    *(Api(f"ops.{name}", _op, has_gradient=True) for name in _DIFFERENTIABLE),
    Api("ops.broadcast", _op, has_gradient=_BROADCAST_HAS_GRADIENT),
    *(
        Api(
            f"{namespace}.{name}",
            _rooted,
            computes=computes,
            has_gradient=True,
            features=features,
            reference=_zeros_off_the_root,
        )
        for namespace, features in (("ops", None), ("funcol", _THIN))
        for name, computes in _ROOTED.items()
    ),
    *(
        Api(f"ops.{name}_", _op, in_place=True)
        for name in ("all_reduce", "all_reduce_coalesced", "broadcast")
    ),
    Api("ops.all_gather_into_tensor_out", _op_with_out),
    Api("ops.reduce_scatter_tensor_out", _op_with_out),
    Api("ops.isend", _message),
    Api("ops.batch_p2p_ops", _batch),
    *(
        Api(f"autograd_ops.{name}", _op, has_gradient=True, features=_THIN)
        for name in ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
    ),
    *map(_wrapper, ("all_reduce", "all_reduce_coalesced", "broadcast", "permute_tensor")),
    *(
        _wrapper(name + suffix, computes)
        for name, computes in (
            ("all_gather_single", "all_gather_into_tensor"),
            ("all_gather_tensor", "all_gather_into_tensor"),
            ("reduce_scatter_single", "reduce_scatter_tensor"),
            ("reduce_scatter_tensor", "reduce_scatter_tensor"),
            ("all_to_all_single", "all_to_all_single"),
        )
        for suffix in ("", "_autograd")
    ),
    *(
        _wrapper(f"{name}_coalesced")
        for name in (
            "all_gather_single",
            "all_gather_into_tensor",
            "reduce_scatter_single",
            "reduce_scatter_tensor",
        )
    ),
    _wrapper(
        _GATHER,
        "all_gather_into_tensor",
        variant="last_dim",
        adapter=lambda f, x, local: f(x, x.ndim - 1, local.group),
        reference=_gather_last,
    ),
    _wrapper(
        _SCATTER,
        "reduce_scatter_tensor",
        variant="last_dim",
        adapter=lambda f, x, local: f(x.movedim(0, -1), local.call.op, x.ndim - 1, local.group),
        reference=_scatter_last,
    ),
]
