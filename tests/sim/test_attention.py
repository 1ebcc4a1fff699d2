"""CUDA's attention ops give the values of the textbook formula, in the layouts of CUDA."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import harness

aten = torch.ops.aten
# By name, since an SDPBackend cannot be pickled for the ranks.
FLASH, EFFICIENT, CUDNN, MATH = "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"
anywhere = pytest.mark.ranks(2, device=["simcuda", "cuda"])
simulated = pytest.mark.ranks(2, device="simcuda")


def only(*backends, **options):
    return sdpa_kernel([getattr(SDPBackend, name) for name in backends], **options)


def formula(query, key, value, attn_mask=None, is_causal=False, scale=None, kept=1, **_):
    """Attention in float64 on the CPU, and its log-sum-exp."""
    query, key, value = (each.cpu().double() for each in (query, key, value))
    key, value = (each.repeat_interleave(query.size(1) // key.size(1), 1) for each in (key, value))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        scores = scores.masked_fill(~attn_mask.cpu(), -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask.cpu()
    return (torch._safe_softmax(scores, -1) * kept) @ value, scores.logsumexp(-1)


def inputs(world, dtype, queries=6, keys=6, groups=4, features=8, value_features=None):
    torch.manual_seed(world.seed)
    shapes = [(4, queries, features), (groups, keys, features)]
    shapes.append((groups, keys, value_features or features))
    return [torch.randn(2, *each).to(world.device, dtype).requires_grad_() for each in shapes]


def assert_near(actual, expected):
    """Within a few roundings of the largest value, since 16-bit kernels round on the way."""
    steps = 32 if actual.dtype is torch.float32 else 4
    atol = steps * torch.finfo(actual.dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(actual.cpu().double(), expected.cpu().double(), rtol=0, atol=atol)


def assert_same_with_gradients(actual, expected, leaves):
    assert_near(actual, expected)
    grad = torch.randn(actual.shape).to(actual.dtype)
    ours = torch.autograd.grad(actual, leaves, grad.to(actual.device))
    for pair in zip(ours, torch.autograd.grad(expected, leaves, grad.double()), strict=True):
        assert_near(*pair)


class Ops(TorchDispatchMode):
    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


def masks(world, dtype):
    visible = torch.rand(6, 6) < 0.6
    visible[:, 0] = True
    return {
        "bool": visible.to(world.device),
        "blind row": visible.index_fill(0, torch.tensor(2), False).to(world.device),
        "bias": torch.randn(2, 1, 6, 6).to(world.device, dtype),
        "learned": torch.randn(1, 4, 6, 6).to(world.device, dtype).requires_grad_(),
    }


CASES = [
    (FLASH, {}, {}),
    (FLASH, {"groups": 2}, {"is_causal": True, "enable_gqa": True, "scale": 0.7}),
    (FLASH, {"features": 5, "keys": 9}, {}),
    (EFFICIENT, {"keys": 9}, {"is_causal": True}),
    (EFFICIENT, {"queries": 9, "value_features": 16}, {"is_causal": True, "scale": 0.2}),
    *((EFFICIENT, {}, {"attn_mask": name}) for name in ("bool", "blind row", "bias", "learned")),
    (CUDNN, {"groups": 1, "keys": 9}, {"is_causal": True, "enable_gqa": True}),
    (CUDNN, {"value_features": 16}, {"attn_mask": "bias"}),
]


@anywhere
@pytest.mark.parametrize(("backend", "sizes", "options"), CASES, ids=str)
def test_each_backend_computes_attention(world, backend, sizes, options):
    dtype = torch.float32 if backend == EFFICIENT else torch.float16
    tensors = inputs(world, dtype, **sizes)
    mask = masks(world, dtype).get(options.get("attn_mask"))
    options = options | {"attn_mask": mask}
    with only(backend), Ops() as ops:
        actual = F.scaled_dot_product_attention(*tensors, **options)
    assert f"aten::_scaled_dot_product_{backend.lower()}" in ops.names
    leaves = tensors + [mask] * (mask is not None and mask.requires_grad)
    assert_same_with_gradients(actual, formula(*tensors, **options)[0], leaves)


@pytest.mark.ranks(2, device="simcuda")
def test_the_backend_is_the_one_that_cuda_chooses(world):
    def chosen(dtype, mask=None, is_causal=False, **sizes):
        tensors = inputs(world, dtype, **sizes)
        with Ops() as ops:
            F.scaled_dot_product_attention(*tensors, mask, is_causal=is_causal)
        backend = SDPBackend(torch._fused_sdp_choice(*tensors, mask, is_causal=is_causal)).name
        fused = [name for name in ops.names if "attention" in name]
        assert fused == [f"aten::_scaled_dot_product_{backend.lower()}"] * (backend != MATH)
        return backend

    assert chosen(torch.bfloat16) == FLASH
    assert chosen(torch.bfloat16, masks(world, torch.bfloat16)["bool"]) == EFFICIENT
    assert chosen(torch.bfloat16, is_causal=True, keys=7) == EFFICIENT
    assert chosen(torch.float32) == EFFICIENT
    assert chosen(torch.float32, features=6) == chosen(torch.float64) == MATH
    with only(CUDNN, FLASH, set_priority=True):
        assert chosen(torch.bfloat16) == CUDNN
        assert chosen(torch.bfloat16, features=136) == FLASH
    with only(FLASH), pytest.raises(RuntimeError, match=r"(?s)No available.*got torch.float32"):
        chosen(torch.float32)
    for dtype, can in ((torch.float16, True), (torch.float32, False)):
        params = torch.backends.cuda.SDPAParams(*inputs(world, dtype), None, 0.0, True, False)
        assert torch.backends.cuda.can_use_flash_attention(params) is can


def call(backend, tensors, dropout=0.0, is_causal=False):
    op = getattr(aten, f"_scaled_dot_product_{backend.lower()}")
    return op(*tensors, *(() if backend == FLASH else (None, True)), dropout, is_causal)


@anywhere
@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN])
def test_results_are_laid_out_as_the_meta_kernels_say(world, backend):
    def layouts(tensors):
        results = call(backend, tensors, is_causal=True)
        grads = torch.autograd.grad(results[0], tensors, torch.ones_like(results[0]))
        return [
            (each.shape, each.stride(), each.dtype) if isinstance(each, torch.Tensor) else each
            for each in (*results, *grads)
        ]

    contiguous = inputs(world, torch.bfloat16)
    for tensors in (contiguous, [each.transpose(1, 2) for each in contiguous]):
        assert layouts(tensors) == layouts([each.to("meta") for each in tensors])
    lse = call(backend, contiguous, is_causal=True)[1].flatten(2)[..., :6]
    harness.assert_matches(lse, formula(*contiguous, is_causal=True)[1].float())


@anywhere
@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN])
def test_backward_drops_what_forward_dropped(world, backend):
    query, key, value = tensors = inputs(world, torch.float16, queries=8, keys=8)
    identity = torch.eye(8).expand_as(value).contiguous().to(value)
    before = torch.cuda.get_rng_state()
    kept = call(backend, (query, key, identity), dropout=0.25)[0].cpu() != 0
    assert 0.65 < kept.float().mean() < 0.85
    assert not torch.equal(call(backend, (query, key, identity), dropout=0.25)[0].cpu() != 0, kept)
    torch.cuda.set_rng_state(before)
    actual = call(backend, tensors, dropout=0.25)[0]
    after = torch.cuda.get_rng_state()
    assert_same_with_gradients(actual, formula(*tensors, kept=kept / 0.75)[0], tensors)
    assert torch.equal(torch.cuda.get_rng_state(), after)


@anywhere
def test_without_dropout_the_generator_is_left_alone(world):
    tensors = inputs(world, torch.float16)
    before = torch.cuda.get_rng_state()
    for backend in (FLASH, EFFICIENT, CUDNN, MATH):
        with only(backend):
            F.scaled_dot_product_attention(*tensors, is_causal=True).sum().backward()
    torch.native_dropout(tensors[0], 0.5, False)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@anywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_causal_attention_over_sharded_heads(world, dtype):
    tensors = inputs(world, dtype)
    shards = [distribute_tensor(each.detach(), world.mesh(), [Shard(1)]) for each in tensors]
    with world.collectives() as log:
        actual = F.scaled_dot_product_attention(
            *(each.requires_grad_() for each in shards), is_causal=True
        )
        actual.to_local().sum().backward()
        with torch.inference_mode():
            inferred = F.scaled_dot_product_attention(*shards, is_causal=True)
    assert not log.counts
    expected = formula(*tensors, is_causal=True)[0]
    expected.sum().backward()
    for out in (actual, inferred):
        assert_near(out.detach().full_tensor(), expected)
    for shard, whole in zip(shards, tensors, strict=True):
        assert_near(shard.grad.full_tensor(), whole.grad)


@anywhere
@pytest.mark.parametrize("backend", [FLASH, EFFICIENT, CUDNN])
def test_context_parallel(world, backend):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import context_parallel_unshard

    dtype = torch.float32 if backend == EFFICIENT else torch.float16
    tensors = inputs(world, dtype, queries=128, keys=128)
    grad = torch.randn(tensors[0].shape).to(tensors[0])
    expected = formula(*tensors, is_causal=True)[0]
    expected.backward(grad.cpu().double())
    *shards, grad = buffers = [each.detach().clone() for each in (*tensors, grad)]
    mesh = world.mesh()
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4), only(backend):
        leaves = [each.clone().requires_grad_() for each in shards]
        out = F.scaled_dot_product_attention(*leaves, is_causal=True)
        out.backward(grad)
    assert out.shape[2] == 64
    wholes = context_parallel_unshard(mesh, [out, *(each.grad for each in leaves)], [2] * 4)
    for pair in zip(wholes, [expected, *(each.grad for each in tensors)], strict=True):
        assert_near(*pair)


def packed_inputs(world, query_ends, key_ends, groups=4):
    tensors = inputs(world, torch.float16, query_ends[-1], key_ends[-1], groups)
    bounds = [torch.tensor(ends).to(world.device, torch.int32) for ends in (query_ends, key_ends)]
    return [
        each[0].transpose(0, 1).detach().contiguous().requires_grad_() for each in tensors
    ], bounds


def packed_formula(tensors, bounds, sees):
    """``sees`` is told how far a key is ahead of a query, when their sequences end together."""
    query_ends, key_ends = (each.tolist() for each in bounds)
    mask = torch.zeros(query_ends[-1], key_ends[-1], dtype=torch.bool)
    for queries, keys in zip(*map(itertools.pairwise, (query_ends, key_ends)), strict=True):
        for q, k in itertools.product(range(*queries), range(*keys)):
            mask[q, k] = sees((k - keys[1]) - (q - queries[1]))
    out, lse = formula(*(each.transpose(0, 1)[None] for each in tensors), mask)
    return out[0].transpose(0, 1), lse[0]


@anywhere
@pytest.mark.parametrize(
    ("window", "sees"),
    [((-1, -1), lambda _: True), ((-1, 0), lambda d: d <= 0), ((2, 1), lambda d: -2 <= d <= 1)],
    ids=["full", "causal", "window"],
)
def test_variable_length_attention(world, window, sees):
    from torch.nn.attention.varlen import varlen_attn

    tensors, bounds = packed_inputs(world, [0, 3, 3, 9], [0, 5, 5, 11])
    actual = varlen_attn(*tensors, *bounds, 6, 6, window_size=window)
    assert_same_with_gradients(actual, packed_formula(tensors, bounds, sees)[0], tensors)


@anywhere
def test_the_variable_length_ops(world):
    tensors, bounds = packed_inputs(world, [0, 3, 9], [0, 5, 11], groups=2)
    out, lse, *_ = aten._flash_attention_forward(*tensors, *bounds, 6, 6, 0.0, True, False)
    expected, expected_lse = packed_formula(tensors, bounds, lambda d: d <= 0)
    harness.assert_matches(lse, expected_lse.float())
    assert_same_with_gradients(out, expected, tensors)

    tensors, bounds = packed_inputs(world, [0, 3, 9], [0, 5, 11])
    batched = [each[None] for each in tensors]
    out, lse, *_ = aten._efficient_attention_forward(*batched, None, *bounds, 6, 6, 0.0, 2, True)
    assert lse.shape == (2, 4, 32)
    assert_same_with_gradients(
        out[0], packed_formula(tensors, bounds, lambda d: d <= 0)[0], tensors
    )


@anywhere
def test_the_ops_that_put_length_first_align_a_causal_mask_at_the_end(world):
    tensors = inputs(world, torch.float16, keys=9)
    mask = torch.ones(6, 9, dtype=torch.bool).tril(3)
    for op, rest in (
        (aten._flash_attention_forward, (None, None, 6, 9, 0.0, True, False)),
        (aten._efficient_attention_forward, (None, None, None, None, None, 0.0, 2, True)),
    ):
        out = op(*(each.transpose(1, 2) for each in tensors), *rest)[0].transpose(1, 2)
        assert_same_with_gradients(out, formula(*tensors, mask)[0], tensors)


@simulated
def test_a_cache_of_keys(world):
    (query, key, value), (ends, key_ends) = packed_inputs(world, [0, 1, 3], [0, 4, 8])
    used = torch.tensor([3, 2]).to(ends)
    rows = [0, 1, 2, 4, 5]
    bounds = ends, torch.tensor([0, 3, 5])
    expected = packed_formula((query, key[rows], value[rows]), bounds, lambda d: d <= 0)[0]
    forward, rest = aten._flash_attention_forward.default, (2, 4, 0.0, True, False)
    assert_near(forward(query, key, value, ends, key_ends, *rest, seqused_k=used)[0], expected)
    if "block_table" in str(forward._schema):
        pages = [each.unflatten(0, (4, 2)).flip(0) for each in (key, value)]
        table = torch.tensor([[3, 2], [1, 0]]).to(ends)
        out = forward(query, *pages, ends, None, *rest, seqused_k=used, block_table=table)[0]
        assert_near(out, expected)


@simulated
def test_lengths_with_which_cuda_computes_garbage(world):
    tensors, (ends, _) = packed_inputs(world, [0, 3, 9], [0, 3, 9])

    def attend(ends, longest):
        return aten._flash_attention_forward(*tensors, ends, ends, longest, 6, 0.0, True, False)[0]

    with pytest.raises(RuntimeError, match="max_q is 4, but a sequence has 6 tokens"):
        attend(ends, 4)
    with pytest.raises(RuntimeError, match="at most 9 tokens"):
        attend(ends + 1, 6)
    with pytest.raises(RuntimeError, match="must have dtype int32"):
        attend(ends.long(), 6)
    assert attend(ends[:2], 6).isnan().all(2).all(1).tolist() == [False] * 3 + [True] * 6


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
@pytest.mark.parametrize("backend", [FLASH, EFFICIENT])
def test_jagged_nested_tensors(world, backend):
    tensors, bounds = packed_inputs(world, [0, 3, 9], [0, 3, 9])
    offsets = bounds[0].long()
    nested = [torch.nested.nested_tensor_from_jagged(each, offsets) for each in tensors]
    with only(backend):
        out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in nested), is_causal=True)
    expected = packed_formula(tensors, bounds, lambda d: d <= 0)[0]
    assert_same_with_gradients(out.transpose(1, 2).values(), expected, tensors)
