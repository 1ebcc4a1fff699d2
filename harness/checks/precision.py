"""Finding out in which dtypes a computation rounds, and which of its results that affects."""

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from harness._compat.modes import COPYING_OPS, OpOverload, OpWatcher, written_arguments
from harness._compat.pytree import tree_leaves
from harness.checks.differences import is_inexact


class RoundingWatcher(OpWatcher):
    """Follows each rounding from op to op, in the process that computes the reference.

    An op may compute in less than it takes and returns, as under autocast. A tensor that is only
    held, copied or cast up rounds nothing, so its dtype must not widen any tolerance.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[torch.dtype] = set()  # in which any op rounded
        self.in_numbers: set[torch.dtype] = (
            set()
        )  # of the Python numbers that ops gave, as by .item()
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, set[torch.dtype]]
        self._by_storage = weakref.WeakKeyDictionary()

    def dtypes_of(self, tensor: Tensor) -> set[torch.dtype] | None:
        """The dtypes that ``tensor`` was rounded in. None if no watched op made it."""
        if tensor.layout is not torch.strided:  # it has no storage to follow
            return set(self.seen)
        return self._by_storage.get(tensor.untyped_storage())

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = op(*args, **(kwargs or {}))
        if op.is_view:
            return result
        inputs = op_tensors((args, kwargs))
        inherited = self.in_numbers.union(*(self.dtypes_of(each) or () for each in inputs))
        if isinstance(result, float | complex):
            self.in_numbers = inherited | _dtypes(inputs)
        for tensor in op_tensors((result, written_arguments(op, args, kwargs or {}))):
            is_copy = op in COPYING_OPS and tensor.dtype == inputs[0].dtype
            own = set() if is_copy else _dtypes([tensor])
            self.seen |= own
            if tensor.layout is torch.strided:
                self._by_storage.setdefault(tensor.untyped_storage(), set()).update(inherited, own)
        return result


def op_tensors(arguments: object) -> list[Tensor]:
    """Find the tensors in an op's arguments or result.

    An op takes and returns only lists and tuples, so this skips the cost of ``walk``.
    """
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]


def _dtypes(tensors: Iterable[Tensor]) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors if is_inexact(tensor)}
