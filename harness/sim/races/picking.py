"""Ops that touch only the elements that their indexes choose, as in a cache or an embedding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness._compat.autograd import unobserved
from harness.sim.operations import map_tensors
from harness.sim.races.regions import Picked, View

aten = torch.ops.aten
# Each reads what the ops behind it touch of their first argument, given that many of the next.
_READERS: dict[tuple[Callable[..., Tensor], int], str] = {
    (aten.index, 1): "index _unsafe_index index_put_ _index_put_impl_",
    (aten.index_select, 2): "index_select index_copy_ index_add_ index_fill_ index_reduce_",
    (aten.gather, 2): "gather scatter_ scatter_add_ scatter_reduce_",
    (aten.take, 1): "take put_",
    (aten.masked_select, 1): "masked_select",
    (aten.embedding, 1): "embedding _embedding_bag _embedding_bag_forward_only",
}
PICKERS = {name: reader for reader, names in _READERS.items() for name in names.split()}


def picked(name: str, view: View, host_args: list[Any]) -> Picked:
    reader, count = PICKERS[name]
    indexes = map_tensors(torch.clone, host_args[1 : 1 + count])  # the program may reuse its own
    return Picked(view, functools.partial(_pick, reader, indexes))


def _pick(reader: Callable[..., Tensor], indexes: list[Any], starts: Any) -> Any:
    try:
        with unobserved():
            return reader(torch.from_numpy(starts), *indexes).numpy()
    except (IndexError, RuntimeError):  # which the op itself has raised too
        return starts[:0]
