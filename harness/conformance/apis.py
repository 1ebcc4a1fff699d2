"""A row of the table: one of torch's functions, and how to make a ``CollectiveCall`` with it."""

import dataclasses
import functools
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from harness._compat import functional
from harness._compat.pytree import tree_map_only
from harness.samples.collective_call import CollectiveCall
from harness.samples.forms import canonical
from harness.samples.layouts import laid_out

NAMESPACES = {
    "dist": "torch.distributed",
    "nn": "torch.distributed.nn.functional",
    "funcol": functional.funcol.__name__,
    "ops": functional.OPS.__name__,
    "autograd_ops": functional.AUTOGRAD_OPS.__name__,
    "comm": "torch.cuda.comm",
}
_UNWRITTEN = 99


def namespace(short: str) -> object:
    return pkgutil.resolve_name(NAMESPACES[short])


@dataclasses.dataclass
class LocalCall:
    """One member's arguments and output buffers for a ``CollectiveCall``, on that rank."""

    call: CollectiveCall
    group: ProcessGroup
    device: torch.device
    compile_backend: str

    @property
    def member(self) -> int:
        return self.group.rank()

    @property
    def size(self) -> int:
        return len(self.call.ranks)

    @property
    def root(self) -> int:
        return self.call.ranks[self.call.root]

    @property
    def is_root(self) -> bool:
        return self.member == self.call.root

    @property
    def options(self) -> dict[str, object]:
        """The keywords that the functions of ``torch.distributed`` share."""
        op = {"op": self.call.reduce_op} if self.call.form.reduces else {}
        return {"group": self.group, "async_op": self.call.async_op, **op}

    @property
    def splits(self) -> tuple[list[int], list[int]]:
        """Return the split sizes, the output's first, as torch has them."""
        sent, received = self.call.split_sizes(self.member)
        return received, sent

    @functools.cached_property
    def out(self) -> Any:
        """Buffers for this member's output."""
        layout = self.call.layout
        # A message is matched in memory order, so both of its ends need one layout.
        if layout in ("transposed", "channels_last") and not self.call.form.routes:
            layout = "contiguous"

        def buffer(like: Tensor) -> Tensor:
            return laid_out(torch.full_like(like, _UNWRITTEN), layout, self.device)

        return tree_map_only(Tensor, buffer, self.call.outputs()[self.member])


Function = Callable[..., Any]  # one of torch's collectives
Adapter = Callable[[Function, Any, LocalCall], object]  # calls it with this member's input


@dataclasses.dataclass(frozen=True)
class Api:
    """One of torch's functions, how to call it, and which features apply to it."""

    function: str  # such as "dist.all_reduce", with a namespace from NAMESPACES
    adapter: Adapter
    variant: str = ""
    computes: str = ""  # the reference, if its name is another
    in_place: bool = False
    has_async: bool = False
    has_gradient: bool = False
    features: Sequence[str] | None = None  # the only ones that apply
    has_uneven: bool = True
    reference: Callable[[CollectiveCall, Sequence[Any]], Sequence[Any]] | None = None

    @property
    def name(self) -> str:
        return f"{self.function}:{self.variant}" if self.variant else self.function

    @property
    def needs_gpus(self) -> bool:
        return self.function.startswith("comm.")

    @property
    def form_name(self) -> str:
        return canonical(self.computes or self.function.partition(".")[2].removesuffix("_autograd"))

    def resolve(self) -> Function | None:
        """torch's function, or None if this version lacks it."""
        short, _, name = self.function.partition(".")
        return getattr(namespace(short), name, None)
