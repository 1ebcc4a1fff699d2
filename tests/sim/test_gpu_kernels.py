"""Kernels made for CUDA run if Python or the CPU can stand in, and otherwise say what to do."""

import uuid

import pytest
import torch
import torch.nn.functional as F

import harness

aten = torch.ops.aten
simulated = pytest.mark.ranks(1, device="simcuda")
anywhere = pytest.mark.ranks(1, device=["simcuda", "cuda"])


def refused(what, advice):
    pattern = rf"(?s){what} cannot run on simcuda, which has no .*{advice}.*device='cuda'.*\.py:\d+"
    return pytest.raises(NotImplementedError, match=pattern)


def gpu_only(x):
    return aten.cudnn_grid_sampler(x, x)


def scratch_library():
    return torch.library._scoped_library("gpu_kernels_test", "FRAGMENT")


@anywhere
def test_a_python_kernel_for_cuda_runs(world):
    @torch.library.custom_op("gpu_kernels_test::cube", mutates_args=(), device_types="cuda")
    def cube(x: torch.Tensor) -> torch.Tensor:
        assert x.device == world.device
        return x**3

    cube.register_autograd(
        lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = torch.tensor([1.0, 2.0], device="cuda", requires_grad=True)
    cube(x).sum().backward()
    assert (cube(x).tolist(), x.grad.tolist()) == ([1, 8], [3, 12])
    with scratch_library() as library:
        library.define("add_to_(Tensor(a!) x, *, float amount) -> ()")
        library.impl("add_to_", lambda x, amount: [x.add_(amount), None][1], "CUDA")
        torch.ops.gpu_kernels_test.add_to_(x.grad, amount=2)
    assert x.grad.tolist() == [5, 14]


@simulated
def test_an_op_with_kernels_for_both(world):
    x = torch.zeros(1, device="cuda")
    with scratch_library() as library:
        for name, for_cuda in (("plain", lambda x: x + 2), ("needs_gpu", gpu_only)):
            library.define(f"{name}(Tensor x) -> Tensor")
            library.impl(name, for_cuda, "CUDA")
            library.impl(name, lambda x: x + 1, "CPU")
        assert torch.ops.gpu_kernels_test.plain(x).item() == 2
        assert torch.ops.gpu_kernels_test.needs_gpu(x).item() == 1


@simulated
def test_an_op_that_may_have_changed_its_argument_is_not_tried_again_on_the_cpu(world):
    with scratch_library() as library:
        library.define("bump_(Tensor(a!) x) -> ()")
        library.impl("bump_", lambda x: gpu_only(x.add_(1)), "CUDA")
        library.impl("bump_", lambda x: [x.add_(1), None][1], "CPU")
        with refused("aten::cudnn_grid_sampler", "Use another op"):
            torch.ops.gpu_kernels_test.bump_(torch.zeros(1, device="cuda"))


@anywhere
def test_a_custom_op_autocasts_as_registered_for_cuda(world):
    with scratch_library() as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CUDA")
        torch.library.register_autocast("gpu_kernels_test::twice", "cuda", torch.half, lib=library)
        with torch.autocast("cuda"):
            assert torch.ops.gpu_kernels_test.twice(torch.ones(1).cuda()).dtype is torch.half


@simulated
def test_a_kernel_that_was_registered_before_the_simulator(world):
    from harness.sim.kernels import custom_ops

    name = f"early_{uuid.uuid4().hex}"  # since such a kernel stays for the life of the rank
    with scratch_library() as library:
        library.define(f"{name}(Tensor x) -> Tensor")
        torch.library.Library.impl.__wrapped__(library, name, lambda x: x + 3, "CUDA")
        custom_ops._adopt_earlier_kernels()
        assert getattr(torch.ops.gpu_kernels_test, name)(torch.ones(1).cuda()).item() == 4


@simulated
def test_ops_with_only_compiled_cuda_kernels_are_refused(world):
    x = torch.ones(1, 1, 2, 2, device="cuda")
    with refused("aten::cudnn_grid_sampler", "Use another op"):
        gpu_only(x)
    with scratch_library() as library:
        library.define("compiled(Tensor x) -> Tensor")
        library.m.impl("compiled", "CUDA", pytest.fail, False)  # past Python's registry, like C++
        with refused("gpu_kernels_test::compiled", "register_kernel"):
            torch.ops.gpu_kernels_test.compiled(x)
        torch.library.register_kernel("gpu_kernels_test::compiled", "cpu", torch.neg, lib=library)
        harness.assert_matches(torch.ops.gpu_kernels_test.compiled(x), -x)


@simulated
def test_building_cuda_sources_is_refused(tmp_path):
    from torch.utils import cpp_extension

    with refused("The CUDA extension 'from_file'", "plain torch"):
        cpp_extension.load("from_file", [str(tmp_path / "a.cu")], build_directory=str(tmp_path))
    with refused("The CUDA extension 'inline'", "plain torch"):
        cpp_extension.load_inline("inline", "", "// a kernel", build_directory=str(tmp_path))


@anywhere
def test_products_with_a_wider_result(world):
    torch.manual_seed(world.seed)
    left, right, added = torch.randn(3, 2, 4, 4).bfloat16()
    exact = left.float() @ right.float()
    left, right = left.cuda(), right.cuda()
    harness.assert_matches(torch.bmm(left, right, torch.float32), exact)
    harness.assert_matches(torch.mm(left[0], right[0], torch.float32), exact[0])
    actual = torch.addmm(added[0].cuda(), left[0], right[0], torch.float32, beta=2, alpha=3)
    harness.assert_matches(actual, 2 * added[0] + 3 * exact[0])
    with pytest.raises(RuntimeError, match="out_dtype must be"):
        torch.bmm(left, right, torch.float16)


@anywhere
def test_grouped_products(world):
    torch.manual_seed(world.seed)
    leaves = [torch.randint(-2, 3, shape).bfloat16() for shape in ((24, 16), (2, 16, 16))]
    tokens, experts = (each.requires_grad_() for each in leaves)
    ends = torch.tensor([8, 24], dtype=torch.int32)
    actual = torch._grouped_mm(tokens.cuda(), experts.cuda().mT, ends.cuda())
    expected = torch.cat([tokens[:8] @ experts[0].T, tokens[8:] @ experts[1].T])
    grad = torch.randint(-2, 3, expected.shape).bfloat16()
    harness.assert_matches(
        [actual, torch.autograd.grad(actual, leaves, grad.cuda())],
        [expected, torch.autograd.grad(expected, leaves, grad)],
    )


@pytest.mark.ranks(1, device="simcuda", gpu_model="L4")
def test_float8_products(world):
    torch.manual_seed(world.seed)
    left, right = torch.randn(2, 16, 16).to(torch.float8_e4m3fn)
    for scales in (torch.rand(2), (torch.rand(16, 1), torch.rand(1, 16))):
        arguments = [each.cuda() for each in (left, right.T, *scales)]
        expected = (left.double() * scales[0]) @ (right.T.double() * scales[1])
        harness.assert_matches(
            torch._scaled_mm(*arguments, out_dtype=torch.float), expected.float()
        )
    with pytest.raises(RuntimeError, match="row-major and column-major"):
        torch._scaled_mm(left.cuda(), right.cuda(), *arguments[2:])


@anywhere
@pytest.mark.parametrize(
    ("shape", "has_weight"), [((4,), True), ((3, 4), False), ((2, 3, 4), True)]
)
def test_rms_norm(world, shape, has_weight):
    torch.manual_seed(world.seed)
    x, weight = torch.randn(2, 3, 4, requires_grad=True), torch.randn(shape, requires_grad=True)
    leaves, grad = [x, weight][: 1 + has_weight], torch.randn(2, 3, 4)
    actual = F.rms_norm(x.cuda(), shape, weight.cuda() if has_weight else None, 0.1)
    expected = x / (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + 0.1).sqrt()
    expected = expected * weight if has_weight else expected
    harness.assert_matches(
        [actual, torch.autograd.grad(actual, leaves, grad.cuda())],
        [expected, torch.autograd.grad(expected, leaves, grad)],
    )


@anywhere
def test_fused_dropout(world):
    x = torch.ones(1000, device="cuda", requires_grad=True)
    for out, mask in (torch._fused_dropout(x, 0.8), torch.native_dropout(x, 0.2, True)):
        assert 700 < mask.sum() < 900
        harness.assert_matches([out, *torch.autograd.grad(out.sum(), x)], [mask * 1.25] * 2)


@anywhere
def test_a_freed_tensor_still_serves_as_a_template(world):
    freed = torch.ones(2, 3, device="cuda").T
    freed.untyped_storage().resize_(0)
    assert torch.zeros_like(freed).stride() == (1, 3)
    assert freed.new_ones(2).tolist() == [1, 1]
