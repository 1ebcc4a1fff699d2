"""Correct parallel training passes ``check_training``, in every style."""

import functools

import models
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import harness
from harness import strategies as hs
from harness.errors import ToleranceWarning

pytestmark = [
    pytest.mark.ranks(4),
    pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:FSDP2-wrapped module"),
]

WHOLE = {"split_batch": False}
HAND_SHARDED = {**WHOLE, "full_state": models.HandSharded.full_state}
BF16_POLICY = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16)


def accumulate_and_clip(model, optimizer, batch):
    optimizer.zero_grad()
    first, *rest = batch.chunk(3)
    with model.no_sync():
        outputs = [model(first)]
        (outputs[0].square().mean() / 3).backward()
    for part in rest:
        outputs.append(model(part))
        (outputs[-1].square().mean() / 3).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return torch.cat(outputs).square().mean(), torch.cat(outputs)


def under_autocast(model, optimizer, batch):
    with torch.autocast(batch.device.type, torch.bfloat16):
        return models.plain_step(lambda x: model(x).float(), optimizer, batch)


def checkpointed(model, world):
    model.block = checkpoint_wrapper(model.block)
    return models.ddp(model, world)


def zero(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # which warns as it is imported

    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)


def in_bf16(make):
    return lambda: make().bfloat16()


STYLES = {
    "ddp": (models.Tied, models.ddp, models.tokens, {}),
    "ddp, no_sync, clipping": (models.mlp, models.ddp, models.rows, {"step": accumulate_and_clip}),
    "ddp, activation checkpointing": (models.Tied, checkpointed, models.tokens, {}),
    "ddp, every other row": (
        models.mlp,
        models.ddp,
        models.rows,
        {"split_batch": lambda batch, world: batch[world.rank :: world.size]},
    ),
    "zero": (models.mlp, models.ddp, models.rows, {"optimizer": zero}),
    "tensor parallel": (models.mlp, models.tensor_parallel, models.rows, WHOLE),
    "sequence parallel": (
        models.Block,
        models.sequence_parallel,
        lambda: torch.randn(2, 4, 8),
        WHOLE,
    ),
    "fsdp1": (models.Tied, models.fsdp1, models.tokens, {}),
    "fsdp2": (models.Tied, models.fsdp2, models.tokens, {}),
    "hsdp": (models.Tied, models.hsdp, models.tokens, {}),
    "fsdp2 with tensor parallel": (
        models.mlp,
        models.fsdp2_with_tensor_parallel,
        models.rows,
        {"split_batch": models.split_over_dp},
    ),
    "hand-written": (models.deep_mlp, models.HandSharded, models.rows, HAND_SHARDED),
    "bf16 ddp": (in_bf16(models.Tied), models.ddp, models.tokens, {}),
    "bf16 tensor parallel": (
        in_bf16(models.mlp),
        models.tensor_parallel,
        in_bf16(models.rows),
        WHOLE,
    ),
    "bf16 mixed precision": (
        models.mlp,
        functools.partial(models.fsdp2, mp_policy=BF16_POLICY),
        models.rows,
        {},
    ),
    "bf16 autocast": (models.mlp, models.ddp, models.rows, {"step": under_autocast}),
    "float64": (lambda: models.Tied().double(), models.fsdp2, models.tokens, {}),
}


@pytest.mark.ranks(4, device=["simcuda", "cuda"])
@pytest.mark.parametrize("style", STYLES)
def test_every_phase_is_compared(world, style):
    build, parallelize, batch, options = STYLES[style]
    options = {"optimizer": models.adam, **options}
    report = harness.check_training(world, build, parallelize, batch(), **options)
    count = len(list(build().parameters()))
    assert report.compared["gradient"] == 3 * count
    assert report.compared["parameter"] == 4 * count
    assert report.compared["optimizer state"] == 3 * 3 * count
    assert report.compared["loss"] == 3
    assert report.compared.get("output") == (None if "autocast" in style else 3 * world.size)
    assert (report.precision is torch.bfloat16) == ("bf16" in style)


@pytest.mark.ranks(4, device="cpu")
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.thorough
def test_no_false_alarm_whatever_the_seed(world, style, seeds):
    build, parallelize, batch, options = STYLES[style]
    for seed in seeds:
        world.seed = seed
        optimizer = models.adam if seed % 2 else None
        harness.check_training(
            world, build, parallelize, batch(), **{"optimizer": optimizer, "steps": 2, **options}
        )


