"""One call of a ``c10d::`` op, with its arguments by name."""

import datetime
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from harness.collectives.in_rank.waits import launching
from harness.sim.ops.schemas import leaves, map_tensors

Options = TypeVar("Options")

MESSAGES = ("send", "recv_", "recv_any_source_")


class Operation:
    """A call on its way to gloo. It starts with the caller's tensors, and then gets host views.

    Nothing that runs in gloo's threads may hold it: if its group died there, the thread would have
    to join itself.
    """

    def __init__(self, name: str, redispatch: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.name = name
        self.args = list(args)
        self.factor: float | None = None  # of a PREMUL_SUM, which a batch launches after its call
        self.results: list[Tensor] = []  # the caller's outputs, until its work has them
        self.follower = launching.follower
        self._redispatch = redispatch
        self._at = _positions(name)
        self.group = dist.ProcessGroup.unbox(args[self._at["process_group"]])
        self.is_in_place = self._at["process_group"] == 1
        boxed = self.get("reduce_op")
        self.is_message = name in MESSAGES
        self.reduce_op = "" if boxed is None else _op_name(boxed.op())  # as ReduceOp spells it
        self._list_tensors()

    def get(self, parameter: str) -> Any:
        """Return an argument. None if the op lacks it, or it was left at its default."""
        index = self._at.get(parameter, len(self.args))
        return self.args[index] if index < len(self.args) else None

    def convert_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        for index in range(self._at["process_group"]):  # the tensors come before the group
            self.args[index] = map_tensors(convert, self.args[index])
        self._list_tensors()

    def _list_tensors(self) -> None:
        """List the outputs and inputs. In place, and in a message, one list serves as both."""
        self.outputs = leaves(self.args[0])
        self.inputs = self.outputs if self.is_in_place else leaves(self.args[1])
        self.tensors = self.outputs if self.is_in_place else self.inputs + self.outputs

    @property
    def is_async(self) -> bool:
        return self.get("async_op") is not False

    def read_and_written(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors that NCCL only reads on this rank, and those that it writes."""
        if self.name == "barrier":  # whose tensor only names a device
            return [], []
        if not self.is_in_place:
            return self.inputs, self.outputs
        is_root = self.get("root_rank") == self.group.rank()
        only_reads = {"send": True, "broadcast_": is_root, "reduce_": not is_root}.get(self.name)
        return (self.outputs, []) if only_reads else ([], self.outputs)

    def gathers_even_list(self) -> bool:
        return self.name == "allgather_" and len({each.shape for each in self.outputs}) == 1

    @property
    def peer(self) -> int | None:
        """The other end of a message, by its rank in the group."""
        peer: int | None = self.get("dst" if self.name == "send" else "src")
        return peer

    def on_gloo(self) -> dist.Work:
        """Launch it as it now stands. That releases the GIL, which gloo's threads may need."""
        result = self._redispatch(*self.args)
        return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)

    def with_timeout(self, options: Options) -> Options:
        """Add this call's timeout to the options of one that is made on gloo in its place."""
        if (milliseconds := self.get("timeout") or 0) > 0:
            options.timeout = datetime.timedelta(milliseconds=milliseconds)  # type: ignore[attr-defined]
        return options

    def take_timeout(self) -> float | None:
        """Return the seconds that this call alone is given, and keep them from gloo."""
        if (milliseconds := self.get("timeout") or 0) <= 0:
            return None
        self.args[self._at["timeout"]] = -1
        return float(milliseconds / 1000)

    def result(self, outputs: Any, work: dist.Work) -> Any:
        """What the op's schema says that it returns."""
        return (outputs, work.boxed()) if _returns_outputs(self.name) else work.boxed()


@functools.cache
def _positions(name: str) -> dict[str, int]:
    arguments = getattr(torch.ops.c10d, name).default._schema.arguments
    return {argument.name: index for index, argument in enumerate(arguments)}


@functools.cache
def _returns_outputs(name: str) -> bool:
    return len(getattr(torch.ops.c10d, name).default._schema.returns) == 2


@functools.cache
def _op_name(code: int) -> str:
    return dist.ReduceOp.RedOpType(code).name
