"""The strategies reach the awkward cases and shrink to readable ones."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument, NoSuchExample
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.utils._pytree import tree_leaves

from harness import CollectiveCall, reference
from harness import strategies as hs

THOROUGH = settings(max_examples=1000)


def test_tensors_reach_empty_ones_and_shrink_to_counting():
    assert find(hs.tensors(), lambda t: t.numel() == 0, settings=THOROUGH).shape == (0,)
    assert find(hs.tensors(), lambda t: t.numel() > 2 and t.ndim == 1).tolist() == [1, 2, 3]


@given(hs.tensors())
def test_elements_differ(tensor):
    assert len(tensor.unique()) == tensor.numel()


@given(
    st.sampled_from([torch.bfloat16, torch.half, torch.int8, torch.uint8, torch.cfloat]), st.data()
)
def test_sums_over_eight_ranks_are_exact(dtype, data):
    terms = [data.draw(hs.tensors((5,), dtype=dtype)) for _ in range(8)]
    assert terms[0].dtype == dtype
    assert torch.equal(sum(terms).cdouble(), sum(term.cdouble() for term in terms))


def test_placements_and_mesh_shapes():
    assert find(hs.placements(2, mesh_ndim=2), lambda p: p[1] == Shard(1)) == [
        Replicate(),
        Shard(1),
    ]
    assert find(hs.placements(0, partial=True), lambda p: p != [Replicate()]) == [Partial()]
    assert find(hs.mesh_shapes(6), lambda shape: 1 not in shape and len(shape) == 2) == (2, 3)


@pytest.mark.parametrize(
    "make",
    [
        lambda: hs.tensors(3),
        lambda: hs.tensors(dtype="float32"),
        lambda: hs.shapes(min_dims=3, max_dims=1),
        lambda: hs.placements(-1),
        lambda: hs.mesh_shapes(0),
        lambda: hs.tensors(layout="diagonal"),
        lambda: hs.splits(2, 3, min_size=1),
        lambda: hs.subgroups(2, min_size=3),
        lambda: hs.collective_calls(2, "allreduce"),
        lambda: hs.collective_calls(1, "send"),
        lambda: hs.collective_calls(2, "all_reduce", ops="band", dtypes=torch.float32),
        lambda: hs.collective_calls(2, ops=[]),
        lambda: hs.collective_calls(2, accepted_by=print),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(InvalidArgument):
        make()


def test_splits_and_subgroups():
    assert find(hs.splits(5, 3), lambda sizes: sizes[1]) == [0, 1, 4]
    assert find(hs.subgroups(4), lambda ranks: True) == [0, 1, 2, 3]
    assert find(hs.subgroups(4), lambda ranks: len(ranks) < 4) == [1, 2, 3]


@given(st.integers(3, 9), st.data())
def test_splits_add_up_and_subgroups_are_in_order(total, data):
    sizes = data.draw(hs.splits(total, 3, min_size=1))
    assert len(sizes) == 3 and sum(sizes) == total and min(sizes) >= 1
    ranks = data.draw(hs.subgroups(total, min_size=2))
    assert len(ranks) >= 2 and ranks == sorted(set(ranks) & set(range(total)))


def test_special_values_come_only_on_request():
    assert find(hs.tensors(allow_nan=True), lambda t: t.isnan().any()).shape == (1,)
    assert find(hs.tensors(allow_infinity=True), lambda t: not t.isfinite().all()).isinf().any()
    assert find(hs.tensors(exact=False), lambda t: (t != t.round()).any()).isfinite().all()


@pytest.mark.parametrize(
    ("strategy", "is_wanted", "code"),
    [
        (
            hs.tensors((2, 2), layout=hs.layouts()),
            lambda t: not t.is_contiguous(),
            "hs.laid_out(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), 'transposed')",
        ),
        (
            hs.tensors((0, 2), dtype=torch.int8),
            lambda t: True,
            "torch.empty((0, 2), dtype=torch.int8)",
        ),
        (hs.tensors((1,), allow_nan=True), torch.isnan, "torch.tensor([torch.nan])"),
    ],
)
def test_a_failing_tensor_is_printed_as_code(strategy, is_wanted, code):
    @settings(max_examples=100)
    @given(strategy)
    def fails(tensor):
        assert not is_wanted(tensor)

    with pytest.raises(AssertionError) as caught:
        fails()
    assert f"tensor={code}," in "".join(caught.value.__notes__)
    assert is_wanted(eval(code))


AWKWARD = {
    "empty": lambda call: 0 in call.shape,
    "0-dim": lambda call: not call.shape,
    "fewer rows than ranks": lambda call: call.shape and 0 < call.shape[0] < len(call.ranks),
    "zero split": lambda call: call.splits and 0 in call.splits[0] and any(call.splits[0]),
    "strided": lambda call: call.layout == "strided",
    "bool": lambda call: call.dtype is torch.bool,
    "half": lambda call: call.dtype is torch.float16,
    "complex": lambda call: call.dtype.is_complex,
    "nan": lambda call: call.nan,
    "root": lambda call: call.root,
    "without rank 0": lambda call: len(call.ranks) > 1 and call.ranks[0],
    "async": lambda call: call.async_op,
}


@pytest.mark.parametrize("case", AWKWARD)
def test_calls_reach(case):
    calls = hs.collective_calls(3, ["reduce", "all_to_all_single"], allow_nan=True)
    found = find(
        calls,
        AWKWARD[case],
        settings=settings(max_examples=200, phases=[Phase.generate, Phase.shrink]),
    )
    assert len(repr(found)) < 120


ANY_CALL = st.sampled_from([1, 2, 3, 8, 32]).flatmap(
    lambda size: hs.collective_calls(size, uneven=True, gradients=True)
)


@settings(max_examples=300, phases=[Phase.generate])
@given(ANY_CALL)
def test_a_call_is_its_own_repr_and_has_a_reference(call):
    assert eval(repr(call)) == call
    assert len(call.outputs()) == len(call.ranks)


@settings(max_examples=300)
@given(st.sampled_from([2, 3, 8, 32]), st.data())
def test_reductions_are_exact_in_any_order(size, data):
    call = data.draw(hs.collective_calls(size, "all_reduce", ops=["sum", "product"]))
    inputs = call.inputs()
    shuffled = data.draw(st.permutations(inputs))
    if call.dtype is not torch.bool:
        combine = sum if call.op == "sum" else math.prod
        columns = zip(*(each.flatten().tolist() for each in inputs), strict=True)
        exact = [combine(v if call.dtype.is_complex else Fraction(v) for v in c) for c in columns]
        assert reference.all_reduce(shuffled, call.op)[0].flatten().tolist() == exact


@given(hs.collective_calls(3, "all_to_all_single", dtypes=torch.float32))
def test_values_differ_by_element_and_by_rank(call):
    values = [value for tensor in tree_leaves(call.inputs()) for value in tensor.flatten().tolist()]
    assert len(values) > 1000 or len(set(values)) == len(values)


@given(hs.collective_calls(4, "all_reduce", ops="max", dtypes=[torch.bfloat16, torch.int8]))
def test_ranks_never_tie_even_in_narrow_dtypes(call):
    for ours, theirs in itertools.combinations(call.inputs(), 2):
        assert not (ours == theirs).any()


def test_the_simplest_call_counts_on_from_rank_to_rank():
    call = find(hs.collective_calls(2, "all_gather_single"), lambda call: call.shape == (2,))
    assert call == CollectiveCall("all_gather_into_tensor", ranks=(0, 1), shape=(2,))
    assert [each.tolist() for each in call.inputs()] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("allreduce", {}, "Did you mean 'all_reduce'"),
        ("all_reduce", {"ranks": (1, 0)}, "rising order"),
        ("broadcast", {"ranks": (1, 2), "root": 2}, "group ranks, from 0 to 1"),
        ("send", {}, "takes routes"),
        ("all_to_all_single", {"splits": ((1, 1),)}, "2 rows of 2 sizes"),
        ("all_reduce", {"op": "mean"}, "unknown op"),
    ],
)
def test_a_mistyped_call(name, fields, message):
    with pytest.raises(ValueError, match=message):
        CollectiveCall(name, **{"ranks": (0, 1), **fields})


def test_fsdp_configs_reach_every_setting():
    seen = {}

    @settings(max_examples=200)
    @given(hs.fsdp_configs())
    def collect(config):
        assert eval(repr(config), {"FsdpConfig": hs.FsdpConfig, "torch": torch}) == config
        for name, value in vars(config).items():
            seen.setdefault(name, set()).add(str(value))

    collect()
    assert seen["sharding_strategy"] == {
        each.name for each in torch.distributed.fsdp.ShardingStrategy
    }
    assert [len(values) for values in seen.values()] == [5, 3, 2, 6, 2, 2, 5]


def test_what_nccl_lacks_is_drawn_only_by_name():
    def is_coalesced_gather(call):
        return call.name == "all_gather_coalesced"

    with pytest.raises(NoSuchExample):
        find(hs.collective_calls(2), is_coalesced_gather, settings=settings(max_examples=200))
    assert find(hs.collective_calls(2, "all_gather_coalesced"), is_coalesced_gather)


@given(hs.collective_calls(2, "send", dtypes=[torch.uint16, torch.uint32, torch.uint64]))
def test_wide_unsigned_inputs_can_be_built(call):
    assert [each.dtype for each in call.inputs()] == [call.dtype] * 2