@pytest.mark.ranks(2)
def test_pipeline_stages(world):
    report = harness.check_training(
        world,
        models.deep_mlp,
        models.pipeline_stage,
        models.rows(),
        optimizer=models.adam,
        step=models.pipeline_step,
        reference_step=models.plain_step,
        split_batch=False,
    )
    assert report.compared["gradient"] == 3 * 6


@pytest.mark.filterwarnings("ignore:.*(NO_SHARD|mixed precision)")
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
@pytest.mark.thorough
def test_fsdp1_in_any_configuration(world, data):
    config = data.draw(hs.fsdp_configs(device=world.device.type))
    harness.check_training(
        world, models.Tied, config.wrap, models.tokens(), optimizer=models.adam, steps=2
    )


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_fsdp2_with_offloading(world):
    offloaded = functools.partial(models.fsdp2, offload_policy=fsdp.CPUOffloadPolicy())
    harness.check_training(world, models.Tied, offloaded, models.tokens(), optimizer=models.adam)


class Scaled(nn.Linear):
    """bfloat16 makes its constant 0.36% larger, and the gradient has that to the sixth power."""

    def __init__(self, holder):
        super().__init__(6, 16, bias=False)
        constant = torch.full((16,), 1.0042)
        if holder == "buffer":
            self.register_buffer("constant", constant)
        else:
            self.constant = nn.Parameter(constant)

    def forward(self, x):
        return super().forward(x) * self.constant.to(x.dtype) ** 3


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("holder", ["buffer", "parameter"])
def test_a_constant_that_rounds_up_is_no_wrong_scale(world, holder):
    def check(factor):
        def parallelize(model, world):
            def scale_gradient(module, inputs, output):
                output.register_hook(lambda gradient: gradient * factor)

            policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
            models.fsdp2(model, world, mp_policy=policy).register_forward_hook(scale_gradient)
            return model

        return harness.check_training(world, lambda: Scaled(holder), parallelize, rows, steps=1)

    rows = models.rows()
    sharpness = check(1).sharpness
    assert sharpness < 0.05
    for factor in (1 - sharpness, 1 + sharpness):
        with pytest.raises(harness.TrainingMismatch, match="in gradient"):
            check(factor)


@pytest.mark.ranks(2, device="cpu")
def test_a_precision_that_only_the_user_knows_of(world):
    def compressed(model, world):
        def hook(state, bucket):
            bucket.buffer().copy_(bucket.buffer().bfloat16())
            return allreduce_hook(state, bucket)

        model = models.ddp(model, world)
        model.register_comm_hook(None, hook)
        return model

    harness.check_training(world, models.mlp, compressed, models.rows(), precision=torch.bfloat16)
    with pytest.raises(harness.TrainingMismatch, match="gradient"):
        harness.check_training(world, models.mlp, compressed, models.rows())


@pytest.mark.ranks(2)
def test_keyword_batches_labels_sparse_gradients_and_frozen_weights(world):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(11, 4, sparse=sparse), nn.Linear(4, 11)
            self.head.bias.requires_grad_(False)

        def forward(self, tokens, labels):
            logits = self.head(self.embed(tokens)).flatten(0, 1)
            return {"loss": nn.functional.cross_entropy(logits, labels.flatten()), "logits": logits}

    sparse = world.device.type == "cpu"  # NCCL reduces only dense tensors
    batch = {"tokens": models.tokens(), "labels": models.tokens()}
    report = harness.check_training(
        world, Classifier, models.ddp, batch, loss=lambda out: out["loss"]
    )
    assert report.compared["output"] == 3 * world.size


class Summary(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)), y.mean(0)


class Renamed(nn.Module):
    def __init__(self, model, world):
        super().__init__()
        self.inner = model.to(world.device)

    def forward(self, x):
        return self.inner(x)


