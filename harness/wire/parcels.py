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
from harness.wire.bulk import LEAST_BYTES, Bulk
from harness.wire.sentinels import reduce_sentinel
from harness.wire.tensors import TorchReducer

Reducer = Callable[[object], object]
_OnBuffer = Callable[[pickle.PickleBuffer], bool] | None

# Asked about every object before cloudpickle is; each returns NotImplemented to pass.
reducers: list[Reducer] = []


class Parcel(NamedTuple):
    """A pickled value. Only the receiver that needs it opens it."""

    label: str
    data: bytes  # empty if the pickle is large too, and so is the last part of the bulk
    bulk: Bulk | None = None

    def open(self) -> Any:
        try:
            if self.bulk is None:
                return pickle.loads(self.data)
            parts = self.bulk.parts()
            return pickle.loads(self.data or parts.pop(), buffers=parts)
        except Exception as error:
            raise PicklingError(
                f"{self.label} was pickled but cannot be unpickled in the receiving process: "
                f"{type(error).__name__}: {error}"
            ) from error


def pack(value: object, label: str, advice: str = "", reducer: Reducer | None = None) -> Parcel:
    return Parcel(label, _pickled(value, label, advice, reducer))


def pack_for_all_ranks(
    value: object, label: str, advice: str = "", reducer: Reducer | None = None
) -> Parcel:
    """Like ``pack``, but the ranks on this machine share one copy of whatever is large."""
    bulk: Bulk | None = None

    def stays_in_pickle(part: pickle.PickleBuffer) -> bool:
        nonlocal bulk
        if part.raw().nbytes < LEAST_BYTES:
            return True
        bulk = bulk or Bulk()
        bulk.add(part.raw())
        return False

    data = _pickled(value, label, advice, reducer, stays_in_pickle)
    return Parcel(label, data if stays_in_pickle(pickle.PickleBuffer(data)) else b"", bulk)


def _pickled(
    value: object, label: str, advice: str, reducer: Reducer | None, on_buffer: _OnBuffer = None
) -> bytes:
    stream = io.BytesIO()
    try:
        _Pickler(stream, [reducer, *reducers] if reducer else reducers, on_buffer).dump(value)
    except Exception as error:
        raise PicklingError(
            f"{label} cannot be pickled: {type(error).__name__}: {error}. {advice}".rstrip()
        ) from None
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, active: list[Reducer], on_buffer: _OnBuffer) -> None:
        super().__init__(stream, protocol=pickle.HIGHEST_PROTOCOL, buffer_callback=on_buffer)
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
    """Pickle code by marshal.

    cloudpickle drops a function's file name, and tracebacks would lose their source lines.
    """
    if isinstance(value, CodeType):
        return marshal.loads, (marshal.dumps(value),)
    return NotImplemented


def _reduce_module(value: object) -> object:
    """Pickle a module by its name.

    cloudpickle knows only plain modules, and ``torch.ops`` and its like are of subclasses.
    """
    if isinstance(value, ModuleType) and type(value) is not ModuleType:
        name = vars(value).get("__name__", "")
        if sys.modules.get(name) is value:
            return importlib.import_module, (name,)
    return NotImplemented
