"""Collectives with one bug each. ``make(bug)`` gives the wrong one, and ``make(None)`` its twin."""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp


def dense(x):
    return x.detach().clone(memory_format=torch.contiguous_format)


def gathered(x, group):
    pieces = [torch.empty_like(dense(x)) for _ in range(group.size())]
    dist.all_gather(pieces, dense(x), group)
    return pieces


def reduced(x, group, op=ReduceOp.SUM):
    total = dense(x)
    dist.all_reduce(total, op, group)
    return total


def sum_by_gathering(bug):
    def all_reduce(x, group):
        pieces = gathered(x, dist.group.WORLD if bug == "group ignored" else group)
        if bug == "last rank dropped":
            pieces = pieces[:-1] or pieces
        if bug == "own term counted twice":
            pieces.append(x)
        if bug == "summed in half precision" and x.is_floating_point():
            pieces = [piece.bfloat16() for piece in pieces]
        if bug == "integers sent as floats" and x.dtype is torch.int64:
            pieces = [piece.float().long() for piece in pieces]
        if bug == "fractions dropped" and x.is_floating_point():
            pieces = [piece.trunc() for piece in pieces]
        total = torch.stack(pieces).sum(0)
        if bug == "NaN swallowed" and x.is_floating_point():
            total = total.nan_to_num(0, torch.inf, -torch.inf)
        if bug == "0-dim becomes 1-dim":
            total = torch.atleast_1d(total)
        if bug == "empty tensor flattened" and not x.numel():
            total = total.flatten()
        if bug == "result left on the CPU":
            total = total.cpu()
        return total if bug == "integers promoted" else total.to(x.dtype)

    return all_reduce


def exact_sum(bug):
    return sum_by_gathering(bug)


def reduce_a_copy(bug):
    def all_reduce(x, op, group, async_op):
        copy = x.contiguous()
        if bug == "op ignored" and x.dtype is not torch.bool:
            op = ReduceOp.SUM
        is_mean = op == ReduceOp.AVG
        work = dist.all_reduce(copy, ReduceOp.SUM if is_mean else op, group, async_op)
        if async_op and bug != "work never awaited":
            work.wait()
        if is_mean:
            copy /= dist.get_world_size(None if bug == "mean over the whole world" else group)
        if bug == "written back in memory order":
            x.as_strided((x.numel(),), (1,)).copy_(copy.flatten().clone())
        elif bug == "input used as scratch":
            return copy.clone()
        elif bug != "reduced copy returned unreduced":
            x.copy_(copy)
        return x

    return all_reduce


def broadcast(bug):
    def broadcast(x, group_src, group):
        out = dense(x)
        src = dist.get_global_rank(group, 0 if bug == "root always first" else group_src)
        dist.broadcast(out, group_src if bug == "group rank taken for global" else src, group)
        return out

    return broadcast


def gather_into_tensor(bug):
    def all_gather_into_tensor(x, group):
        if bug == "imaginary part dropped" and x.is_complex():
            x = x.real.to(x.dtype)
        pieces = [torch.atleast_1d(piece) for piece in gathered(x, group)]
        if bug == "own piece first":
            pieces = pieces[group.rank() :] + pieces[: group.rank()]
        if bug == "rows interleaved":
            return torch.stack(pieces, 1).flatten(0, 1)
        return torch.cat(pieces)

    return all_gather_into_tensor


def reduce_scatter(bug):
    def reduce_scatter_tensor(x, group):
        total = dense(x) if bug == "scattered without reducing" else reduced(x, group)
        index = dist.get_rank() % group.size() if bug == "shard by global rank" else group.rank()
        return total.tensor_split(group.size())[index]

    return reduce_scatter_tensor


def all_to_all(bug):
    def all_to_all_single(x, output_split_sizes, input_split_sizes, group):
        received, sent = output_split_sizes, input_split_sizes
        if bug == "splits swapped" and sum(received) == sum(sent):
            received, sent = sent, received
        if bug == "empty input skips the call" and not len(x):
            return x.new_zeros(sum(received), *x.shape[1:])
        out = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(out, dense(x), received, sent, group)
        if bug == "output split by the input's sizes" and len(out) == len(x):
            return torch.cat(out.split(sent)[::-1])
        return out

    return all_to_all_single


def differentiable_sum(bug):
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(context, x, group):
            context.group = group
            return reduced(x, group)

        @staticmethod
        def backward(context, gradient):
            if bug == "gradient not summed":
                return gradient, None
            total = reduced(gradient, context.group)
            return total / context.group.size() if bug == "gradient averaged" else total, None

    return lambda x, group: reduced(x, group) if bug == "graph cut" else Sum.apply(x, group)


def differentiable_gather(bug):
    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(context, x, group):
            context.group, context.shape = group, x.shape
            return gather_into_tensor(None)(x, group)

        @staticmethod
        def backward(context, gradient):
            group = context.group
            if bug != "gradient sliced, not reduced":
                gradient = reduced(gradient, group)
            return gradient.tensor_split(group.size())[group.rank()].view(context.shape), None

    return lambda x, group: Gather.apply(x, group)


def barrier(bug):
    def barrier(_, group):
        if bug != "barrier does not wait":
            dist.barrier(group)

    return barrier


# The maker, its reference, the options of collective_calls, and its bugs.
FAMILIES = [
    (
        sum_by_gathering,
        "all_reduce",
        {"allow_nan": True, "exact": False},
        [
            "last rank dropped",
            "own term counted twice",
            "group ignored",
            "summed in half precision",
            "NaN swallowed",
            "0-dim becomes 1-dim",
            "empty tensor flattened",
            "integers promoted",
            "result left on the CPU",
        ],
    ),
    (
        reduce_a_copy,
        "all_reduce",
        {},
        [
            "reduced copy returned unreduced",
            "op ignored",
            "mean over the whole world",
            "written back in memory order",
            "input used as scratch",
            "work never awaited",
        ],
    ),
    (exact_sum, "all_reduce", {}, ["integers sent as floats", "fractions dropped"]),
    (broadcast, "broadcast", {}, ["group rank taken for global", "root always first"]),
    (
        gather_into_tensor,
        "all_gather_into_tensor",
        {},
        ["own piece first", "rows interleaved", "imaginary part dropped"],
    ),
    (
        reduce_scatter,
        "reduce_scatter_tensor",
        {},
        ["shard by global rank", "scattered without reducing"],
    ),
    (
        all_to_all,
        "all_to_all_single",
        {},
        ["splits swapped", "empty input skips the call", "output split by the input's sizes"],
    ),
    (
        differentiable_sum,
        "all_reduce",
        {"gradients": True},
        ["gradient not summed", "gradient averaged", "graph cut"],
    ),
    (
        differentiable_gather,
        "all_gather_into_tensor",
        {"gradients": True},
        ["gradient sliced, not reduced"],
    ),
    (barrier, "barrier", {}, ["barrier does not wait"]),
]
