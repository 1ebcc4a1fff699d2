"""Users' values, pickled with a label so that a failure can say which value it was."""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from harness.errors import PicklingError
from harness.wire.arrays import reduce_view
from harness.wire.sentinels import reduce_sentinel
from harness.wire.tensors import TorchReducer

Reducer = Callable[[object], object]

# Asked about every object before cloudpickle is; each returns NotImplemented to pass.
reducers: list[Reducer] = []


class Parcel(NamedTuple):
    """A pickled value. Only the receiver that needs it opens it."""

    label: str
    data: bytes

    def open(self) -> Any:
        try:
            return pickle.loads(self.data)
        except Exception as error:
            raise PicklingError(
                f"{self.label} was pickled but cannot be unpickled in the receiving process: "
                f"{type(error).__name__}: {error}"
            ) from error


def pack(value: object, label: str, advice: str = "", reducer: Reducer | None = None) -> Parcel:
    stream = io.BytesIO()
    try:
        _Pickler(stream, [reducer, *reducers] if reducer else reducers).dump(value)
    except Exception as error:
        raise PicklingError(
            f"{label} cannot be pickled: {type(error).__name__}: {error}. {advice}".rstrip()
        ) from None
    return Parcel(label, stream.getvalue())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, active: list[Reducer]) -> None:
        super().__init__(stream, protocol=pickle.HIGHEST_PROTOCOL)
        self._reducers: list[Reducer] = [
            *active,
            _reduce_code,
            _reduce_module,
            TorchReducer(),
            reduce_view,
            reduce_sentinel,
        ]

    def reducer_override(self, value: object) -> object:
        for reducer in self._reducers:
            if (reduced := reducer(value)) is not NotImplemented:
                return reduced
        return super().reducer_override(value)


def _reduce_code(value: object) -> object:
    """cloudpickle drops a function's file name, and tracebacks would lose their source lines."""
    if isinstance(value, CodeType):
        return marshal.loads, (marshal.dumps(value),)
    return NotImplemented


def _reduce_module(value: object) -> object:
    """cloudpickle knows only plain modules, and ``torch.ops`` and its like are of subclasses."""
    if isinstance(value, ModuleType) and type(value) is not ModuleType:
        name = vars(value).get("__name__", "")
        if sys.modules.get(name) is value:
            return importlib.import_module, (name,)
    return NotImplemented
