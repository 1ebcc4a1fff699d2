"""CUDA decides what runs, not the CPU. Each rule has a refused case and its correct twin."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import harness

pytestmark = pytest.mark.ranks(1, device=["simcuda", "cuda"])
on_simcuda = pytest.mark.ranks(1, device="simcuda")
aten = torch.ops.aten


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device="cuda")


def values(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype).requires_grad_()


def on_gpu(data):
    return torch.tensor(data, device="cuda")


LACKED = {
    "matmul": (lambda x: x @ x, torch.int64, "\"addmm_cuda\" not implemented for 'Long'"),
    "in place": (lambda x: x.clone().addmm_(x, x), torch.int32, "\"addmm_cuda\" .* 'Int'"),
    "out": (lambda x: torch.mm(x, x, out=x.clone()), torch.int8, "\"addmm_cuda\" .* 'Char'"),
    "on both": (lambda x: x @ x, torch.bool, "\"addmm_cuda\" .* 'Bool'"),
    "bmm": (lambda x: x[None] @ x[None], torch.int64, "\"baddbmm_cuda\" .* 'Long'"),
    "mv": (lambda x: x @ x[0], torch.int64, "\"addmv_impl_cuda\" .* 'Long'"),
    "pool": (lambda x: F.max_pool2d(x[None], 2), torch.uint8, "not implemented for 'Byte'"),
    "igamma": (lambda x: x.igamma(x), torch.float16, "\"igamma_cuda\" .* 'Half'"),
}


@pytest.mark.parametrize("case", LACKED)
def test_a_dtype_that_cuda_lacks_is_refused(world, case):
    op, dtype, words = LACKED[case]
    with pytest.raises(NotImplementedError, match=words):
        op(ones(2, 2, dtype=dtype))
    torch.testing.assert_close(op(ones(2, 2)).cpu(), op(torch.ones(2, 2)))


@on_simcuda
def test_a_refusal_names_the_line(world):
    with pytest.raises(NotImplementedError, match=r"test_cuda_rules\.py:\d+"):
        ones(2, dtype=torch.int64).dot(ones(2, dtype=torch.int64))


def test_what_never_reaches_the_lacking_kernel_runs(world):
    whole = ones(2, 2, dtype=torch.int64)
    assert (whole[:0] @ whole).shape == (0, 2)
    assert whole.angle().dtype is torch.float32
    assert ones(2, dtype=torch.half).igamma(ones(2)).dtype is torch.float32
    assert torch.einsum("ij,ij->ij", whole, whole).tolist() == [[1, 1], [1, 1]]
    flags = on_gpu([False, True])
    assert flags.scatter_reduce(0, on_gpu([0, 0]), flags, "sum").tolist() == [True, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_dtype_that_only_the_cpu_lacks_is_rounded_once(world, dtype):
    x = values(1, 2, 4, 4, 4, dtype=dtype)
    wide = x.detach().float().requires_grad_()
    actual, expected = F.avg_pool3d(x, 2), F.avg_pool3d(wide, 2)
    torch.testing.assert_close(actual, expected.to(dtype))
    (actual.sum() + expected.sum()).backward()
    torch.testing.assert_close(x.grad, wide.grad.to(dtype))
    with torch.inference_mode():
        out = x.new_empty(0)
        assert aten.avg_pool3d.out(x, [2], out=out) is out
        assert torch.equal(out, actual)


def test_a_widened_op_writes_an_argument_that_it_does_not_return(world):
    x = values(64, dtype=torch.half)
    y = F.rrelu(x, training=True)  # which keeps its slopes for backward
    y.sum().backward()
    torch.testing.assert_close(x.grad * x, y)


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
def test_other_dtypes_that_only_the_cpu_lacks(world):
    wide = on_gpu([1 + 2j, 0.5j])
    x = wide.chalf()
    assert (x.angle().dtype, x.sum(dtype=torch.cfloat).item()) == (torch.half, 1 + 2.5j)
    assert (ones(2, dtype=torch.half) / x).dtype is torch.complex32
    assert x.exp_() is x
    torch.testing.assert_close(x, wide.exp().chalf())
    assert on_gpu([[True, False], [False, True]]).trace().item() == 2
    assert on_gpu([1j, complex("nan"), 2]).nansum().item() == 2 + 1j
    counts = on_gpu([0, 3, 3]).histc(4, 0, 4)
    assert (counts.tolist(), counts.dtype) == ([1, 0, 0, 2], torch.int64)


@pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")
def test_a_transform_in_half_precision_needs_a_power_of_two(world):
    x = ones(3, 6, dtype=torch.half)
    for refused in (torch.fft.rfft, torch.fft.irfft, lambda x: torch.fft.fft2(x[:, :4])):
        with pytest.raises(RuntimeError, match="powers of two"):
            refused(x)
    spectrum = torch.fft.rfft(x, n=4)
    assert (spectrum.dtype, spectrum[0].cfloat().tolist()) == (torch.complex32, [4, 0, 0])
    assert torch.equal(torch.fft.irfft(spectrum), x[:, :4])


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(4), lambda: nn.GroupNorm(2, 4)])
def test_a_norms_weights_must_have_the_inputs_dtype(world, make):
    norm, x = make().cuda(), values(2, 4, 4, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="expected scalar type BFloat16 but found Float"):
        norm(x)
    with torch.autocast("cuda", torch.bfloat16):
        assert norm(x).dtype is torch.float32
    assert norm.bfloat16()(x).dtype is torch.bfloat16


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
@pytest.mark.parametrize("make", [nn.RMSNorm, nn.BatchNorm1d])
def test_norms_that_take_float32_weights(world, make):
    norm, x = make(4).cuda(), values(2, 4, 4, dtype=torch.bfloat16)
    norm(x).sum().backward()
    assert (x.grad.dtype, norm.weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_batch_norm_with_statistics_wider_than_its_weights(world):
    x, weight = values(2, 4, 3, 3, dtype=torch.bfloat16), values(4, dtype=torch.bfloat16)
    mean = ones(4)
    normalize = functools.partial(F.batch_norm, weight=weight, training=True, momentum=1.0)
    y = normalize(x, mean, ones(4))
    torch.testing.assert_close(mean, x.detach().float().mean((0, 2, 3)))
    with pytest.raises(RuntimeError, match="Expected running_mean to have type BFloat16"):
        y.sum().backward()
    normalize(x.to(memory_format=torch.channels_last), mean, ones(4)).sum().backward()
    assert weight.grad.dtype is torch.bfloat16


@contextlib.contextmanager
def deterministic(**options):
    torch.use_deterministic_algorithms(True, **options)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def volume(dims):
    return values(1, 2, *[4] * dims)


def ctc(dtype):
    targets = torch.tensor([1, 2], dtype=dtype, device="cuda" if dtype is torch.int64 else "cpu")
    return F.ctc_loss(values(4, 1, 3).log_softmax(2), targets, [4], [2])


def bag(mode):
    return F.embedding_bag(on_gpu([[0, 1]]), values(2, 2), mode=mode)


def nll(reduction):
    return F.nll_loss(volume(2), ones(1, 4, 4, dtype=torch.int64), reduction=reduction)


def run(op):
    if (result := op()).requires_grad:
        result.sum().backward()
    return result


NONDETERMINISTIC = {
    "avg_pool3d_backward_cuda": lambda: F.avg_pool3d(volume(3), 2),
    "adaptive_avg_pool2d_backward_cuda": lambda: F.adaptive_avg_pool2d(volume(2), 3),
    "adaptive_avg_pool3d_backward_cuda": lambda: F.adaptive_avg_pool3d(volume(3), 3),
    "adaptive_max_pool2d_backward_cuda": lambda: F.adaptive_max_pool2d(volume(2), 3),
    "fractional_max_pool2d_backward_cuda": lambda: F.fractional_max_pool2d(volume(2), 2, 2),
    "fractional_max_pool3d_backward_cuda": lambda: F.fractional_max_pool3d(volume(3), 2, 2),
    "max_unpooling2d_forward_out": lambda: F.max_unpool1d(ones(1, 1), on_gpu([[0]]), 2),
    "upsample_linear1d_backward_out_cuda": lambda: F.interpolate(volume(1), 6, mode="linear"),
    "upsample_bicubic2d_backward_out_cuda": lambda: aten.upsample_bicubic2d(
        volume(2), [6, 6], True
    ),
    "reflection_pad1d_backward_out_cuda": lambda: F.pad(volume(1), [1] * 2, "reflect"),
    "reflection_pad3d_backward_out_cuda": lambda: F.pad(volume(3), [1] * 6, "reflect"),
    "nll_loss2d_forward_out_cuda_template": lambda: nll("mean"),
    "ctc_loss_backward_gpu": lambda: ctc(torch.int64),
    "embedding_bag_backward_cuda_max": lambda: bag("max"),
    "put_": lambda: ones(2).put_(on_gpu([0]), ones(1), accumulate=True),
    "_histc_cuda": lambda: ones(2).histc(),
    "_bincount_cuda": lambda: on_gpu([0]).bincount(ones(1)),
    "median CUDA with indices output": lambda: ones(3).median(0).values,
    "grid_sampler_2d_backward_cuda": lambda: F.grid_sample(
        volume(2), ones(1, 2, 2, 2), align_corners=False
    ),
    "scatter_reduce_cuda_prod_": lambda: ones(2).scatter_reduce(0, on_gpu([0]), ones(1), "prod"),
}
DETERMINISTIC = {
    "forward alone": lambda: F.adaptive_avg_pool2d(volume(2).detach(), 3),
    "pooling to one": lambda: F.adaptive_avg_pool2d(volume(2), 1),
    "bilinear": lambda: F.interpolate(volume(2), 6, mode="bilinear"),
    "replicate": lambda: F.pad(volume(2), [1] * 4, "replicate"),
    "reflect in 2d": lambda: F.pad(volume(2), [1] * 4, "reflect"),
    "cross entropy": lambda: F.cross_entropy(values(1, 2), on_gpu([0])),
    "unreduced loss": lambda: nll("none"),
    "cuDNN's CTC": lambda: ctc(torch.int32),
    "bag of sums": lambda: bag("sum"),
    "integers": lambda: on_gpu([0, 1]).histc() + on_gpu([99]).bincount(),
    "median of all": lambda: ones(3).median(),
    "cumsum": lambda: values(3).cumsum(0),
    "scattered sum": lambda: ones(2).scatter_reduce(0, on_gpu([0]), ones(1), "sum"),
}


@pytest.mark.parametrize("kernel", NONDETERMINISTIC)
def test_deterministic_mode_refuses(world, kernel):
    op, words = NONDETERMINISTIC[kernel], f"{kernel}.* does not have a deterministic implementation"
    with deterministic(), pytest.raises(RuntimeError, match=words):
        run(op)
    with deterministic(warn_only=True), pytest.warns(UserWarning, match=f"{words}.*warn_only=True"):
        run(op)
    assert run(op).isfinite().all()


@pytest.mark.parametrize("case", DETERMINISTIC)
def test_deterministic_mode_allows(world, case):
    with deterministic():
        assert run(DETERMINISTIC[case]).isfinite().all()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("is_packed", [False, True])
def test_cudnn_refuses_backward_through_a_recurrent_layer_in_eval_mode(world, kind, is_packed):
    layer, x, scale = kind(2, 2, batch_first=True).cuda().eval(), values(2, 3, 2), values(1)

    def loss():
        if is_packed:
            return layer(nn.utils.rnn.pack_padded_sequence(x, [3, 2], True))[0].data.sum()
        return layer(x)[0].sum()

    with pytest.raises(RuntimeError, match="cudnn RNN backward can only be called in training"):
        loss().backward()
    torch.autograd.grad(loss() * scale, scale)  # which does not go through the layer
    with torch.backends.cudnn.flags(enabled=False):
        without_cudnn = torch.autograd.grad(loss(), x)
    layer.train()
    torch.testing.assert_close(torch.autograd.grad(loss(), x), without_cudnn, atol=1e-2, rtol=0)


def sees_a_change(device, first=contextlib.nullcontext, between=None, **options):
    layer, x = nn.Linear(2, 2).to(device), torch.ones(1, 2, device=device)
    with torch.autocast(device, torch.bfloat16, **options):
        with first():
            before = layer(x)
        with torch.no_grad():
            layer.weight += 1
        if between:
            between()
        after = layer(x)
    with torch.autocast(device, torch.bfloat16):
        with torch.no_grad():
            expected = F.linear(x, layer.weight.detach(), layer.bias.detach())
        assert torch.equal(layer(x), expected)
    return not torch.equal(before, after)


@pytest.mark.parametrize("device", ["cuda", "cpu"])  # the CPU's cache is torch's own
def test_autocast_caches_the_cast_of_a_weight(world, device):
    assert not sees_a_change(device)
    assert not sees_a_change(device, first=torch.no_grad)
    assert not sees_a_change(device, first=lambda: torch.autocast(device, torch.bfloat16))
    assert sees_a_change(device, cache_enabled=False)
    assert sees_a_change(device, between=torch.clear_autocast_cache)


@pytest.mark.parametrize(("is_cached", "copies"), [(True, 1), (False, 20)])
def test_uses_of_a_weight_share_one_cast(world, is_cached, copies):
    weight, x = values(256, 256), values(1, 256, dtype=torch.half)
    casting = torch.autocast("cuda", cache_enabled=is_cached)
    with harness.watch_memory(world.device) as memory, casting:
        results = [x @ weight for _ in range(20)]
    assert memory.retained // (weight.nbytes // 2) == copies
    sum(results).sum().backward()
    assert weight.grad.dtype is torch.float32


REDUCTIONS = {
    "sum": torch.sum,
    "sum of rows": lambda x: x.sum(1),
    "prod": torch.prod,
    "vector_norm": torch.linalg.vector_norm,
    "norm": aten.norm.Scalar,
    "norm of rows": lambda x: aten.norm.ScalarOpt_dim(x, 1, [1]),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1, dtype=torch.float32),
}


@pytest.mark.parametrize("case", REDUCTIONS)
def test_autocast_asks_for_a_float32_result_and_copies_no_input(world, case):
    x = values(64, 256, dtype=torch.half)
    wide = x.detach().float().requires_grad_()
    with harness.watch_memory(world.device) as memory, torch.autocast("cuda"):
        actual = REDUCTIONS[case](x)
    assert memory.peak < actual.nbytes + x.nbytes
    torch.testing.assert_close(actual, expected := REDUCTIONS[case](wide))
    (actual.square().mean() + expected.square().mean()).backward()
    torch.testing.assert_close(x.grad, wide.grad.half())


def test_autocast_leaves_a_sum_of_integers_alone(world):
    with torch.autocast("cuda"):
        assert ones(2, dtype=torch.int32).sum().dtype is torch.int64


def test_efficient_attention_needs_aligned_rows(world):
    x = ones(1, 1, 4, 9)[..., :8]
    with pytest.raises(RuntimeError, match=r"not correctly aligned|no kernel found"):
        F.scaled_dot_product_attention(x, x, x)
    torch.testing.assert_close(F.scaled_dot_product_attention(*[x.clone()] * 3), x)


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_an_aten_op_can_be_overridden_for_cuda(world):
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tan", lambda x: x + 1, "CUDA")
        assert ones(1).tan().item() == 2
    assert ones(1).tan().item() == pytest.approx(1.5574077)


# Each is right for 1 and out of range for 5. A real GPU would be lost to the tests that follow.
ASSERTING = {
    "index": lambda at: ones(2)[at],
    "index_put": lambda at: ones(2).index_put_((at,), ones(1)),
    "index_select": lambda at: ones(2, 2).index_select(1, at),
    "index_add": lambda at: ones(2).index_add(0, at, ones(1)),
    "index_copy": lambda at: ones(2).index_copy(0, at, ones(1)),
    "index_fill": lambda at: ones(2).index_fill(0, at, 0),
    "embedding": lambda at: F.embedding(at, ones(2, 2)),
    "embedding_bag": lambda at: F.embedding_bag(at[None], ones(2, 2)),
    "embedding_bag of maxima": lambda at: F.embedding_bag(at[None], ones(2, 2), mode="max"),
    "gather": lambda at: ones(2).gather(0, at),
    "scatter": lambda at: ones(2).scatter(0, at, 0),
    "take": lambda at: ones(2).take(at),
    "one_hot": lambda at: F.one_hot(at, 2),
    "cross_entropy": lambda at: F.cross_entropy(ones(1, 2), at),
    "multi_margin_loss": lambda at: F.multi_margin_loss(ones(1, 2), at),
    "binary_cross_entropy": lambda at: F.binary_cross_entropy(at / 2, ones(1)),
    "bernoulli": lambda at: torch.bernoulli(at / 2),
    "multinomial": lambda at: torch.multinomial(2.0 - at, 1),
    "masked_scatter": lambda at: ones(5).masked_scatter(ones(5).cumsum(0) <= at, ones(1)),
    "repeat_interleave": lambda at: ones(1).repeat_interleave(at, output_size=1),
    "_assert_async": lambda at: torch._assert_async(at < 2),
}


@on_simcuda
@pytest.mark.parametrize("case", ASSERTING)
def test_a_device_side_assert_sticks_until_the_test_ends(world, case):
    x, event = ones(1), torch.cuda.current_stream().record_event()
    ASSERTING[case](on_gpu([1]))
    words = r"CUDA error: device-side assert triggered\n.*test_cuda_rules\.py:\d+"
    with pytest.raises(torch.AcceleratorError, match=words) as first:
        ASSERTING[case](on_gpu([5]))
    waits = (torch.cuda.synchronize, torch.cuda.current_stream().synchronize, event.synchronize)
    for later in (x.neg, x.cpu, x.item, torch.ones(1).cuda, lambda: ones(1), *waits):
        with pytest.raises(torch.AcceleratorError) as again:
            later()
        assert str(again.value) == str(first.value)
    assert torch.ones(1).neg().item() == -1


def test_an_error_that_the_host_finds_does_not_stick(world):
    x = ones(2)
    for wrong in (lambda: x[5], lambda: x.gather(3, on_gpu([0])), lambda: x[:0][on_gpu([0])]):
        with pytest.raises(IndexError):
            wrong()
    with pytest.raises(RuntimeError, match="ambiguous"):
        torch._assert_async(x)
    assert x.sum().item() == 2


def unchecked(what):
    words = rf"Not checked without a GPU: {what}.*test_cuda_rules\.py:\d+"
    return pytest.warns(harness.HarnessWarning, match=words)


@on_simcuda
@pytest.mark.filterwarnings("error")
def test_a_cpu_kernel_in_place_of_cudas_is_reported_once(world):
    with torch.library._scoped_library("cuda_rules_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CPU")
        with unchecked("the CUDA kernel of cuda_rules_test::twice") as warned:
            results = [torch.ops.cuda_rules_test.twice(ones(1)).item() for _ in range(3)]
        assert (results, len(warned)) == ([2, 2, 2], 1)
        library.impl("twice", lambda x: x + x, "CUDA")
        assert torch.ops.cuda_rules_test.twice(ones(1)).item() == 2


@on_simcuda
def test_kernels_that_only_a_gpu_could_judge_are_reported(world):
    x = ones(1, 1, 4, 9, dtype=torch.half)[..., :8]
    with unchecked("attention on a query"):
        F.scaled_dot_product_attention(x, x, x)
