"""The two ways in which a rank reaches into torch: kernels and attributes."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


@functools.cache  # which also keeps it alive: a library's kernels go when it does
def library(namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")


def register(name: str, key: str, kernel: Callable[..., Any], *, with_keys: bool = False) -> None:
    """``name`` is as in ``aten::add.Tensor``. This skips ``Library.impl``'s slow bookkeeping."""
    namespace, _, overload = name.partition("::")
    library(namespace).m.impl(overload, key, kernel, with_keys)


def op_named(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def op_names(namespace: str) -> Iterator[str]:
    return (n for n in torch._C._dispatch_get_all_op_names() if n.startswith(f"{namespace}::"))


def native(name: str) -> Callable[..., Any]:
    """The op's CPU kernel, for one that reads only sizes and strides and so suits any device."""
    return functools.partial(op_named(name)._handle.redispatch_boxed, CPU_KEYS)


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
