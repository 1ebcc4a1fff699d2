"""What is known of a storage's values under ``shapes_only``, for the simulator and the checks.

A storage with no ``Contents`` holds true values. The names of the ``saved_`` functions are
in the files that such a run writes, so they must stay.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, UntypedStorage

from harness._compat.tensors import has_storage, is_traceable_wrapper_subclass, untyped
from harness.errors import HarnessError

Number = bool | int | float | complex


class Contents:
    """The state of a storage whose values are missing, or are made up, or both.

    A missing storage has addresses but no memory. One number, its ``fill``, answers for all of it.
    That is no stand-in if the program filled it with that number.
    """

    __slots__ = ("_is_stand_in", "arriving", "dtype", "fill", "is_fresh", "is_missing")

    def __init__(
        self,
        is_missing: bool = False,
        is_stand_in: bool = True,
        fill: Number | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.is_missing, self._is_stand_in = is_missing, is_stand_in
        self.fill, self.dtype = fill, dtype  # which is the fill's
        self.is_fresh = False  # new and unused, so that a copy of true values may still fill it
        self.arriving: tuple[bytearray, ...] = ()  # for each message: whether it is a stand-in

    @property
    def is_stand_in(self) -> bool:
        return self._is_stand_in or any(flag[0] for flag in self.arriving)

    def spoil(self) -> None:
        self._is_stand_in, self.is_fresh = True, False

    def number(self, dtype: torch.dtype) -> Number:
        """Return what stands for each element: 1 for a float and 0, a valid index, for the rest."""
        if self.fill is not None and (dtype is self.dtype or not self.fill):
            return self.fill
        return int(dtype.is_floating_point or dtype.is_complex)

    def is_exact_as(self, dtype: torch.dtype) -> bool:
        return not self.is_stand_in and (
            not self.is_missing or dtype is self.dtype or not self.fill
        )


class _State:
    is_on = False
    has_been_read = False  # whether Python has got a stand-in as a number, in this test
    make_storage: Callable[[int, torch.device], UntypedStorage]  # a missing one
    finish_work_on: Callable[[UntypedStorage], None]


state = _State()


def holder_of(storage: UntypedStorage) -> Any:
    """Return the CPU storage that has the bytes, and the ``contents``."""
    backing = getattr(storage, "backing", None)
    return storage if backing is None else backing.host


def contents_of(tensor: Tensor) -> Contents | None:
    """Look at a plain tensor."""
    if tensor.layout is not torch.strided or not has_storage(tensor):
        return None
    if state.is_on and tensor.is_cuda:  # a pending collective may yet bring stand-ins
        state.finish_work_on(tensor.untyped_storage())
    return getattr(holder_of(tensor.untyped_storage()), "contents", None)


def lacks_values(value: object) -> bool:
    """Tell whether it is a tensor, or wraps one, whose values are missing or made up."""
    found = (contents_of(each) for each in plain_parts(value))
    return any(each is not None and (each.is_missing or each.is_stand_in) for each in found)


def plain_parts(value: object) -> Iterator[Tensor]:
    """Find the plain tensors in one that may be a wrapper, such as a DTensor."""
    if is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(value, name))
    elif isinstance(value, Tensor):
        yield value


def refuse(check: str, *values: object) -> None:
    """Raise if a check of values is given a stand-in, or a number that may have come from one."""
    __tracebackhide__ = True
    for value in values:
        if lacks_values(value):
            _refuse(check, "a tensor whose values are missing, or are stand-ins for missing ones")
        is_number = isinstance(value, float | complex) or type(value).__module__ == "numpy"
        if is_number and state.has_been_read:
            _refuse(check, "a number, after this test has read a stand-in for a missing value")


def refuse_mode(check: str) -> None:
    """For a check that makes its own tensors, and compares all of them."""
    __tracebackhide__ = True
    if state.is_on:
        _refuse(check, "stand-ins for the values of big tensors")


def _refuse(check: str, given: str) -> NoReturn:
    __tracebackhide__ = True
    raise HarnessError(
        f"{check} needs true values, and under shapes_only it would get {given}. Check values "
        "on a small model, without shapes_only or --shapes-only."
    )


# Pickling. Outside the mode, such a pickle cannot be opened, so it is never taken for weights.


class _SavedStorage:
    """Stands for a storage in one pickle, so that the tensors on it still share one."""

    def __init__(self, storage: UntypedStorage, may_leave: bool) -> None:
        self._storage, self._may_leave = storage, may_leave

    def __reduce__(self) -> tuple[Any, ...]:
        storage = self._storage
        contents: Contents = holder_of(storage).contents
        # An empty storage tells the device, which torch.load's map_location can change.
        kept = UntypedStorage(0, device=storage.device) if contents.is_missing else storage
        typed = torch.TypedStorage(wrap_storage=kept, dtype=torch.uint8, _internal=True)
        facts = contents.is_missing, contents.is_stand_in, contents.fill, contents.dtype
        return saved_under_shapes_only, (typed, storage.nbytes(), *facts, self._may_leave)


def reduce(tensor: Tensor, *, may_leave: bool = False) -> tuple[Any, ...]:
    """Pickle a plain tensor that lacks values. With ``may_leave``, a small one opens anywhere."""
    notes = vars(storage := tensor.untyped_storage())
    if (saved := notes.get("saved", lambda: None)()) is None:
        notes["saved"] = weakref.ref(saved := _SavedStorage(storage, may_leave))
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return saved_tensor, (saved, tensor.dtype, place, tensor.requires_grad, vars(tensor))


def saved_under_shapes_only(kept: Any, nbytes: int, *facts: Any) -> UntypedStorage:
    *of_contents, may_leave = facts
    contents, storage = Contents(*of_contents), untyped(kept)
    if not (state.is_on or (may_leave and not contents.is_missing)):
        raise HarnessError(
            "this tensor comes from a run with --shapes-only or shapes_only=True, and has no true "
            "values. Only such a run can load it."
        )
    if contents.is_missing:
        storage = state.make_storage(nbytes, storage.device)
    holder_of(storage).contents = contents
    restored: UntypedStorage = storage
    return restored


def saved_tensor(
    storage: UntypedStorage, dtype: torch.dtype, place: Any, requires_grad: bool, names: Any
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place)
    vars(tensor).update(names)
    return tensor.requires_grad_(requires_grad)
