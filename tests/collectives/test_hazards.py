"""Each hazard fails at its call, has a fix that passes, and can be allowed."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import harness


def column(world, fixed):
    view = (torch.arange(1.0, 10.0, device=world.device).view(3, 3) + 100 * world.rank)[:, 0]
    return view.contiguous() if fixed else view


def broadcast_of_a_column(world, fixed):
    dist.broadcast(x := column(world, fixed), 0)
    assert not fixed or x.tolist() == [1, 4, 7]


def reduce_of_a_column(world, fixed):
    dist.reduce(column(world, fixed), 0)


def scatter_of_columns(world, fixed):
    pieces = [column(world, fixed), column(world, fixed)]
    dist.scatter(column(world, True), None if world.rank else pieces)


def reduce_scatter_of_columns(world, fixed):
    dist.reduce_scatter(column(world, True), [column(world, fixed), column(world, fixed)])


def channels_last_into_a_contiguous_output(world, fixed):
    x = torch.ones(2, 2, 2, 2, device=world.device).to(memory_format=torch.channels_last)
    dist.all_to_all_single(torch.empty_like(x) if fixed else x.new_empty(x.shape), x)


def transposed_on_every_rank(world, fixed):
    x = torch.ones(2, 3, device=world.device)
    dist.all_reduce(x if fixed else x.T)


def one_output_for_all(world, fixed):
    x = column(world, True)
    dist.all_gather([x.clone(), x.clone()] if fixed else [x.clone()] * 2, x)


def all_to_all_in_place(world, fixed):
    x = torch.ones(2, device=world.device)
    dist.all_to_all_single(x.clone() if fixed else x, x)


def sum_of_bools(world, fixed):
    dist.all_reduce(
        torch.tensor([True], device=world.device), ReduceOp.MAX if fixed else ReduceOp.SUM
    )


def bitwise_reduction(world, fixed):
    dist.all_reduce(
        torch.tensor([1], device=world.device), ReduceOp.MIN if fixed else ReduceOp.BAND
    )


def max_of_a_nan(world, fixed):
    x = torch.tensor([torch.nan if world.rank else 1.0], device=world.device)
    dist.all_reduce(x, ReduceOp.SUM if fixed else ReduceOp.MAX)


HAZARDS = {
    broadcast_of_a_column: ("strided", r"x.contiguous\(\)"),
    reduce_of_a_column: ("strided", r"x.copy_\(y\)"),
    scatter_of_columns: ("strided", "non-contiguous"),
    transposed_on_every_rank: ("strided", "may refuse"),
    reduce_scatter_of_columns: ("strided", "non-contiguous"),
    channels_last_into_a_contiguous_output: ("strided", "non-contiguous"),
    one_output_for_all: ("aliased", "empty_like"),
    all_to_all_in_place: ("aliased", "separate output"),
    sum_of_bools: ("bool-sum", "ReduceOp.MAX"),
    bitwise_reduction: ("gloo-only", "NCCL lacks"),
    max_of_a_nan: ("nan-min-max", "isnan"),
}


@pytest.mark.parametrize("program", HAZARDS, ids=lambda program: program.__name__)
def test_hazard(program):
    name, fix = HAZARDS[program]
    device = "simcuda" if name == "gloo-only" else "cpu"
    options = {"device": device, "verify": name == "nan-min-max" or None}
    pattern = rf"test_hazards.py:\d+ .*{fix}.*allow_hazards=\['{name}'\]"
    with pytest.raises(harness.CollectiveHazard, match=pattern):
        harness.run(program, False, **options)
    harness.run(program, True, device=device, verify=True)
    nccls_own_refusal = pytest.raises(ValueError, match=r"Cannot use ReduceOp\.BAND with NCCL")
    with nccls_own_refusal if name == "gloo-only" else contextlib.nullcontext():
        harness.run(program, False, **options, allow_hazards=name)


def test_an_unknown_hazard_is_refused():
    with pytest.raises(ValueError, match="unknown hazard 'stride': choose from strided"):
        harness.run(print, allow_hazards=["stride"])


def gather_into_columns(world, fixed):
    outputs = [column(world, fixed), column(world, fixed)]
    dist.gather(column(world, True), None if world.rank else outputs)


def all_gather_of_channels_last(world, fixed):
    x = torch.ones(2, 2, 2, 2, device=world.device)
    x = x if fixed else x.to(memory_format=torch.channels_last)
    dist.all_gather([torch.empty_like(x), torch.empty_like(x)], x)


def coalesced_all_gather(world, fixed):
    x = column(world, True)
    if fixed:
        dist.all_gather([x.clone(), x.clone()], x)
    else:
        dist.all_gather_coalesced([[x.clone()], [x.clone()]], [x])


def message_of(dtype):
    def message(world, fixed):
        x = torch.zeros(8, dtype=torch.uint8, device=world.device)
        (dist.recv if world.rank else dist.send)(x if fixed else x.view(dtype), 1 - world.rank)

    return message


NCCL_ONLY = {
    "gather": (gather_into_columns, "non-contiguous"),
    "channels-last": (all_gather_of_channels_last, "non-contiguous"),
    **{
        name: (message_of(getattr(torch, name)), f"{name}, which NCCL lacks")
        for name in ("int16", "uint16", "uint32", "uint64", "float8_e8m0fnu")
    },
}
if torch.__version__ < "2.15":
    NCCL_ONLY["coalesced"] = coalesced_all_gather, "all_gather_coalesced, which NCCL lacks"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", NCCL_ONLY)
def test_what_only_nccl_gets_wrong_fails_on_simcuda_and_passes_on_cpu(name):
    program, problem = NCCL_ONLY[name]
    harness.run(program, False, device="cpu", verify=True)
    harness.run(program, True, device="simcuda", verify=True)
    with pytest.raises(harness.CollectiveHazard, match=problem):
        harness.run(program, False, device="simcuda")
