"""Give backward its own values in every ``threading.local``, as on autograd's thread.

On CUDA, hooks and custom functions run in a thread of the device's, and do not see the caller's
values. Here backward runs on the calling thread, so the two sets of values are swapped.
"""

import contextlib
import ctypes
import threading
import weakref
from collections.abc import Iterator
from typing import Any

_Values = dict[str, tuple[weakref.ref[threading.local], object]]
# Up to Python 3.12, a thread's dictionary holds its part of each local, under a key that ends in
# the local's address. A later Python keeps them out of reach, and nothing is swapped.
_thread_dict = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))
_KEY_STARTS = ("thread.local.", "_thread._local.")
_of_autograd: _Values = {}


@contextlib.contextmanager
def as_on_autograds_thread() -> Iterator[None]:
    global _of_autograd
    thread: dict[Any, object] = _object_at(_thread_dict())
    callers = _swap(thread, _of_autograd)
    try:
        yield
    finally:
        _of_autograd = _swap(thread, callers)


def _swap(thread: dict[Any, object], new: _Values) -> _Values:
    """Returns the values that were there. Those of the harness's own subclasses stay in place."""
    old: _Values = {}
    for key in tuple(thread):
        if isinstance(key, str) and key.startswith(_KEY_STARTS) and key in thread:
            local = _object_at(int(key.rpartition(".")[2], 16))
            if not type(local).__module__.startswith("harness."):
                old[key] = weakref.ref(local), thread.pop(key)
    thread.update({key: part for key, (local, part) in new.items() if local() is not None})
    return old


def _object_at(address: int) -> Any:
    return ctypes.py_object.from_buffer(ctypes.c_void_p(address)).value
