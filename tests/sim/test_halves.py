"""Products, convolutions and attention of 16-bit floats: computed in float32, rounded once."""

import pytest
import torch
import torch.nn.functional as F

simulated = pytest.mark.ranks(1, device="simcuda")
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
ENDS = [5, 24]
CASES = {
    "mm": (torch.mm, (40, 300), (300, 24)),
    "linear": (F.linear, (2, 20, 300), (24, 300), (24,)),
    "baddbmm": (lambda *each: torch.baddbmm(*each, beta=0.3), (8,), (2, 9, 300), (2, 300, 8)),
    "addbmm": (torch.addbmm, (9, 8), (5, 9, 30), (5, 30, 8)),
    "conv2d": (lambda *each: F.conv2d(*each, groups=2), (2, 8, 9, 9), (6, 4, 3, 3), (6,)),
    "conv_transpose1d": (F.conv_transpose1d, (2, 8, 30), (8, 4, 5)),
    "grouped_mm": (
        lambda x, w: torch._grouped_mm(x, w.mT, torch.tensor(ENDS, device=x.device).int()),
        (24, 64),
        (2, 16, 64),
    ),
}


def with_gradients(function, inputs, dtype):
    leaves = [each.to("cuda", dtype).requires_grad_() for each in inputs]
    result = function(*leaves)
    grad = torch.arange(result.numel()).view(result.shape) % 7 - 3
    return result, *torch.autograd.grad(result, leaves, grad.to(result))


@simulated
@halves
def test_products_and_their_gradients_are_rounded_once(world, dtype):
    for name, (function, *shapes) in CASES.items():
        inputs = [torch.randn(shape).to(dtype) for shape in shapes]
        narrow, wide = (with_gradients(function, inputs, each) for each in (dtype, torch.float32))
        for at, (actual, expected) in enumerate(zip(narrow, wide, strict=True)):
            if (name, at) != ("baddbmm", 1):  # beta's product and the sum are two ops
                assert torch.equal(actual, expected.to(dtype)), (name, at)
                assert (actual.dtype, actual.stride()) == (dtype, expected.stride()), (name, at)


@simulated
@halves
def test_attention_is_rounded_once(world, dtype):
    inputs = [torch.randn(2, 2, 48, 16).to(dtype) for _ in range(3)]
    mask = torch.randn(48, 48).to("cuda", dtype)

    def attend(*each):
        return F.scaled_dot_product_attention(*each, mask.to(each[0].dtype))

    narrow, wide = (with_gradients(attend, inputs, each) for each in (dtype, torch.float32))
    for at in (0, 3):  # the other two gradients start from the rounded output, as on a GPU
        assert torch.equal(narrow[at], wide[at].to(dtype))


@simulated
def test_a_product_is_written_in_place_or_to_out(world):
    left, right, total = torch.randn(3, 64, 64, device="cuda").bfloat16()
    expected = torch.addmm(total.float(), left.float(), right.float()).bfloat16()
    for out in (left.new_empty(0), left.new_empty(64, 128)[:, ::2]):
        assert torch.addmm(total, left, right, out=out) is out
        assert torch.equal(out, expected)
    assert total.addmm_(left, right) is total
    assert torch.equal(total, expected)


@simulated
def test_the_copies_in_float32_take_none_of_the_devices_memory(world):
    x = torch.ones(256, 256, dtype=torch.bfloat16, device="cuda")
    x @ x  # for cuBLAS's workspace
    torch.cuda.reset_peak_memory_stats()
    x @ x
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == x.nbytes


@simulated
def test_what_is_refused_in_16_bits_stays_refused(world):
    x = torch.ones(12, 12, dtype=torch.bfloat16, device="cuda")
    for other in (x.half(), x.float()):
        with pytest.raises(RuntimeError, match="BFloat16"):
            x @ other
        with pytest.raises(RuntimeError, match="BFloat16"):
            torch.mm(x, x, out=other)
    with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
        torch._grouped_mm(x[None], x[None])
