"""The equivalents of Apex's kernels, of which DeepSpeed's FusedAdam uses one."""

import importlib

import pytest
import torch
import torch.nn.functional as F

from harness.sim.kernels.packages import apex_norms, multi_tensor

pytestmark = pytest.mark.ranks(1, device="simcuda")
OFFERED = "harness.sim.kernels.packages.offered.apex.apex"
SETTINGS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}


@pytest.fixture
def apex(world):
    return importlib.import_module(OFFERED)


def parameter(*shape, dtype=torch.float32):
    made = torch.nn.Parameter(torch.randn(*shape, dtype=dtype, device="cuda"))
    made.grad = torch.randn_like(made)
    return made


def flag(value=0):
    return torch.tensor([value], dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("reference", [torch.optim.Adam, torch.optim.AdamW])
def test_it_steps_as_torch_does(apex, reference):
    ours = [parameter(3, 5), parameter(7)]
    theirs = [torch.nn.Parameter(each.detach().cpu()) for each in ours]
    fused = apex.optimizers.FusedAdam(ours, adam_w_mode=reference is torch.optim.AdamW, **SETTINGS)
    plain = reference(theirs, **SETTINGS)
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.cpu()
        fused.step()
        plain.step()
    torch.testing.assert_close(ours, theirs, check_device=False)
    assert fused.state_dict()["param_groups"][0]["step"] == 3


@pytest.mark.parametrize("size", [256, 2**30], ids=["computed", "skipped"])
@pytest.mark.ranks(1, device="simcuda", shapes_only=True)
def test_a_step_takes_no_memory_beside_its_state(apex, size):
    weights = parameter(size, dtype=torch.bfloat16)
    fused = apex.optimizers.FusedAdam([weights, parameter(3, dtype=torch.bfloat16)])
    fused.step()
    assert fused.state[weights]["exp_avg"].dtype is torch.float32
    torch.cuda.reset_peak_memory_stats()
    fused.step()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() > 6 * weights.nbytes


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_what_cuda_would_misread_raises(apex):
    fused = apex.optimizers.FusedAdam([parameter(4, dtype=torch.bfloat16)])
    fused.step()
    fused.load_state_dict(fused.state_dict())  # which casts the moments to the weights' dtype
    with pytest.raises(RuntimeError, match=r"reads a tensor of torch.bfloat16 as torch.float32"):
        fused.step()
    (on_host := torch.nn.Parameter(torch.ones(2))).grad = torch.ones(2)
    with pytest.raises(RuntimeError, match="expected input to be on cuda"):
        apex.optimizers.FusedAdam([on_host]).step()
    with pytest.raises(NotImplementedError, match=r"FusedLAMB cannot run.*Use FusedAdam"):
        apex.optimizers.FusedLAMB([on_host])


@pytest.mark.parametrize("overflowed", [0, 1])
def test_the_capturable_step_unscales_or_skips(overflowed):
    (master := parameter(5)).grad = (grad := torch.randn(5, device="cuda").half()).float()
    lists = [[grad * 4], [master.half()], *([master * 0] for _ in range(2)), [master.clone()]]
    rate, unscale = torch.tensor([0.1, 0.25], device="cuda")
    multi_tensor.multi_tensor_adam_capturable_master(
        1, flag(overflowed), lists, rate, 0.8, 0.9, 0.01, flag(1), 1, 1, 0.3, unscale
    )
    if not overflowed:
        torch.optim.AdamW([master], **SETTINGS).step()
    expected = [grad * 4 if overflowed else grad, master.half(), master]
    torch.testing.assert_close([lists[at][0] for at in (0, 1, 4)], expected)


@pytest.mark.parametrize("last", [4.0, torch.inf])
def test_norm_and_scale_flag_an_overflow(last):
    grads = [torch.tensor(each, device="cuda") for each in ([3.0], [0.0, last])]
    flags, halves = (flag(), flag()), [torch.empty_like(x, dtype=torch.float16) for x in grads]
    total, norms = multi_tensor.multi_tensor_l2norm(1, flags[0], [grads], True)
    multi_tensor.multi_tensor_scale(1, flags[1], [grads, halves], 0.5)
    assert (total.tolist(), norms.tolist()) == ([(9 + last**2) ** 0.5], [3, last])
    assert [each.tolist() for each in halves] == [[1.5], [0, last / 2]]
    assert [each.item() for each in flags] == [last == torch.inf] * 2


def test_the_norms():
    norms = importlib.import_module(f"{OFFERED}.normalization.fused_layer_norm")
    inputs = x, weight, bias = parameter(2, 3, 8), parameter(8), parameter(8)
    fused = norms.FusedLayerNormAffineFunction.apply(*inputs, (8,), 0.1)
    results = [
        (each, *torch.autograd.grad(each, inputs, x.grad))
        for each in (fused, F.layer_norm(x, (8,), weight, bias, 0.1))
    ]
    torch.testing.assert_close(*results)
    with torch.no_grad():
        out, inverse = apex_norms.rms_forward_affine(x, (8,), weight, 0.1)
        grads = apex_norms.rms_backward_affine(x.grad, inverse, x, (8,), weight, 0.1, False)
    expected = x * (x.square().mean(2, keepdim=True) + 0.1).rsqrt() * weight
    expected_grads = torch.autograd.grad(expected, (x, weight), x.grad)
    torch.testing.assert_close((out, *grads), (expected, *expected_grads))
