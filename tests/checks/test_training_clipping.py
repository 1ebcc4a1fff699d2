"""Clipping must not hide a wrong scale, however a step clips."""

import functools
import itertools
import math

import models
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

import harness

pytestmark = pytest.mark.ranks(2, device="cpu")


def by_hand(model, most=1):
    norm = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
    for parameter in model.parameters():
        parameter.grad = parameter.grad * min(most, 0.01 / norm)


CLIPS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.01),
    "each norm": lambda model: [clip_grad_norm_(p, 1e-3) for p in model.parameters()],
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1e-7),
    "by hand": by_hand,
}


def make_step(clip, divisor=None):
    """With a ``divisor``, it adds the ranks' gradients up and divides them by that."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        for parameter in model.parameters() if divisor else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= divisor
        clip(model)
        optimizer.step()

    return step


def check(world, clip, divisor):
    steps = {"step": make_step(clip, divisor), "reference_step": make_step(clip)}
    return harness.check_training(world, models.mlp, lambda m, _: m, models.rows(), **steps)


@pytest.mark.parametrize("clip", CLIPS)
def test_a_sum_in_place_of_the_mean(world, clip):
    report = check(world, CLIPS[clip], divisor=2)
    assert report.sharpness < 0.001 and not report.uncompared
    with pytest.raises(harness.TrainingMismatch, match=r"(?s)world size \(2\).*before clipping"):
        check(world, CLIPS[clip], divisor=1)
    with pytest.raises(harness.TrainingMismatch, match="step 1, in gradient"):
        check(world, CLIPS[clip], divisor=2 / (1 + report.sharpness))


def summing(model, world):
    model.register_forward_hook(lambda _, __, y: y * world.size - (y * (world.size - 1)).detach())
    return model


STYLES = {
    "fsdp1": (models.fsdp1, lambda model: model.clip_grad_norm_(0.01)),
    "fsdp2": (models.fsdp2, CLIPS["norm"]),
}


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("style", STYLES)
def test_sharded_gradients(world, style):
    wrap, clip = STYLES[style]
    run = functools.partial(
        harness.check_training, world, models.mlp, batch=models.rows(), step=make_step(clip)
    )
    assert run(wrap).sharpness < 0.001
    with pytest.raises(harness.TrainingMismatch, match="before clipping"):
        run(lambda model, world: wrap(summing(model, world), world))


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_mixed_precision_with_a_scaler(world, dtype):
    def step(model, optimizer, batch, scaler):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = model(batch).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        CLIPS["norm"](model)
        scaler.step(optimizer)
        scaler.update()

    options = {"batch": models.rows(), "step": step, "scaler": torch.GradScaler}
    run = functools.partial(harness.check_training, world, models.mlp, **options)
    assert run(models.ddp).sharpness < 0.2
    with pytest.raises(harness.TrainingMismatch, match="in gradient"):
        run(lambda model, world: models.ddp(summing(model, world), world))


def test_an_engine_that_clips(world):
    def run(divisor):
        def parallelize(model, world):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            step = functools.partial(make_step(by_hand, divisor), model, optimizer)
            return harness.Engine(model, step)

        step = make_step(CLIPS["norm"])
        return harness.check_training(world, models.mlp, parallelize, models.rows(), step=step)

    assert run(2).sharpness < 0.001
    with pytest.raises(harness.TrainingMismatch, match="before clipping"):
        run(1)


@pytest.mark.parametrize("tokens", [1, 3000])
def test_a_threshold_that_is_not_reached_costs_no_second_run(world, tokens):
    made = []

    def parallelize(model, world):
        made.append(model)
        return models.ddp(model, world)

    def divide_and_clip(model):
        for parameter in model.parameters():
            parameter.grad /= tokens
        clip_grad_norm_(model.parameters(), 100)

    step = make_step(divide_and_clip)
    harness.check_training(world, models.mlp, parallelize, models.rows(), step=step)
    assert len(made) == 1


def assert_claims_nothing(run):
    with pytest.warns(harness.HarnessWarning, match="common scale .* went unchecked"):
        report = run()
    assert report.sharpness == math.inf and "would have been caught" not in str(report)


def test_a_step_that_always_normalizes_claims_no_sharpness(world):
    assert_claims_nothing(lambda: check(world, lambda model: by_hand(model, math.inf), divisor=1))


def test_a_step_that_fetches_its_own_data_is_no_false_alarm(world):
    def fetching(step):
        seeds = itertools.count()

        def fetch(model, optimizer, batch):
            rows = torch.randn(4, 6, generator=torch.Generator().manual_seed(next(seeds)))
            step(model, optimizer, rows)

        return fetch

    steps = {name: fetching(make_step(by_hand)) for name in ("step", "reference_step")}
    assert_claims_nothing(
        lambda: harness.check_training(world, models.mlp, models.ddp, models.rows(), **steps)
    )


def test_a_parallelize_that_runs_only_once_is_no_false_alarm(world):
    once = iter([models.ddp])
    assert_claims_nothing(
        lambda: harness.check_training(
            world,
            models.mlp,
            lambda *both: next(once)(*both),
            models.rows(),
            step=make_step(by_hand),
        )
    )


def test_a_backward_that_cannot_be_shrunk_is_no_false_alarm(world):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward(torch.ones(()))
        by_hand(model)
        optimizer.step()

    steps = {"step": step, "reference_step": make_step(by_hand)}
    assert_claims_nothing(
        lambda: harness.check_training(world, models.mlp, models.ddp, models.rows(), **steps)
    )


def test_a_pipeline_that_clips(world):
    def step(model, optimizer, batch, factor):
        optimizer.zero_grad()
        model.schedule.step(*([] if world.rank else [batch]), target=batch)
        for parameter in model.parameters():
            parameter.grad *= factor
        CLIPS["each norm"](model)
        optimizer.step()

    def run(factor):
        return harness.check_training(
            world,
            models.deep_mlp,
            models.pipeline_stage,
            models.rows(),
            step=functools.partial(step, factor=factor),
            reference_step=make_step(CLIPS["each norm"]),
            split_batch=False,
        )

    assert run(1).sharpness < 0.001
    with pytest.raises(harness.TrainingMismatch, match="before clipping"):
        run(2)


def test_a_model_that_clips_in_its_hooks(world):
    def build():
        model = models.mlp()
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient.clamp(-1e-7, 1e-7))
        return model

    run = functools.partial(
        harness.check_training, world, build, batch=models.rows(), split_batch=False
    )
    assert run(models.ddp).sharpness < 0.001
    with pytest.raises(harness.TrainingMismatch, match="before clipping"):
        run(lambda model, world: models.ddp(summing(model, world), world))
