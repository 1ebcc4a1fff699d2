"""The strategy for whole collective calls."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from harness.samples import parameters
from harness.samples.collective_call import CollectiveCall
from harness.samples.forms import OPS, canonical
from harness.samples.layouts import LAYOUTS
from harness.samples.spaces import (
    PORTABLE_DTYPES,
    PORTABLE_NAMES,
    PORTABLE_OPS,
    REAL_ON_NCCL,
    Space,
)
from harness.strategies.arguments import as_choices, check_count


def collective_calls(
    world_size: int,
    names: str | Iterable[str] | None = None,
    *,
    accepted_by: Callable[..., object] | None = None,
    dtypes: torch.dtype | Iterable[torch.dtype] = PORTABLE_DTYPES,
    ops: str | Iterable[str] | None = None,
    layouts: str | Iterable[str] = LAYOUTS,
    subgroups: bool = True,
    uneven: bool | None = None,
    gradients: bool = False,
    exact: bool = True,
    allow_nan: bool = False,
    allow_infinity: bool = False,
) -> st.SearchStrategy[CollectiveCall]:
    """Calls of the named references (by default all that NCCL has), for ``check_collective``.

    ``accepted_by`` leaves out what that function has no parameter for: without ``group`` no
    subgroups, without ``op`` only sums, and so on. ``ops`` and ``uneven`` default to what both gloo
    and NCCL get right, which is neither a sum of bools nor uneven lists. ``gradients=True`` asks
    for the gradient in some of the calls on floats.
    """
    check_count("world_size", world_size, 1)
    takes = parameters.abilities(accepted_by)
    if ops is not None:
        ops = as_choices("ops", ops, OPS.__contains__, ", ".join(OPS))
    shared: dict[str, Any] = {
        "dtypes": as_choices("dtypes", dtypes, lambda d: isinstance(d, torch.dtype), "torch.dtype"),
        "ops": ops or (PORTABLE_OPS if takes.op else ("sum",)),
        "sums_bools": ops is not None,
        "layouts": as_choices("layouts", layouts, LAYOUTS.__contains__, ", ".join(LAYOUTS)),
        "subgroup": _up_to(subgroups and takes.group),
        "any_root": takes.root,
        "async_op": _up_to(takes.async_op),
        "requires_grad": (False, True, True) if gradients else (False,),
        "exact": (True,) if exact else (True, False, False),
        "nan": _up_to(allow_nan),
        "infinity": _up_to(allow_infinity),
    }
    if accepted_by is not None and names is None:
        raise InvalidArgument("accepted_by needs the name of the reference that it implements.")
    spaces = []
    for name in PORTABLE_NAMES if names is None else _known(names):
        by_default = name == "all_to_all_single" and takes.splits
        space = Space(
            name, world_size, uneven=_up_to(by_default if uneven is None else uneven), **shared
        )
        if dtypes is PORTABLE_DTYPES and name.startswith(REAL_ON_NCCL):
            real = [dtype for dtype in PORTABLE_DTYPES if not dtype.is_complex]
            space = dataclasses.replace(space, dtypes=real)
        if space.kinds and space.smallest_group <= world_size:
            spaces.append(space)
        elif names is not None:
            raise InvalidArgument(
                f"{name} needs at least {space.smallest_group} ranks, and one of ops={space.ops} "
                f"that is defined for one of dtypes={space.dtypes}."
            )
    return _calls(tuple(spaces))


@st.composite
def _calls(draw: st.DrawFn, spaces: tuple[Space, ...]) -> CollectiveCall:
    return draw_from(draw, draw(st.sampled_from(spaces)))


def draw_from(draw: st.DrawFn, space: Space) -> CollectiveCall:
    return space.choose(lambda options: draw(st.sampled_from(options)))


def _up_to(is_allowed: bool) -> tuple[bool, ...]:
    return (False, True) if is_allowed else (False,)


def _known(names: str | Iterable[str]) -> list[str]:
    try:
        return [*map(canonical, as_choices("names", names, bool, "the names of references"))]
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
