"""The equivalent of flash_attn gives the textbook's values, and keeps what the package keeps."""

import gc
import importlib

import pytest
import torch

import harness

pytestmark = pytest.mark.ranks(1, device="simcuda")
LENGTHS = [3, 7, 2]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.7},
    "window": {"window_size": (2, 1)},
    "softcap": {"softcap": 0.5, "causal": True},
    "alibi": {"alibi_slopes": torch.linspace(0.1, 1, 12).view(3, 4)},
    "causal alibi": {"alibi_slopes": torch.linspace(0.1, 1, 4), "causal": True},
}


@pytest.fixture
def flash(world):
    """By its full name, since the short one would change what libraries do in later tests."""
    return importlib.import_module("harness.sim.kernels.packages.offered.flash_attn.flash_attn")


def formula(q, k, v, number, causal=False, window_size=(99, 99), softcap=0, **rest):
    """One sequence of (tokens, heads, features), in float64."""
    q, k, v = (x.cpu().double().repeat_interleave(4 // x.size(1), 1) for x in (q, k, v))
    scores = torch.einsum("qhf,khf->hqk", q, k) * rest.get("softmax_scale", q.size(2) ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    if "alibi_slopes" in rest:
        scores = scores - rest["alibi_slopes"].expand(3, 4)[number, :, None, None] * ahead.abs()
    is_hidden = (ahead < -window_size[0]) | (ahead > (0 if causal else window_size[1]))
    return torch.einsum("hqk,khf->qhf", scores.masked_fill(is_hidden, -torch.inf).softmax(2), v)


def random(*shape, dtype=torch.float16):
    return torch.randn(*shape, dtype=dtype, device="cuda", requires_grad=True)


def on_gpu(options):
    return {name: x.cuda() if torch.is_tensor(x) else x for name, x in options.items()}


def bounds(lengths=LENGTHS):
    return torch.tensor([0, *lengths], device="cuda").cumsum(0, dtype=torch.int32)


def assert_same_with_gradients(out, expected, inputs):
    weights = torch.randn(out.shape).half()
    ours, theirs = (
        [each.cpu().half(), *torch.autograd.grad(each.cpu(), inputs, weights.to(each.dtype))]
        for each in (out, expected)
    )
    # Backward starts from the output in float16, whose steps near 4 are 0.004.
    torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=2e-3)


@pytest.mark.parametrize("name", OPTIONS)
def test_dense_and_varlen(flash, name):
    options = OPTIONS[name]
    inputs = q, k, v = random(3, 5, 4, 12), random(3, 7, 2, 12), random(3, 7, 2, 12)
    expected = [formula(q[at], k[at], v[at], at, **options) for at in range(3)]
    out = flash.flash_attn_func(q, k, v, **on_gpu(options))
    assert_same_with_gradients(out, torch.stack(expected), inputs)

    inputs = random(12, 4, 8), random(12, 2, 8), random(12, 2, 8)
    parts = zip(*(each.split(LENGTHS) for each in inputs), strict=True)
    expected = [formula(*part, at, **options) for at, part in enumerate(parts)]
    out = flash.flash_attn_varlen_func(*inputs, bounds(), bounds(), 7, 7, **on_gpu(options))
    assert_same_with_gradients(out, torch.cat(expected), inputs)


def test_the_packed_forms(flash):
    qkv, whole = random(12, 3, 4, 8), bounds([12])
    q, kv = qkv[:, 0], qkv[:, 1:]
    for out in (
        flash.flash_attn_qkvpacked_func(qkv[None], causal=True)[0],
        flash.flash_attn_kvpacked_func(q[None], kv[None], 0.0, None, True)[0],
        flash.flash_attn_varlen_qkvpacked_func(qkv, whole, 12, causal=True),
        flash.flash_attn_varlen_kvpacked_func(q, kv, whole, whole, 12, 12, causal=True),
    ):
        assert_same_with_gradients(out, formula(*qkv.unbind(1), 0, causal=True), [qkv])


def test_backward_drops_what_forward_dropped(flash):
    q, k = random(1, 8, 1, 8), random(1, 8, 1, 8)
    v = torch.eye(8, dtype=torch.float16, device="cuda").view(1, 8, 1, 8).requires_grad_()
    weights, again = (flash.flash_attn_func(q, k, v, dropout_p=0.5)[0, :, 0] for _ in range(2))
    assert 16 < (weights == 0).sum() < 48 and not torch.equal(weights, again)
    weights.sum().backward()
    torch.testing.assert_close(v.grad[0, :, 0, 0], weights.sum(0))


def test_it_saves_the_inputs_the_output_and_two_small_tensors(flash):
    inputs, saved = [random(2, 64, 4, 8) for _ in range(3)], []
    before = torch.cuda.memory_allocated()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, lse, _ = flash.flash_attn_func(*inputs, return_attn_probs=True)
    assert [x.data_ptr() for x in saved[:5]] == [x.data_ptr() for x in (*inputs, out, lse)]
    assert (len(saved), lse.shape, lse.dtype) == (6, (2, 4, 64), torch.float32)
    assert torch.cuda.memory_allocated() - before == out.nbytes + lse.nbytes + 512


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by Dynamo
def test_it_compiles_into_one_graph(flash):
    inputs = [random(1, 5, 4, 8) for _ in range(3)]
    compiled = torch.compile(lambda *x: flash.flash_attn_func(*x, causal=True), fullgraph=True)
    expected = formula(*(each[0] for each in inputs), 0, causal=True)
    assert_same_with_gradients(compiled(*inputs)[0], expected, inputs)


def refuses_what_the_package_does(flash):
    q = random(1, 512, 4, 8)
    for words, inputs, options in (
        ("only support fp16 and bf16", [q.float()] * 3, {}),
        ("must be on CUDA", [q.cpu()] * 3, {}),
        ("must have shape", [q[0]] * 3, {}),
        ("must divide", [q, q[:, :, :3], q[:, :, :3]], {}),
        ("does not support dropout", [q] * 3, {"softcap": 1.0, "dropout_p": 0.1}),
        ("slopes must have dtype fp32", [q] * 3, {"alibi_slopes": q.new_ones(4)}),
    ):
        with pytest.raises(RuntimeError, match=words):
            flash.flash_attn_func(*inputs, **options)
    with pytest.raises(NotImplementedError, match=r"flash_attn_with_kvcache cannot.*Use flash_"):
        flash.flash_attn_with_kvcache(q, q, q)


def test_bad_arguments(flash):
    refuses_what_the_package_does(flash)
    q = random(12, 4, 8)
    with pytest.raises(RuntimeError, match="max_q is 6, but a sequence has 7"):
        flash.flash_attn_varlen_func(q, q, q, bounds(), bounds(), 6, 7)


@pytest.mark.parametrize("waits", [True, False])
def test_a_race_with_it_is_found(flash, waits):
    q, side = random(1, 5, 4, 8).detach(), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if waits:
            assert flash.flash_attn_func(q, q, q).isfinite().all()
        else:
            with pytest.raises(harness.StreamRace):
                flash.flash_attn_func(q, q, q)
    torch.cuda.synchronize()


@pytest.mark.ranks(1, device="simcuda", shapes_only=True)
def test_its_memory_at_a_real_size(flash):
    refuses_what_the_package_does(flash)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    q, k, v = random(1, 2**17, 32, 128), random(1, 2**17, 8, 128), random(1, 2**17, 8, 128)
    out = flash.flash_attn_func(q, k, v, causal=True)
    out.backward(torch.ones_like(out))
    # q, out and their gradients, 1 for k, v and theirs, 2 for dq in float32, 2 for dk, dv by head
    assert torch.cuda.max_memory_allocated() / q.nbytes == pytest.approx(9, abs=0.05)
