"""Give backward its own values in every ``threading.local``, as on autograd's thread.

On CUDA, hooks and custom functions run in a thread of the device's, and do not see the caller's
values. Here backward runs on the calling thread, so the two sets of values are swapped.
"""

import ctypes
import functools
import threading
import weakref
from typing import Any

# Up to Python 3.12, a thread's dictionary holds its part of each local, under a key that ends in
# the local's address. A later Python keeps them out of reach, and nothing is swapped.
_thread_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))
_KEY_STARTS = ("thread.local.", "_thread._local.")
_of_autograd: dict[Any, object] = {}
_set_aside: dict[int, dict[Any, object]] = {}  # the callers' values, while their passes run
_swapped: dict[Any, weakref.ref[threading.local]] = {}  # by key
_kept: set[Any] = set()  # the other keys, as of the harness's own subclasses


class AsOnAutogradsThread:
    """A context in which this thread has autograd's values."""

    def __enter__(self) -> None:
        self._thread: dict[Any, object] = _object_at(_thread_dict())
        _set_aside[id(self)] = _take_from(self._thread)
        self._thread.update(_of_autograd)

    def __exit__(self, *_: object) -> None:
        _of_autograd.update(_take_from(self._thread))
        self._thread.update(_set_aside.pop(id(self)))


def _take_from(thread: dict[Any, object]) -> dict[Any, object]:
    taken = {}
    for key in thread.keys() - _kept:
        if key in thread and (key in _swapped or _is_swapped(key)):  # its local may just have died
            taken[key] = thread.pop(key)
    return taken


def _is_swapped(key: object) -> bool:
    if isinstance(key, str) and key.startswith(_KEY_STARTS):
        local = _object_at(int(key.rpartition(".")[2], 16))
        if not type(local).__module__.startswith("harness."):
            _swapped[key] = weakref.ref(local, functools.partial(_forget, key))
            return True
        weakref.finalize(local, _kept.discard, key)
    _kept.add(key)
    return False


def _forget(key: str, _: object) -> None:
    """Drop the values of a local that has died, since a new one may get its address."""
    _swapped.pop(key, None)
    for values in (_of_autograd, *_set_aside.values()):
        values.pop(key, None)


def _object_at(address: int) -> Any:
    return ctypes.py_object.from_buffer(ctypes.c_void_p(address)).value
