"""flex_attention, eager and compiled, against the textbook formula on the CPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import harness

pytestmark = [
    pytest.mark.ranks(1, device=["simcuda", "cuda"]),
    pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile"),
]
LENGTH = 256
ROWS, COLUMNS = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)


def inputs(world):
    torch.manual_seed(world.seed)
    return [torch.randn(1, heads, LENGTH, 16).cuda().requires_grad_() for heads in (2, 1, 1)]


def formula(query, key, value, visible, bias=0):
    query, key, value = (each.cpu().double() for each in (query, key, value))
    scores = (query @ key.mT / 4 + bias).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ value).float(), scores.logsumexp(-1).float()


def assert_same_with_gradients(actual, expected, leaves):
    def with_gradients(out):
        return out, torch.autograd.grad(out.square().mean(-1).sum() / 16, leaves)

    harness.assert_matches(with_gradients(actual), with_gradients(expected))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_block_mask_and_a_learned_bias(world, compiled):
    tensors = inputs(world)
    documents = (COLUMNS >= 200).cuda()
    slopes = torch.tensor([0.01, 0.03], device="cuda", requires_grad=True)
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]), 1, 1, LENGTH, LENGTH, "cuda"
    )
    attend = torch.compile(flex_attention, fullgraph=True) if compiled else flex_attention
    out, extras = attend(
        *tensors,
        score_mod=lambda score, b, h, q, k: score + slopes[h] * (k - q) / 16,
        block_mask=mask,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    visible = (ROWS >= COLUMNS) & ((ROWS >= 200) == (COLUMNS >= 200))
    expected, lse = formula(*tensors, visible, slopes.cpu().view(2, 1, 1) * (COLUMNS - ROWS) / 16)
    harness.assert_on_device(out, world.device)
    harness.assert_matches(extras.lse, lse)
    assert_same_with_gradients(out, expected, [*tensors, slopes])


def test_only_the_compiled_kernel_goes_by_the_blocks(world):
    def blocks(*rows):
        return torch.tensor([[rows]], dtype=torch.int32, device="cuda")

    # The first row of blocks is partial on the left. The second is full on the right.
    mask = BlockMask.from_kv_blocks(
        *(blocks(1, 0), blocks([0, 1], [0, 1]), blocks(0, 1), blocks([0, 1], [1, 0])),
        mask_mod=lambda b, h, q, k: q >= k,
    )
    tensors = inputs(world)
    by_blocks = torch.where(ROWS < 128, ROWS >= COLUMNS, COLUMNS >= 128)
    for attend, visible in (
        (flex_attention, ROWS >= COLUMNS),
        (torch.compile(flex_attention, fullgraph=True), by_blocks),
    ):
        out = attend(*tensors, block_mask=mask, enable_gqa=True)
        assert_same_with_gradients(out, formula(*tensors, visible)[0], tensors)


def test_autocast(world):
    tensors = [each.detach() for each in inputs(world)]
    with torch.autocast("cuda", torch.float16):
        out = flex_attention(*tensors, enable_gqa=True)
    assert out.dtype is torch.float16
    expected = formula(*(each.half() for each in tensors), torch.tensor(True))[0]
    harness.assert_matches(out.float(), expected, rtol=0, atol=2**-10)


def test_the_compiled_one_never_makes_the_host_wait(world):
    """So a CUDA graph can capture it."""
    tensors, attend = inputs(world), torch.compile(flex_attention, fullgraph=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (out := attend(*tensors, enable_gqa=True)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    harness.assert_matches(out, formula(*tensors, torch.tensor(True))[0])
