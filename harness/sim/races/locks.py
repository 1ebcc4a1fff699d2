"""The program's own locks and conditions, which pass on what each holder has waited for."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from harness._util import callers
from harness._util.patching import wrap
from harness.sim.races.threads import hear, tell


class _Lock:
    """Stands around a native lock, whose class cannot be patched."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def acquire(self, *args: Any, **kwargs: Any) -> Any:
        if is_taken := self._native.acquire(*args, **kwargs):
            hear(self)
        return is_taken

    def release(self, *_: object) -> None:
        tell(self)
        self._native.release()

    __enter__, __exit__ = acquire, release

    def locked(self) -> Any:
        return self._native.locked()

    def _at_fork_reinit(self) -> None:
        self._native._at_fork_reinit()


class _RLock(_Lock):
    """It adds the methods through which a ``Condition`` lets go of it while it waits."""

    def _is_owned(self) -> Any:
        return self._native._is_owned()

    def _release_save(self) -> Any:
        tell(self)
        return self._native._release_save()

    def _acquire_restore(self, state: Any) -> None:
        self._native._acquire_restore(state)
        hear(self)


def _is_programs(depth: int) -> bool:
    """Whether the code that many frames above the caller is the program's or a library's."""
    return not callers.is_machinery(sys._getframe(depth + 1).f_code.co_filename)


def _replace(name: str, watched: type[_Lock]) -> None:
    make: Callable[[], Any] = getattr(threading, name)
    kinds = type(make()), watched

    class Maker(type):  # since from Python 3.13, threading.Lock is a class
        def __call__(cls) -> Any:
            return watched(make()) if _is_programs(1) else make()

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kinds)

    maker = vars(threading)[name] = Maker(name, (), {"__module__": "threading"})
    # A script has `from threading import Lock` before its `import torch`.
    names = vars(sys.modules["__main__"])
    names.update({key: maker for key, value in names.items() if value is make})


def install() -> None:
    make_rlock = threading.RLock
    _replace("Lock", _Lock)
    _replace("RLock", _RLock)

    @wrap(threading.Condition, "__init__")
    def make_condition(original: Any, condition: object, lock: Any = None) -> None:
        original(condition, _RLock(make_rlock()) if lock is None and _is_programs(2) else lock)
