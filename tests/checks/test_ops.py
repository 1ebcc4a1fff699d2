"""``check_op`` passes right ops, catches wrong ones, and keeps refusals apart from both."""

import dataclasses
import types

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn import functional

import harness
from harness import strategies as hs

pytestmark = pytest.mark.ranks(2, device="cpu")


def leaf(*shape, dtype=None):
    return torch.randn(*shape, dtype=dtype).requires_grad_()


def on_shards(function, placements=None, shape=None):
    """An op that works on local tensors, and says what the result is."""

    def op(x):
        if not isinstance(x, DTensor):
            return function(x)
        size = x.shape if shape is None else shape
        stride = torch.empty(size, device="meta").stride()
        local = function(x.to_local())
        return DTensor.from_local(
            local, x.device_mesh, placements or x.placements, shape=size, stride=stride
        )

    return op


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_matmul_in_every_combination_with_uneven_and_empty_shards(world, dtype):
    report = harness.check_op(world, torch.matmul, leaf(4, 2, dtype=dtype), leaf(2, 5, dtype=dtype))
    assert len(report.agreed) == 16 and not report.unsupported


@pytest.mark.ranks(4, device="cpu")
def test_a_2d_mesh_several_outputs_and_plain_arguments(world):
    def op(x, power):
        return {"soft": x.softmax(0), "total": (x**power).sum(), "rows": x.shape[0]}

    report = harness.check_op(world, op, leaf(3, 5), 2, mesh=world.mesh(2, 2))
    assert len(report.agreed) == 16
    assert ((Partial(), Shard(1)), None) in report.agreed


@pytest.mark.ranks(3, device="cpu")
@given(x=hs.tensors(hs.shapes(min_side=1), exact=False), data=st.data())
def test_sums_that_cancel_are_no_false_alarm(world, x, data):
    placements = [data.draw(hs.placements(x.ndim, partial=True))]
    harness.check_op(world, torch.sum, (x - x.mean()) * 1000, placements=placements)


@pytest.mark.parametrize("op", ["avg", "min", "max"])
def test_other_partial_ops(world, op):
    harness.check_op(world, torch.sin, torch.randn(5), placements=[[Partial(op)]])
    with pytest.raises(AssertionError, match="elements differ"):
        harness.check_op(
            world, on_shards(lambda x: -x.exp()), torch.randn(9), placements=[[Partial(op)]]
        )


def test_a_nonlinear_op_on_partial_values_is_the_only_wrong_one(world):
    with pytest.raises(AssertionError) as caught:
        harness.check_op(world, on_shards(torch.relu), torch.tensor([1.0, -2.0, 3.0]))
    assert "placements=[[Partial(sum)]]:\n  output: 3 of 3 elements differ" in str(caught.value)
    assert str(caught.value).endswith("1 wrong, 2 agreed, 0 unsupported")


WRONG = {
    "a sum left as a replica": (
        on_shards(torch.sum, [Replicate()], torch.Size([])),
        "replicas disagree",
    ),
    "a shard that is not its claim": (
        on_shards(torch.clone, [Shard(1)]),
        r"rank 0 holds a shard of shape \(2, 4\), but its placement claims \(3, 2\)",
    ),
    "the global shape": (on_shards(torch.clone, shape=torch.Size([4, 4])), "claims"),
    "the dtype": (
        lambda x: x.double() if isinstance(x, DTensor) else x + 0,
        "its dtype is torch.float64",
    ),
    "one percent": (lambda x: x * (1.01 if isinstance(x, DTensor) else 1), "exactly 1.01 times"),
    "a local result": (
        lambda x: x.to_local() if isinstance(x, DTensor) else x + 0,
        "but rank 1 as",
    ),
    "the last shard": (on_shards(lambda x: x * (len(x) > 1)), r"only the last shard \(rank 1\)"),
    "a step at whole numbers": (
        lambda x: (x * 0 + 2).floor() + x * 0 - int(isinstance(x, DTensor)),
        "exactly 1/world size",
    ),
    "a cut graph": (
        lambda x: x.detach() if isinstance(x, DTensor) else x + 0,
        "gradient of input 0: missing",
    ),
}


@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_op(world, mistake):
    op, message = WRONG[mistake]
    x = torch.randn(3, 4).requires_grad_("graph" in mistake)
    with pytest.raises(AssertionError, match=message):
        harness.check_op(world, op, x, placements=[[Shard(0)]])


