"""Reductions in which NCCL differs from gloo, rebuilt from those that gloo has.

Everything here works on the host views that ``distributed.launch`` hands to gloo.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Launch = Callable[..., Any]

_work_from_future = vars(torch._C._distributed_c10d)["_create_work_from_future"]


def launch(name: str, on_gloo: Launch, args: list[Any]) -> Any:
    """Run the reducing ``c10d::`` op ``name``. The tensors returned are those in ``args``."""
    __tracebackhide__ = True
    at, outputs = _positions(name), args[0]
    dtype, op = tree_leaves(outputs)[0].dtype, args[at["reduce_op"]].op()
    group = dist.ProcessGroup.unbox(args[at["process_group"]])
    is_integer_mean = op == dist.ReduceOp.AVG.value and not dtype.is_floating_point
    is_integer_mean &= not dtype.is_complex
    if is_integer_mean and dtype is torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs, as on NCCL.")
    if is_integer_mean:
        args[at["reduce_op"]] = torch.classes.c10d.ReduceOp()  # a sum
    # gloo has no float8, and in a sum of bools it would store the count.
    is_float8 = dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    if is_widened := is_float8 or (dtype is torch.bool and op == dist.ReduceOp.SUM.value):
        args = tree_map_only(Tensor, Tensor.float, args)
    if name == "reduce_scatter_":  # NCCL copies the list into one buffer, whatever its strides
        args[1] = tree_map_only(Tensor, Tensor.contiguous, args[1])
    if name == "reduce_" and args[at["root_rank"]] != group.rank():
        args[0] = [*map(_scratch_for, args[0], outputs)]
        return _with_outputs(on_gloo(*args), outputs)
    if not (is_widened or is_integer_mean):
        return on_gloo(*args)

    def write_results() -> list[Tensor]:
        for output, total in zip(tree_leaves(outputs), tree_leaves(args[0]), strict=True):
            if is_integer_mean:
                total = total.div(group.size(), rounding_mode="trunc")
            elif is_float8:  # NCCL's conversion saturates
                total = total.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
            with torch.inference_mode():  # which the caller may have been in
                output.copy_(total)
        return tree_leaves(outputs)

    return _with_outputs(_followed_by(on_gloo(*args), write_results), outputs)


def stands_for(host: Tensor) -> Tensor:
    """The caller's tensor, if ``host`` is the scratch copy that gloo got in its place."""
    return getattr(host.untyped_storage(), "stands_for", host)


def _scratch_for(values: Tensor, own: Tensor) -> Tensor:
    """gloo scribbles on the buffers of the ranks that are not the root. NCCL only reads them."""
    scratch = values.clone()
    scratch.untyped_storage().stands_for = own  # type: ignore[attr-defined]
    return scratch


def _followed_by(result: Any, last_step: Callable[[], list[Tensor]]) -> Any:
    """An op's result, with a work that ends only after ``last_step``."""
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
    try:
        reduced = work.get_future()
    except RuntimeError:  # gloo's reduce-scatters have none, so they are waited for here
        work.wait()
        (reduced := torch.futures.Future[Any]()).set_result([])

    def finish(done: Any) -> list[Tensor]:
        done.value()  # raises gloo's error
        return last_step()

    boxed = _work_from_future(reduced.then(finish)).boxed()
    return (result[0], boxed) if isinstance(result, tuple) else boxed


def _with_outputs(result: Any, outputs: Any) -> Any:
    return (outputs, result[-1]) if isinstance(result, tuple) else result


@functools.cache
def _positions(name: str) -> dict[str, int]:
    arguments = getattr(torch.ops.c10d, name).default._schema.arguments
    return {argument.name: index for index, argument in enumerate(arguments)}
