"""Registering Python kernels with torch's dispatcher, and calling past them."""

import functools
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
    """Register a kernel for ``name``, such as ``aten::add.Tensor``.

    This skips ``Library.impl``'s slow bookkeeping.
    """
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
    return functools.partial(redispatcher(op_named(name)), CPU_KEYS)


@functools.cache
def composite(name: str) -> Callable[..., Any]:
    """torch's own way to build the op from others."""
    return functools.partial(op_named(name)._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def arguments_of(op: Any) -> dict[str, str]:
    """Return the type of each of the op's arguments, by name and in order."""
    return {argument.name: str(argument.type) for argument in op._schema.arguments}


def redispatcher(op: Any) -> Callable[..., Any]:
    """Return a function that redispatches the op.

    It takes the dispatch keys and then the op's arguments, and releases the GIL.
    """
    launch: Callable[..., Any] = op._handle.redispatch_boxed
    return launch


def remove_kernels(library: torch.library.Library) -> None:
    library._destroy()


def functional_waits() -> list[str]:
    """The ops that wait for a functional collective. torch 2.15 added a second."""
    return [name for name in op_names("_c10d_functional") if "::wait_tensor" in name]


def functional_batches() -> list[str]:
    """The op that is a functional ``batch_isend_irecv``, if this torch has it."""
    name = "_c10d_functional::batch_p2p_ops"
    return [name] if torch._C._dispatch_has_kernel(name) else []
