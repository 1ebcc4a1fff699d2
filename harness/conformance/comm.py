"""The rows for ``torch.cuda.comm``. One process drives all GPUs, so it needs no group."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.pytree import tree_leaves, tree_map_only
from harness.checks.collective import WrongResult
from harness.checks.values import assert_matches
from harness.conformance.apis import Api, LocalCall
from harness.reference import comm as references
from harness.samples.layouts import laid_out

# The collective whose inputs each function borrows.
_SHAPED_LIKE = {
    "broadcast": "broadcast",
    "broadcast_coalesced": "all_gather_coalesced",
    "reduce_add": "reduce",
    "reduce_add_coalesced": "all_reduce_coalesced",
    "scatter": "all_to_all_single",
    "gather": "gather",
}


def check(name: str, f: Callable[..., Any], gpus: list[int], local: LocalCall) -> None:
    """Run one function of ``torch.cuda.comm`` and check its result.

    ``gpus`` are the call's members.
    """
    call = local.call
    inputs, root = call.inputs(), gpus[call.root]
    place = functools.partial(laid_out, layout=call.layout)
    placed = [
        tree_map_only(Tensor, functools.partial(place, device=f"cuda:{gpu}"), own)
        for gpu, own in zip(gpus, inputs, strict=True)
    ]
    reference = getattr(references, name)
    if name.startswith("broadcast"):  # torch wants the source first among the devices
        got, expected, homes = f(placed[0], gpus), reference(inputs[0], gpus), gpus
    elif name == "scatter":
        sizes = call.split_sizes(0)[0] if call.splits else None
        got, expected, homes = f(placed[0], gpus, sizes), reference(inputs[0], gpus, sizes), gpus
    else:
        got, expected, homes = [f(placed, destination=root)], [reference(inputs)], [root]
    try:
        assert_matches(got, expected, rtol=0, atol=0)
    except AssertionError as error:
        raise WrongResult(f"for {call!r}, {error}") from None
    for home, output in zip(homes, got, strict=False):
        if any(tensor.device != torch.device("cuda", home) for tensor in tree_leaves(output)):
            raise WrongResult(f"for {call!r}, the output for cuda:{home} is elsewhere")


_FEATURES = ("basic", "subgroup", "uneven", "transposed", "strided", "floats", "integers")
ROWS = [
    Api(
        f"comm.{name}",
        functools.partial(check, name),
        computes=like,
        features=_FEATURES,
    )
    for name, like in _SHAPED_LIKE.items()
]