def test_a_gradient_that_is_not_reduced(world):
    def scale(rows, weight, grad_placements):
        local = rows.to_local() * weight.to_local(grad_placements=grad_placements)
        return DTensor.from_local(local, rows.device_mesh, [Shard(0)])

    options = {"placements": [[Shard(0)], [Replicate()]], "reference": lambda a, b, _: a * b}
    harness.check_op(world, scale, leaf(4, 3), leaf(3), [Partial()], **options)
    with pytest.raises(AssertionError, match=r"gradient of input 1: replicas disagree"):
        harness.check_op(world, scale, leaf(4, 3), leaf(3), [Replicate()], **options)


@pytest.mark.ranks(2, device="simcuda")
def test_a_result_on_the_wrong_device(world):
    def op(x):
        return x.full_tensor().to("cuda:0") if isinstance(x, DTensor) else x + 0

    with pytest.raises(AssertionError, match="rank 1 has it on cuda:0, expected cuda:1"):
        harness.check_op(world, op, torch.ones(2))


@pytest.mark.xfail(torch.__version__ >= "2.14", reason="fixed", raises=pytest.fail.Exception)
def test_weighted_nll_loss_averages_the_shards_means(world):
    scores, targets = torch.tensor([[-1.0, -9], [-9, -5]]), torch.tensor([0, 1])
    inputs = scores, targets, torch.tensor([1.0, 3])
    placements = [[Shard(0)], [Shard(0)], [Replicate()]]

    def fixed(scores, targets, weight):
        total = functional.nll_loss(scores, targets, weight, reduction="sum")
        return total / functional.nll_loss(
            -torch.ones_like(scores), targets, weight, reduction="sum"
        )

    harness.check_op(world, fixed, *inputs, placements=placements)
    with pytest.raises(AssertionError, match="it is 3, expected 4"):
        harness.check_op(world, functional.nll_loss, *inputs, placements=placements)


def test_a_refusal_is_unsupported_and_nothing_but_refusals_fails(world, capsys):
    report = harness.check_op(world, lambda x: x.view(-1), torch.randn(3, 3))
    assert ((Replicate(),),) in report.agreed
    assert "unevenly sharded" in report.unsupported[(Shard(0),),].lower()
    assert ("unsupported, placements=[[Shard(dim=0)]]" in capsys.readouterr().out) == (
        not world.rank
    )
    with pytest.raises(AssertionError, match="compared nothing, since every placement was refused"):
        harness.check_op(world, lambda x: x.view(-1), torch.randn(3, 3), placements=[[Shard(0)]])


def test_an_error_of_the_op_is_no_refusal(world):
    with pytest.raises(RuntimeError, match="invalid for input of size") as caught:
        harness.check_op(world, on_shards(lambda x: x.view(4)), torch.ones(4))
    assert "placements=[[Shard(dim=0)]]" in caught.value.__notes__[0]


def test_misuse(world):
    x = torch.ones(2)
    with pytest.raises(ValueError, match="one list for each of the 1 inputs"):
        harness.check_op(world, torch.abs, x, placements=[Shard(0)])
    with pytest.raises(ValueError, match=r"does not suit a tensor of shape \(2,\)"):
        harness.check_op(world, torch.abs, x, placements=[[Shard(1)]])
    with pytest.raises(TypeError, match="each as an argument of its own"):
        harness.check_op(world, torch.cat, [x, x])
    with pytest.raises(AssertionError, match="nothing to compare"):
        harness.check_op(world, lambda x: None, x)
    with pytest.raises(TypeError, match="takes the world fixture first"):
        harness.check_op(torch.abs, x)


