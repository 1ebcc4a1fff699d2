"""Collectives under ``torch.compile``: one graph for every size, forward and backward."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import _functional_collectives as funcol

import harness
from harness import conformance
from harness import strategies as hs

pytestmark = pytest.mark.filterwarnings(
    "ignore:The .grad attribute", "ignore::DeprecationWarning", "ignore::FutureWarning"
)


@pytest.fixture
def router(world):
    """As a mixture of experts routes its tokens: the counts are known only at run time."""

    def route(tokens, sent):
        received = funcol.all_to_all_single(sent, None, None, group)
        return funcol.all_to_all_single_autograd(tokens, received.tolist(), sent.tolist(), group)

    group, counter = world.group(), CompileCounterWithBackend("aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield torch.compile(route, backend=counter, fullgraph=True), counter
    torch.compiler.reset()


@pytest.mark.ranks(3, device="cpu")
@settings(max_examples=20, suppress_health_check=["function_scoped_fixture"])
@given(splits=st.tuples(*[st.integers(0, 6).flatmap(lambda rows: hs.splits(rows, 3))] * 3))
def test_data_dependent_splits_with_zeros_and_ones_compile_once(world, router, splits):
    route, counter = router

    def all_to_all_single(tokens, input_split_sizes):
        torch._dynamo.decorators.mark_unbacked(tokens, 0)
        return route(tokens, torch.tensor(input_split_sizes, device=world.device))

    call = harness.CollectiveCall(
        "all_to_all_single", (0, 1, 2), (1, 4), splits=splits, requires_grad=True
    )
    harness.check_collective(world, all_to_all_single, call)
    assert counter.frame_count == 1


@pytest.mark.thorough
def test_inductor():
    report = conformance.run(
        world_sizes=[2],
        collectives=["funcol.all_to_all_single_autograd:*"],
        compile_backend="inductor",
        timeout=300,
    )
    assert [(cell.status, cell.message) for cell in report.cells] == [("agrees", None)] * 2


def test_a_graph_for_each_size_is_wrong():
    def specialise(world):
        from harness.conformance.compiled import _Compiled

        program = _Compiled(lambda x: x + sum(range(len(x))), "eager")
        program(torch.ones(2))
        program(torch.ones(3))

    with pytest.raises(AssertionError, match="compile it again"):
        harness.run(specialise, world_size=1)
