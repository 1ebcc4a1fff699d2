"""Replacing a function or a method of torch by one that wraps it."""

import functools
import inspect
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

        if not traceable:
            vars(replacement)["_torchdynamo_disable"] = True
        setattr(owner, name, replacement)

    return install


def convert_argument(
    owner: object, name: str, parameter: str, convert: Callable[[Any], Any]
) -> None:
    """Make ``owner.name`` pass one of its arguments, given or default, through ``convert``."""
    signature = inspect.signature(getattr(owner, name))

    @wrap(owner, name)
    def converting(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments[parameter] = convert(bound.arguments[parameter])
        return original(*bound.args, **bound.kwargs)
