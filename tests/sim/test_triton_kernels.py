"""Triton kernels compute what torch does, with no environment variable."""

import math

import pytest
import torch

import harness

triton = pytest.importorskip("triton")
tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.libdevice")

pytestmark = pytest.mark.ranks(1, device=["simcuda", "cuda"])
on_hopper = pytest.mark.ranks(1, device="simcuda", gpu_model="H100")


@triton.jit
def multiply_add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(x + at, at < count), tl.load(y + at, at < count)
    tl.store(out + at, a * b + a, at < count)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
def test_each_op_rounds_as_torchs_does(world, dtype):
    x, y = (torch.randn(2, 300) * 20).to(dtype)
    out = torch.empty_like(x, device="cuda")
    multiply_add[(3,)](x.cuda(), y.cuda(), out, 300, BLOCK=128, enable_fp_fusion=False)
    assert torch.equal(out.cpu(), x * y + x)


@triton.jit
def convert(x, out, back, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    narrow = tl.load(x + at).to(out.dtype.element_ty)
    tl.store(out + at, narrow)
    tl.store(back + at, narrow.to(tl.float32))


@pytest.mark.thorough
@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_conversions_round_to_even_and_float8_saturates(world, dtype):
    every_half = torch.arange(-(2**15), 2**15, 16).short().view(torch.float16).float()
    x = torch.cat([every_half, every_half * (1 + 2**-8)])
    out, back = torch.empty_like(x, device="cuda", dtype=dtype), torch.empty_like(x, device="cuda")
    convert[(1,)](x.cuda(), out, back, len(x), num_warps=32)
    largest = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    expected = x.clamp(-largest, largest).to(dtype).float()
    for actual in (out.cpu().float(), back.cpu()):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def recur(gain, total, next_gain, term):
    return gain * next_gain, total * next_gain + term


@triton.jit
def over_rows(x, floats, places):
    at = tl.arange(0, 4)[:, None] * 16 + tl.arange(0, 16)
    rows = tl.load(x + at)
    raised = tl.exp(rows - rows.max(1, keep_dims=True))
    tl.store(floats + at, raised / raised.sum(1, keep_dims=True))
    tl.store(floats + 64 + at, tl.cumsum(rows, 0, reverse=True))
    tl.store(floats + 128 + at, tl.associative_scan((raised, rows), 1, recur)[1])
    tl.store(floats + 192 + at, libdevice.tanh(rows) + libdevice.pow(raised, rows) + tl.erf(rows))
    tl.store(places + tl.arange(0, 4), tl.argmax(rows.floor(), 1))


def test_reductions_scans_and_libdevice(world):
    x = torch.randn(4, 16) / 2
    floats, places = torch.empty(4, 4, 16).cuda(), torch.empty(4, dtype=torch.long).cuda()
    over_rows[(1,)](x.cuda(), floats, places)
    raised, recurred = (x - x.amax(1, keepdim=True)).exp(), x.clone()
    for at in range(1, 16):
        recurred[:, at] += recurred[:, at - 1] * raised[:, at]
    expected = [x.softmax(1), x.flip(0).cumsum(0).flip(0), recurred, x.tanh() + raised**x + x.erf()]
    harness.assert_matches([*floats, places], [*expected, x.floor().argmax(1)])


@triton.jit(noinline=True)
def steps_to_one(number):
    steps = 0
    while number != 1:
        if number % 2:
            number = 3 * number + 1
        else:
            number //= 2
        steps += 1
    return steps


@triton.jit
def integers(pair, skipped):
    given, out = pair
    at = tl.program_id(0) + tl.program_id(1) * tl.num_programs(0)
    if at == skipped:
        return
    number = tl.load(given + at)
    for found in tl.static_range(1):
        tl.store(out + 4 * at + found, steps_to_one(number))
    tl.store(out + 4 * at + 1, -number // 4)
    tl.store(out + 4 * at + 2, -number % 4)
    tl.store(out + 4 * at + 3, (-number).to(tl.uint32) >> 28)


def test_control_flow_and_cs_rules_for_integers(world):
    given, out = torch.tensor([6, 27, 5, 1]).int().cuda(), torch.zeros(4, 4).int().cuda()
    integers[(2, 2)]((given, out), 2)
    assert out.tolist() == [[8, -1, -2, 15], [111, -6, -3, 15], [0, 0, 0, 0], [0, 0, -1, 15]]


@triton.jit
def tally(keys, counts, tickets, highest, weights):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    key = tl.load(keys + at)
    tl.store(tickets + at, tl.atomic_add(counts + key, 1))
    tl.atomic_max(highest + key, tl.load(weights + at), mask=tl.program_id(0) < 1)


def test_atomics_on_one_address_take_turns(world):
    keys, weights = torch.arange(64).cuda() % 5, torch.randn(64).cuda()
    counts, tickets = torch.zeros(5).int().cuda(), torch.empty(64).int().cuda()
    highest = torch.full((5,), -math.inf).cuda()
    tally[(2,)](keys, counts, tickets, highest, weights)
    assert counts.tolist() == [13, 13, 13, 13, 12]
    assert sorted(tickets[keys == 0].tolist()) == [*range(13)]
    assert highest.tolist() == [weights[key:32:5].max().item() for key in range(5)]


@triton.jit
def product(left, right, out, inner):
    total = tl.zeros((16, 16), tl.float32)
    for start in range(0, inner, 16):
        total = tl.dot(left.load([0, start]), right.load([0, start]).T, total)
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    tl.store(out + at, total, at < 9 * 16)


def multiply_through_descriptors():
    from triton.tools.tensor_descriptor import TensorDescriptor

    left, right = (torch.randint(-4, 5, (rows, 40)).bfloat16().cuda() for rows in (9, 16))
    blocks = [TensorDescriptor.from_tensor(each, [16, 16]) for each in (left, right)]
    product[(1,)](*blocks, out := torch.empty(9, 16).cuda(), 40)
    assert torch.equal(out, left.float() @ right.float().T)


def test_a_product_of_padded_blocks(world):
    multiply_through_descriptors()


@pytest.mark.thorough
@on_hopper
def test_a_product_of_padded_blocks_with_tma(world):
    multiply_through_descriptors()


@triton.jit
def scaled_product(left, left_scales, right, right_scales, out):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)
    scales = rows * 2 + tl.arange(0, 2)
    a, b = (
        tl.load(left + rows * 32 + columns),
        tl.load(right + tl.arange(0, 64)[:, None] * 32 + columns),
    )
    total = tl.dot_scaled(
        a, tl.load(left_scales + scales), "e2m1", b, tl.load(right_scales + scales), "e4m3"
    )
    tl.store(out + rows * 32 + columns, total)


@pytest.mark.thorough
@on_hopper
def test_a_product_in_microscaling_formats(world):
    codes, right = torch.randint(16, (32, 64)), torch.randint(-4, 5, (64, 32)).float()
    exponents = torch.randint(-1, 2, (2, 32, 2))
    left = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - codes // 8 * 2)
    scales, stored = 2.0 ** exponents.repeat_interleave(32, -1), (exponents + 127).byte().cuda()
    packed, out = (codes[:, ::2] + 16 * codes[:, 1::2]).byte().cuda(), torch.empty(32, 32).cuda()
    scaled_product[(1,)](packed, stored[0], right.to(torch.float8_e4m3fn).cuda(), stored[1], out)
    assert torch.equal(out.cpu(), (left * scales[0]) @ (right * scales[1].T))


@triton.jit
def double_each(table):
    at = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4)
    tl.store(at, 2 * tl.load(at))


def test_a_table_of_pointers(world):
    tensors = [torch.full((4,), float(each), device="cuda") for each in (1, 2)]
    double_each[(2,)](torch.tensor([each.data_ptr() for each in tensors], device="cuda"))
    assert [each.tolist() for each in tensors] == [[2] * 4, [4] * 4]


@pytest.mark.thorough
def test_a_kernel_in_a_compiled_function(world):
    def function(x):
        multiply_add[(1,)](x, x + 1, out := torch.empty_like(x), 4, BLOCK=4)
        return out - 1

    x = torch.arange(4.0, device="cuda")
    assert torch.compile(function, fullgraph=True)(x).tolist() == [-1, 2, 7, 14]
