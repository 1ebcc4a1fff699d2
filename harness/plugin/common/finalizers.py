"""Running finalizers, in the driver or a rank, so that none is lost and no error is hidden."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import pytest

from harness.errors import PeerLeft

if sys.version_info < (3, 11):
    from exceptiongroup import BaseExceptionGroup

__tracebackhide__ = True

Finalizer = Callable[[], object]


def run_finalizers(
    *stacks: list[Any], call: Callable[[Any], object] = lambda finalizer: finalizer()
) -> None:
    """Empty the stacks, each from its end, and the earlier stack first whenever it has an entry.

    A finalizer may add more to any of them, and one that fails spares no other.
    """
    errors: list[BaseException] = []
    while stack := next(filter(None, stacks), None):
        try:
            call(stack.pop())
        except BaseException as error:
            errors.append(error)
    raise_all(errors)


def raise_all(errors: Sequence[BaseException]) -> None:
    """Raise several as a group, as pytest does, so that a skip or an xfail matches none of them."""
    for error in errors:
        if isinstance(error, KeyboardInterrupt | SystemExit | pytest.exit.Exception):
            others = [other for other in errors if other is not error]
            error.__context__ = error.__context__ or next(iter(others), None)
            raise error
    own = [error for error in errors if not isinstance(error, PeerLeft)] or errors[:1]
    if len(own) > 1 and not all(isinstance(error, pytest.skip.Exception) for error in own):
        raise BaseExceptionGroup("errors during teardown", own)
    if own:
        raise own[0]
