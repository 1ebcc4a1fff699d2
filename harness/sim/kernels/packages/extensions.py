"""What an equivalent of a compiled extension is made of: ops, and a module that has a few names."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from harness._compat.dispatcher import register
from harness.sim.machine import limits
from harness.sim.ops.kernel import Kernel


@functools.cache  # which also keeps it alive
def _library() -> Any:
    return torch.library.Library("simcuda", "DEF")


def define(
    schema: str,
    compute: Callable[..., Any],
    meta: Callable[..., Any] = lambda *_, **__: None,
    *,
    is_random: bool = False,
) -> None:
    """Make ``torch.ops.simcuda.NAME`` of a function of CPU tensors.

    Like the kernel that it stands for, it is one launch, takes no room on the device for its
    temporaries, and is unseen by autograd.
    """
    tags = (torch.Tag.nondeterministic_seeded,) if is_random else ()
    name = f"simcuda::{_library().define(schema, tags=tags)}"
    register(name, "PrivateUse1", Kernel(name, compute))
    register(name, "CPU", compute)
    register(name, "Meta", meta)
    register(name, "Autograd", torch.library.fallthrough_kernel)


def refusing(what: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise limits.refusal(what, "equivalent of its compiled kernel", advice)

    return refuse


def extension(name: str, source: Any) -> ModuleType:
    """Return a module with the names in the ``__all__`` of ``source``.

    Any other function refuses with the source's ``ADVICE`` once it is called, since packages fetch
    many that they never use.
    """

    def other(function: str) -> Any:
        if function.startswith("_"):
            raise AttributeError(f"module {name!r} has no attribute {function!r}")
        return refusing(f"{source.PACKAGE}'s {name}.{function}", source.ADVICE)

    module = ModuleType(name, source.__doc__)
    vars(module).update({each: getattr(source, each) for each in source.__all__}, __getattr__=other)
    return module
