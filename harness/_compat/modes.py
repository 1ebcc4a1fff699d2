"""Dispatch modes, which see each op that a thread runs."""

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["COPYING_OPS", "OpOverload", "OpWatcher", "unwatched", "written_arguments"]

_aten = torch.ops.aten
COPYING_OPS = (_aten.clone.default, _aten._to_copy.default, _aten._unsafe_view.default)
unwatched = torch._C._DisableTorchDispatch


class OpWatcher(TorchDispatchMode):
    """A dispatch mode under which ``torch.compile`` still compiles."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def written_arguments(
    op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
) -> list[object]:
    """The arguments that the op's schema says it changes."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
