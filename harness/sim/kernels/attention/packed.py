"""Variable-length attention on the host, where sequences lie end to end.

Tensors have the shape (tokens, heads, features), and the log-sum-exp has (heads, tokens). CUDA
writes nothing for a token outside every sequence, so here its results are NaN.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from harness._util.callers import where
from harness.sim.kernels.attention import compute
from harness.sim.kernels.attention.arguments import Arguments
from harness.sim.kernels.attention.compute import Options
from harness.sim.memory import storages

Span = slice | Tensor  # the tokens of one sequence, as an index


def spans(bounds: Tensor, longest: int, tokens: int, side: str) -> list[slice]:
    """Split by cumulative lengths. ``side`` is "q" or "k", as in the names of the arguments."""
    if bounds.dtype is not torch.int32:
        raise RuntimeError(f"cu_seqlens_{side} must have dtype int32")
    ends = bounds.tolist()
    found = [slice(*pair) for pair in itertools.pairwise(ends)]
    lengths = [each.stop - each.start for each in found]
    if min(ends[0], *lengths, 0) < 0 or ends[-1] > tokens:
        fault = f"cu_seqlens_{side} is {ends}, but it must rise from 0 to at most {tokens} tokens"
    elif max(lengths, default=0) > longest:
        fault = f"max_{side} is {longest}, but a sequence has {max(lengths)} tokens"
    else:
        return found
    raise RuntimeError(
        f"{fault}. CUDA does not check this, and would compute garbage. Called at {where()}."
    )


def sequences(a: Arguments, is_batch_of_one: bool = False) -> list[tuple[Span, Span]]:
    """The queries and the keys of each sequence. In a batch of one, ``max_k`` limits nothing."""
    if a.cum_seq_k is None or len(a.cum_seq_k) != len(a.cum_seq_q):
        raise RuntimeError("cu_seqlens_q and cu_seqlens_k must both have shape (batch_size + 1)")
    tokens_q, tokens_k = a.query.shape[is_batch_of_one], a.key.shape[is_batch_of_one]
    queries = spans(a.cum_seq_q, a.max_q, tokens_q, "q")
    keys = spans(a.cum_seq_k, tokens_k if is_batch_of_one else a.max_k, tokens_k, "k")
    return list(zip(queries, keys, strict=True))


def forward(
    query: Tensor, key: Tensor, value: Tensor, sequences: list[tuple[Span, Span]], options: Options
) -> tuple[Tensor, Tensor]:
    out = storages.poison(query.new_empty(*query.shape[:2], value.shape[2]))
    lse = storages.poison(query.new_empty(query.shape[1::-1], dtype=torch.float32))
    for queries, keys, own in _with_seeds(sequences, options):
        part, part_lse = compute.forward(
            _as_batch(query[queries]), _as_batch(key[keys]), _as_batch(value[keys]), None, own
        )
        out[queries], lse[:, queries] = part[0].transpose(0, 1), part_lse[0]
    return compute.laid_out_like(query, out), lse


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    sequences: list[tuple[Span, Span]],
    options: Options,
) -> tuple[Tensor, ...]:
    grads = tuple(storages.poison(torch.empty_like(each)) for each in (query, key, value))
    for queries, keys, own in _with_seeds(sequences, options):
        of_queries = [_as_batch(each[queries]) for each in (grad, query, out)]
        of_keys = _as_batch(key[keys]), _as_batch(value[keys])
        parts = compute.backward(
            of_queries[0], of_queries[1], *of_keys, None, of_queries[2], lse[None, :, queries], own
        )
        for whole, span, part in zip(grads, (queries, keys, keys), parts, strict=True):
            whole[span] = part[0].transpose(0, 1)
    return grads


def _as_batch(sequence: Tensor) -> Tensor:
    return sequence.transpose(0, 1).unsqueeze(0)


def _with_seeds(
    sequences: list[tuple[Span, Span]], options: Options
) -> Iterator[tuple[Span, Span, Options]]:
    for number, (queries, keys) in enumerate(sequences):
        slopes = options.slopes
        own = slopes[number] if slopes is not None and slopes.ndim > 1 else slopes
        yield queries, keys, options._replace(seed=options.seed + number, slopes=own)