def with_closure(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        return loss

    return optimizer.step(closure)


def zero_in_groups(parameters):
    return zero([{"params": parameters[:2], "lr": 0.1}, {"params": parameters[2:]}])


def convolutions():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    return nn.Sequential(*layers)


EVERYDAY = {
    "images": (convolutions, models.ddp, (8, 3, 32, 32), {}),
    "many rows": (models.mlp, models.ddp, (4096, 6), {}),
    "a closure": (models.mlp, models.ddp, (4, 6), {"step": with_closure}),
    "zero in groups": (models.mlp, models.ddp, (4, 6), {"optimizer": zero_in_groups}),
    "layers of an encoder": (
        models.encoder,
        hs.FsdpConfig(wrap_policy="layers").wrap,
        (4, 3, 8),
        {},
    ),
    "a summary": (lambda: Summary(8, 8), models.ddp, (8, 8), {"loss": lambda y: y[0].mean()}),
    "renamed buffers": (
        lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 2)),
        Renamed,
        (4, 6),
        {**WHOLE, "full_state": lambda model: model.inner.state_dict()},
    ),
}


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("case", EVERYDAY)
def test_everyday_models(world, case):
    build, parallelize, shape, options = EVERYDAY[case]
    report = harness.check_training(world, build, parallelize, torch.rand(shape), **options)
    assert report.compared["gradient"] and not report.unchecked_gradients


@pytest.mark.ranks(2, device="cpu")
def test_gradients_that_the_loss_drowns_in_noise(world):
    def check(factor, **options):
        def parallelize(model, world):
            model.linear1.weight.register_hook(lambda gradient: gradient * factor)
            return models.ddp(model, world)

        batch = torch.randn(4, 3, 8).bfloat16()
        return harness.check_training(world, in_bf16(models.encoder), parallelize, batch, **options)

    assert not check(1).unchecked_gradients
    with pytest.raises(harness.TrainingMismatch, match=r"gradient linear1\.weight"):
        check(2)
    with pytest.warns(ToleranceWarning, match=r"linear1\.weight.* errors in them would pass"):
        check(2, loss=lambda output: output.float().square().mean())


@pytest.mark.ranks(2, device="cpu")
def test_a_reduced_loss_that_is_divided_once_too_often(world):
    def check(divisor):
        def step(model, optimizer, batch):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        def logged(*arguments):
            dist.all_reduce(loss := step(*arguments))
            return loss / divisor

        batch = models.rows()
        harness.check_training(
            world, models.mlp, models.ddp, batch, step=logged, reference_step=step
        )

    check(2)
    with pytest.raises(harness.TrainingMismatch, match="step 1, in loss"):
        check(4)


@pytest.mark.ranks(2, device="cpu")
def test_an_output_that_cannot_be_compared_is_listed(world):
    report = harness.check_training(
        world, lambda: Summary(8, 3), models.ddp, torch.rand(8, 8), loss=lambda y: y[0].mean()
    )
    assert report.uncompared == ("output[1]",)


@pytest.mark.ranks(2, device="cpu")
def test_an_optimizer_that_calls_its_base_class(world):
    class Wrapped(torch.optim.SGD):
        def step(self):
            super().step()

    if world.rank == 0:
        torch.optim.SGD([torch.ones(1)])  # from now on torch runs the hooks of both classes
    report = harness.check_training(world, models.mlp, models.ddp, models.rows(), optimizer=Wrapped)
    assert report.compared["gradient"] == 3 * len([*models.mlp().parameters()])


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_a_step_that_says_cuda(world):
    weights = torch.tensor([1.0, 2.0], device=world.device)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = model(batch.cuda())
        (loss := (output * weights).square().mean()).backward()
        optimizer.step()
        return loss, output

    batch = models.rows()
    report = harness.check_training(world, lambda: nn.Linear(6, 2), models.ddp, batch, step=step)
    assert report.precision is torch.bfloat16


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("seed", [2, 3, 12])
def test_a_long_sum_of_like_terms(world, seed):
    """With these seeds, the CPU's sum for the convolution's bias is off by up to 1e-4."""
    world.seed, generator = seed, torch.Generator().manual_seed(seed)
    images = torch.rand(8, 3, 32, 32, generator=generator)
    assert harness.check_training(world, convolutions, models.ddp, images).sharpness < 0.01


@pytest.mark.ranks(2, device="cpu")
def test_a_fused_attention_bias_under_mixed_precision(world):
    """The keys' third of its gradient is zero in theory."""

    def check(shift):
        def spoil(bias):
            bias.grad.to_local()[-1] += shift * bias.grad.to_local().abs().max()

        def parallelize(model, world):
            models.fsdp2(model, world, mp_policy=BF16_POLICY)
            model[0].self_attn.in_proj_bias.register_post_accumulate_grad_hook(spoil)
            return model

        def build():
            layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
            return nn.Sequential(layer, nn.Linear(8, 3))

        harness.check_training(world, build, parallelize, torch.randn(4, 3, 8), steps=1)

    check(0)
    with pytest.raises(harness.TrainingMismatch, match="in_proj_bias"):
        check(0.5)