def autocast_matmul(x, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        return (x @ y).float()


NOISY = {
    "long sums": (torch.mm, (16, 2048), 1),
    "softmax": (lambda x, y: (x @ y).softmax(-1), (4, 64), 1),
    "cast inside": (lambda x, y: (x @ y).softmax(-1, dtype=torch.float32), (4, 64), 1),
    "autocast": (autocast_matmul, (4, 16), 1),
    "subnormals": (lambda x, y: x.half() @ y.half(), (4, 16), 1e-3),
}


@pytest.mark.parametrize("case", NOISY)
def test_rounding_is_no_false_alarm(world, case):
    op, (rows, inner), size = NOISY[case]
    for _ in range(5):
        x, y = (torch.randn(rows, inner) * size).requires_grad_(), torch.randn(inner, 8) * size
        harness.check_op(world, op, x, y, placements=[[Shard(1)], [Shard(0)]])


@pytest.mark.parametrize(("dtype", "fill"), [(torch.float32, -1e9), (torch.float16, -1e4)])
def test_a_mask_does_not_hide_its_neighbours(world, dtype, fill):
    def op(x, mask):
        return (x * (1.1 if isinstance(x, DTensor) else 1)).masked_fill(mask, fill)

    x, mask = torch.randn(4, 4, dtype=dtype), torch.ones(4, 4).triu().bool()
    with pytest.raises(AssertionError, match=r"output: .* elements differ"):
        harness.check_op(world, op, x, mask, placements=[[Shard(1)]] * 2)


def test_what_an_op_does_to_its_inputs_counts(world):
    def op(x):
        doubled = x * 2
        if isinstance(x, DTensor):
            x.to_local().zero_()
        return doubled

    harness.check_op(world, lambda x: x.mul_(2), torch.randn(3))
    with pytest.raises(AssertionError, match="input 0 afterwards: it is all zeros"):
        harness.check_op(world, op, torch.randn(3))


def off(x, factor):
    return factor if isinstance(x, DTensor) else 1


ROWS = {"placements": [[Shard(0)]]}


def test_a_reference_without_finite_values(world):
    def log(x):
        return x.log() * off(x, 2)

    with pytest.raises(AssertionError, match="all NaN, so check_op has nothing to compare"):
        harness.check_op(world, log, -torch.ones(4), **ROWS)
    with pytest.warns(harness.HarnessWarning, match=r"no finite value .* output\[1\], so"):
        harness.check_op(world, lambda x: (x + 1, log(x)), -torch.ones(4), **ROWS)
    with pytest.warns(harness.HarnessWarning, match="no finite value"):
        harness.check_op(world, log, torch.zeros(4), **ROWS)
    harness.check_op(world, torch.log, torch.tensor([-1.0, 0, 2, 3]), **ROWS)
    harness.check_op(world, torch.log, torch.ones(0), **ROWS)


BESIDE_BF16 = {
    "unused": lambda x, coarse: x,
    "cast up": lambda x, coarse: x * coarse.t().float(),
    "for another output": lambda x, coarse: (x, coarse * 3),
    "as a number": lambda x, coarse: (x.full_tensor() if off(x, 0) == 0 else x).sum().item(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("use", BESIDE_BF16)
def test_a_coarse_argument_widens_only_what_is_rounded_in_it(world, use):
    def check(factor):
        def op(x, coarse):
            return BESIDE_BF16[use](x * off(x, factor), coarse)

        inputs = torch.rand(4) + 1, torch.rand(4).bfloat16() + 1
        harness.check_op(world, op, *inputs, placements=[[Shard(0)]] * 2)

    check(1)
    with pytest.raises(AssertionError, match="output"):
        check(1.005)


@dataclasses.dataclass
class Result:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "hold",
    [Result, Plain, lambda y: types.SimpleNamespace(y=y), lambda y: {0: y}.values()],
    ids=["dataclass", "plain", "namespace", "values"],
)
def test_outputs_in_any_container(world, hold):
    def check(forward, backward):
        def op(x):
            y = x * off(x, backward) + (x * (off(x, forward) - off(x, backward))).detach()
            return hold([y, numpy.float32(2), "text"])

        harness.check_op(world, op, leaf(4), **ROWS)

    check(1, 1)
    with pytest.raises(AssertionError, match=r"output.*\[0\]: exactly world size"):
        check(2, 1)
    with pytest.raises(AssertionError, match="gradient of input 0: exactly world size"):
        check(1, 2)


def test_the_gradients_of_two_outputs_are_told_apart(world):
    def op(x, y):
        if isinstance(x, DTensor):  # the right values, and each other's gradients
            return y + (x - y).detach(), x + (y - x).detach()
        return x + 0, y + 0

    with pytest.raises(AssertionError, match="gradient of input 0"):
        harness.check_op(world, op, leaf(4), leaf(4), placements=[[Shard(0)]] * 2)


def test_the_sharded_op_cannot_rewrite_the_reference(world):
    workspace = torch.zeros(4)

    def check(factor):
        def op(x):
            return workspace.copy_(x.full_tensor() * factor if isinstance(x, DTensor) else x)

        harness.check_op(world, op, torch.randn(4), **ROWS)

    check(1)
    with pytest.raises(AssertionError, match="exactly world size"):
        check(2)


def test_the_sharded_op_cannot_read_the_references_result(world):
    def forgets_to_write(x, buffers):
        return buffers["out"] if isinstance(x, DTensor) else buffers["out"].copy_(x)

    with pytest.raises(AssertionError, match="it is all zeros"):
        harness.check_op(world, forgets_to_write, torch.ones(4), {"out": torch.zeros(4)}, **ROWS)
