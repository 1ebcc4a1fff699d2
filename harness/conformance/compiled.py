"""The rows for collectives under ``torch.compile``, where one graph must serve every size."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from harness._compat.functional import funcol
from harness._compat.shapes import lookup_backend, symbolic_sizes
from harness.checks.collective import WrongResult
from harness.conformance.apis import Api, Function, LocalCall
from harness.conformance.functional import op_arguments

Program = Callable[..., Tensor]


class _Compiled:
    """A compiled program that fails if it is compiled twice. A rank keeps it for one cell."""

    def __init__(self, program: Program, backend: str) -> None:
        self._graphs = 0
        self._backend = lookup_backend(backend)
        self._function = torch.compile(program, backend=self._count, dynamic=True, fullgraph=True)

    def _count(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        self._graphs += 1
        return self._backend(graph, inputs)

    def __call__(self, *arguments: object) -> Tensor:
        with symbolic_sizes():
            result = self._function(*arguments)
        if self._graphs > 1:
            raise WrongResult("new sizes made torch.compile compile it again")
        return result


_compiled = functools.cache(_Compiled)


def forget() -> None:
    if _compiled.cache_info().currsize:
        _compiled.cache_clear()
        torch.compiler.reset()


@functools.cache
def _with_constants(op: Function, *constants: object) -> Program:
    size = torch.distributed.get_world_size  # which Dynamo folds, unlike an int that it is handed
    return lambda x: funcol.wait_tensor(
        op(x, *(size() if isinstance(each, int) else each for each in constants))
    )


def _fixed(f: Function, x: Tensor, local: LocalCall) -> Tensor:
    return _compiled(_with_constants(f, *op_arguments(local)), local.compile_backend)(x)


@functools.cache
def _with_symbolic_splits(all_to_all: Function) -> Program:
    return lambda x, received, sent, group: all_to_all(x, received, sent, group)


def _symbolic(f: Function, x: Tensor, local: LocalCall) -> Tensor:
    return _compiled(_with_symbolic_splits(f), local.compile_backend)(x, *local.splits, local.group)


@functools.cache
def _with_splits_from_data(all_to_all: Function) -> Program:
    def route(x: Tensor, sent: Tensor, group: torch.distributed.ProcessGroup) -> Tensor:
        """Exchange the counts and then the rows, as a mixture of experts does."""
        received = funcol.all_to_all_single(sent, None, None, group)
        return all_to_all(x, received.tolist(), sent.tolist(), group)  # type: ignore[no-any-return]

    return route


def _data_dependent(f: Function, x: Tensor, local: LocalCall) -> Tensor:
    sent = torch.tensor(local.splits[1], device=local.device)
    return _compiled(_with_splits_from_data(f), local.compile_backend)(x, sent, local.group)


_BOTH = ("compiled", "compiled gradient")
_TRAINING = _BOTH[1:]  # which checks the forward pass too, and each graph takes a second
ROWS = [
    *(
        Api(f"ops.{name}", _fixed, "compiled", has_gradient=True, features=_TRAINING)
        for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
    ),
    *(
        Api(f"funcol.{name}", adapter, variant, has_gradient=True, features=features)
        for name, features in (
            ("all_to_all_single", _BOTH),
            ("all_to_all_single_autograd", _TRAINING),
        )
        for variant, adapter in (("symbolic", _symbolic), ("data_dependent", _data_dependent))
    ),
]
