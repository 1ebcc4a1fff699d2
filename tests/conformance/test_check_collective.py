"""What ``check_collective`` accepts, and what its reports say."""

import pytest
import torch
import torch.distributed as dist
import wrong_collectives
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import CollectiveCall, reference
from harness import strategies as hs

pytestmark = pytest.mark.ranks(3)

SUM = CollectiveCall("all_reduce", ranks=(0, 1, 2), shape=(2,))


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "reduce"])
@given(data=st.data())
def test_torchs_in_place_functions_need_no_adapter(world, name, data):
    function = getattr(dist, name)
    calls = hs.collective_calls(
        world.size, name, accepted_by=function, layouts=["contiguous", "offset"], exact=False
    )
    harness.check_collective(world, function, data.draw(calls), in_place=True)


def test_the_report_has_the_call_both_values_and_the_inputs(world):
    with pytest.raises(AssertionError) as caught:
        harness.check_collective(
            world, wrong_collectives.sum_by_gathering("last rank dropped"), SUM
        )
    assert str(caught.value).splitlines() == [
        f"all_reduce differs from the reference on rank {world.rank}, for "
        "CollectiveCall('all_reduce', ranks=(0, 1, 2), shape=(2,)):",
        "  output: [4.0, 6.0], expected [9.0, 12.0]",
        "  inputs by group rank: [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]",
    ]


def test_in_place_can_be_demanded_or_forbidden(world):
    with pytest.raises(AssertionError, match="returned a new tensor, though in_place=True"):
        harness.check_collective(world, wrong_collectives.reduced, SUM, in_place=True)
    with pytest.raises(AssertionError, match=r"the input afterwards: \[9.0, 12.0\]"):
        harness.check_collective(world, dist.all_reduce, SUM, in_place=False)


def test_a_function_that_returns_nothing_and_does_nothing_fails(world):
    with pytest.raises(AssertionError, match=r"expected \[9.0, 12.0\]"):
        harness.check_collective(world, lambda x: None, SUM)


def test_a_reference_of_ones_own(world):
    def gather_columns(x, group):
        return torch.cat(wrong_collectives.gathered(x, group), dim=-1)

    call = CollectiveCall("all_gather_into_tensor", ranks=(0, 1, 2), shape=(2, 2))
    harness.check_collective(
        world,
        gather_columns,
        call,
        reference=lambda inputs: reference.all_gather_into_tensor(inputs, dim=-1),
    )
    with pytest.raises(AssertionError, match=r"shape \(2, 6\), expected \(6, 2\)"):
        harness.check_collective(world, gather_columns, call)


def test_rounding_is_allowed_and_one_part_in_a_hundred_thousand_is_not(world):
    call = CollectiveCall("all_reduce", ranks=(0, 1, 2), shape=(50,), exact=False)
    harness.check_collective(world, wrong_collectives.reduced, call)
    with pytest.raises(AssertionError, match="of 50 differ"):
        harness.check_collective(
            world, lambda x: wrong_collectives.reduced(x, None) * 1.00001, call
        )


def test_misuse(world):
    with pytest.raises(TypeError, match=r"no parameter 'op'.*accepted_by"):
        harness.check_collective(
            world, lambda x: x, CollectiveCall("all_reduce", (0, 1, 2), op="max")
        )
    with pytest.raises(TypeError, match=r"must come from strategies\.collective_calls"):
        harness.check_collective(world, dist.all_reduce, "all_reduce")
    with pytest.raises(ValueError, match="needs 4 ranks, and there are 3"):
        harness.check_collective(world, dist.all_reduce, CollectiveCall("all_reduce", (0, 3)))
    with pytest.raises(ValueError, match="distinct ranks below 3"):
        world.group([1, 1])


def test_a_group_is_made_once(world):
    group = world.group([2, 1])
    assert world.group((1, 2)) is group
    assert (group and dist.get_process_group_ranks(group)) == ([1, 2] if world.rank else None)
