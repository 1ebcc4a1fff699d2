"""assert_matches and assert_replicated catch seeded faults and pass their correct twins."""

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import harness

ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (ONES * 1.001, ONES, "Mismatched elements: 6 / 6"),
        (ONES[0], ONES, r"shape \(3,\), expected \(2, 3\)"),
        (ONES.double(), ONES, "dtype torch.float64, expected torch.float32"),
        (ONES * torch.nan, ONES, "nan"),
        ({"a": [ONES, ONES + 1]}, {"a": [ONES, ONES]}, r"\['a'\]\[1\]: "),
        ({"a": ONES}, {"a": ONES, "b": ONES}, r"\['b'\]: only in expected"),
        ([ONES, None], [ONES, ONES], r"\[1\]: None, expected tensor"),
        (torch.tensor(3), 3.5, "expected"),
        (torch.tensor(255, dtype=torch.uint8), -1, "expected -1"),
        (torch.tensor(torch.inf).half(), 1e6, "expected 1000000"),
        (ONES, 1.0, "expected 1.0"),
        (1.01, 1.0, "1.01, expected 1.0"),
        (None, None, "compared nothing"),
        ({}, {}, "compared nothing"),
        (ONES.to("meta"), ONES, "no values"),
    ],
)
def test_a_difference_fails(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        harness.assert_matches(actual, expected)


def test_what_counts_as_equal():
    harness.assert_matches((ONES + 1e-7, "text", 2), [ONES, "text", 2])
    harness.assert_matches(ONES * torch.nan, ONES * torch.nan)
    harness.assert_matches(ONES.sum(), 6)
    harness.assert_matches(ONES * 1.001, ONES, rtol=0.01)
    harness.assert_matches(ONES, ONES.numpy())


def test_modules_compare_by_name():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    with pytest.raises(AssertionError, match=r"expected:\n  bias: "):
        harness.assert_matches(first, second)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("placement", [Shard(0), Partial(), Replicate()], ids=str)
def test_a_fault_on_one_rank_of_a_dtensor_is_caught(world, placement):
    full = torch.full((4,), 2.0)
    local = {Shard(0): full[:2], Partial(): full / 2, Replicate(): full}[placement].to(world.device)
    harness.assert_matches(DTensor.from_local(local, world.mesh(), [placement]), full)
    try:
        harness.assert_matches(
            DTensor.from_local(local + world.rank, world.mesh(), [placement]), full
        )
    except AssertionError:
        caught = True
    else:
        caught = False
    assert world.gather(caught)[1]


@pytest.mark.ranks(2, device="simcuda")
def test_uninitialised_memory_equals_nothing(world):
    with pytest.raises(AssertionError, match="uninitialised memory"):
        harness.assert_replicated(torch.empty(2, device=world.device) * 2)
    harness.assert_replicated(torch.zeros(2, device=world.device) / 0)


@pytest.mark.ranks(3)
def test_replicated(world):
    model = nn.Linear(2, 2, device=world.device)  # each rank has its own seed
    with pytest.raises(AssertionError, match=r"(?s)rank 1 .*weight: .*rank 2 "):
        harness.assert_replicated(model)
    with pytest.raises(AssertionError, match=r"rank 2 .*\n  \['step'\]: True, expected False"):
        harness.assert_replicated({"step": world.rank == 2})
    for parameter in model.parameters():
        torch.distributed.broadcast(parameter.data, 0)
    harness.assert_replicated([model, "text", float("nan")])


def test_schedulers_jagged_tensors_and_objects_without_equality():
    def scheduler(period):
        return torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), period)

    def jagged(last):
        return torch.nested.nested_tensor([torch.ones(1), torch.ones(last)], layout=torch.jagged)

    for make in (scheduler, jagged):
        harness.assert_matches(make(2), make(2))
        with pytest.raises(AssertionError, match=r"step_size: 3, expected 2|\[1\]: shape"):
            harness.assert_matches(make(3), make(2))
    with pytest.raises(AssertionError, match=r"has no ==, so pass its vars"):
        harness.assert_matches(object(), object())


def test_a_tiny_tensor_beside_ordinary_ones_is_judged_by_its_own_size():
    def beside_ones(*values):
        return {"ones": ONES, "tiny": torch.tensor(values)}

    expected = beside_ones(1e-7, 2e-7)
    with pytest.raises(AssertionError, match=r"does not match.*\['tiny'\] is at most 2e-07"):
        harness.assert_matches(beside_ones(3e-7, -1e-7), expected)
    harness.assert_matches(beside_ones(1.00001e-7, 2e-7), expected)
    harness.assert_matches(beside_ones(3e-7, -1e-7), expected, atol=1e-6)
    harness.assert_matches(beside_ones(3e-7, -1e-7), beside_ones(0.0, 0.0))
