"""Replacing a function or a method of torch by one that wraps it."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(
    owner: object, name: str, *, traceable: bool = False
) -> Callable[[Callable[..., Any]], None]:
    """Replace ``owner.name`` by the decorated function, which gets the original first.

    Dynamo breaks its graph at the call, unless the wrapper is ``traceable``: one that only converts
    arguments, for an original that Dynamo can put in a graph.
    """

    def install(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return wrapper(original, *args, **kwargs)

        vars(replacement)["wrapper"] = wrapper  # so that a test can find what is patched twice
        if not traceable:
            vars(replacement)["_torchdynamo_disable"] = True
        setattr(owner, name, replacement)

    return install
