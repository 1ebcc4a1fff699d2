"""Seeded training bugs. Each is caught at the right place, and its fixed twin passes."""

import functools

import models
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import parallel

import harness

pytestmark = pytest.mark.ranks(2)

WHOLE = {"split_batch": False}
BUGS = {}


def bug(step, phase, name, telltale):
    """The function takes ``buggy``, and returns the arguments of check_training that it changes."""

    def register(function):
        BUGS[function.__name__] = function, (step, phase, name), telltale
        return function

    return register


def placed(model, world):
    return model.to(world.device)


def by_hand(synchronize):
    """Data parallelism with ``synchronize(model)`` between backward and the optimizer."""

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        synchronize(model)
        optimizer.step()
        return loss

    return {"parallelize": placed, "step": step, "reference_step": models.plain_step}


def average(parameters, divisor=None):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= divisor or dist.get_world_size()


@bug(1, "gradient", "2.bias", "exactly world size (2) times the reference")
def gradients_summed_and_not_averaged(buggy):
    return by_hand(lambda model: average(model.parameters(), buggy and 1))


@bug(1, "gradient", "2.bias", "exactly 1/world size (2) times the reference")
def gradients_averaged_twice(buggy):
    return by_hand(lambda model: average(model.parameters(), buggy and 4))


@bug(1, "gradient", "2.bias", "exactly world size (2) times the reference")
def summed_in_bf16(buggy):
    in_bf16 = {"build": lambda: models.mlp().bfloat16(), "batch": models.rows().bfloat16()}
    return {**gradients_summed_and_not_averaged(buggy), **in_bf16}


@bug(1, "gradient", "0.weight", "replicas disagree")
def one_parameter_never_synchronized(buggy):
    return by_hand(lambda model: average(list(model.parameters())[buggy:]))


@bug(1, "gradient", "0.bias", "exactly 1.01 times the reference")
def off_by_one_percent_under_adam(buggy):
    def parallelize(model, world):
        model.to(world.device)[0].bias.register_hook(lambda g: g * (1.01 if buggy else 1))
        return models.ddp(model, world)

    return {"parallelize": parallelize, "optimizer": models.adam}


@bug(1, "gradient", "2.weight", "only the last shard (rank 1)")
def last_shard_loses_its_gradient(buggy):
    def parallelize(model, world):
        def spoil(weight):
            weight.grad.to_local().mul_(0 if buggy and world.rank else 1)

        models.fsdp2(model, world)[2].weight.register_post_accumulate_grad_hook(spoil)
        return model

    return {"parallelize": parallelize}


@bug(2, "gradient", "2.bias", "elements differ")
def gradients_never_zeroed(buggy):
    def step(model, optimizer, batch):
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        if not buggy:
            optimizer.zero_grad()
        return loss

    return {"step": step, "reference_step": models.plain_step}


@bug(1, "gradient", "2.bias", "replicas disagree")
def last_micro_batch_under_no_sync(buggy):
    def step(model, optimizer, batch):
        optimizer.zero_grad()
        first, last = batch.chunk(2)
        with model.no_sync():
            (model(first).square().mean() / 2).backward()
            if buggy:
                (model(last).square().mean() / 2).backward()
        if not buggy:
            (model(last).square().mean() / 2).backward()
        optimizer.step()

    return {"step": step}


@bug(1, "gradient", "2.bias", "times the reference")
def clipping_averages_the_norms_of_shards(buggy):
    def clip(norm_of):
        def step(model, optimizer, batch):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            gradients = [getattr(p.grad, "_local_tensor", p.grad) for p in model.parameters()]
            norm = norm_of(torch.cat([each.flatten() for each in gradients]).norm())
            torch._foreach_mul_(gradients, min(1, 0.01 / norm.item()))
            optimizer.step()

        return step

    def across_ranks(local):
        dist.all_reduce(total := local / dist.get_world_size() if buggy else local.square())
        return total if buggy else total.sqrt()

    return {"parallelize": models.fsdp2, "step": clip(across_ranks), "reference_step": clip(abs)}


@bug(1, "optimizer state", "optimizer.step()", "called it 2 times, expected 1")
def state_dict_of_a_fresh_adamw_takes_a_step(buggy):
    def step(model, optimizer, batch):
        if buggy or optimizer.state:
            get_optimizer_state_dict(model, optimizer)
        return models.plain_step(model, optimizer, batch)

    return {"optimizer": models.adam, "step": step, "reference_step": models.plain_step}


@bug(1, "parameter", "0.weight", "elements differ")
def learning_rate_off_by_one_percent(buggy):
    def adam(rate):
        return functools.partial(torch.optim.Adam, lr=rate)

    return {"optimizer": adam(1.01e-3 if buggy else 1e-3), "reference_optimizer": adam(1e-3)}


@bug(1, "parameter", "2.bias", "it has not changed since the step before")
def optimizer_misses_a_parameter(buggy):
    sgd = functools.partial(torch.optim.SGD, lr=0.1)
    return {"optimizer": lambda params: sgd(params[: 4 - buggy]), "reference_optimizer": sgd}


@bug(1, "optimizer state", "0.weight (momentum_buffer)", "it is all zeros")
def momentum_lost_after_each_step(buggy):
    def step(model, optimizer, batch):
        models.plain_step(model, optimizer, batch)
        for state in optimizer.state.values():
            state["momentum_buffer"] *= not buggy

    sgd = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    return {"optimizer": sgd, "step": step, "reference_step": models.plain_step}


@bug(0, "parameter", "0.weight", "wrong on rank 1 only")
def weights_not_broadcast(buggy):
    def parallelize(model, world):
        if world.rank:
            model[0].reset_parameters()
        return nn.parallel.DistributedDataParallel(model.to(world.device), init_sync=not buggy)

    return {"parallelize": parallelize}


@bug(1, "gradient", "embed.weight", "elements differ")
def tied_weights_come_apart(buggy):
    def parallelize(model, world):
        if buggy:
            model.head.weight = nn.Parameter(model.head.weight.detach().clone())
        return models.fsdp2(model, world)

    return {"build": models.Tied, "parallelize": parallelize, "batch": models.tokens()}


@bug(1, "output", "output", "BatchNorm")
def batch_norm_sees_only_its_share(buggy):
    def build():
        return nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3), nn.Tanh())

    return {"build": build, "split_batch": buggy}


@bug(1, "buffer", "seen", "exactly 1/world size (2) times")
def counter_not_reduced(buggy):
    def build():
        def count(module, inputs):
            module.seen += len(inputs[0]) * module.ranks

        model = models.mlp()
        model.register_buffer("seen", torch.zeros(()))
        model.register_forward_pre_hook(count)
        model.ranks = 1
        return model

    def parallelize(model, world):
        model.ranks = 1 if buggy else world.size
        return models.ddp(model, world)

    return {"build": build, "parallelize": parallelize}


@bug(1, "loss", "loss", "by rank")
def every_rank_reads_the_same_rows(buggy):
    return {"split_batch": lambda batch, world: batch.chunk(2)[0 if buggy else world.rank]}


@bug(1, "gradient", "2.bias", "elements differ")
def uneven_shares_weighed_alike(buggy):
    return {"split_batch": lambda batch, world: batch.split([4, 8] if buggy else 6)[world.rank]}


@bug(2, "output", "output", "on rank 0")
def stale_copy_of_a_weight(buggy):
    def parallelize(model, world):
        layer, cached = model.to(world.device)[2], []

        def forward(x):
            cached.append(layer.weight.detach().clone())
            stale = layer.weight + (cached[0 if buggy else -1] - layer.weight.detach())
            return nn.functional.linear(x, stale, layer.bias)

        layer.forward = forward
        return models.ddp(model, world)

    return {"parallelize": parallelize}


@bug(1, "output", "output", "it is torch.bfloat16, expected torch.float32")
def output_cast_down_by_accident(buggy):
    def parallelize(model, world):
        model.register_forward_hook(lambda _, x, out: out.bfloat16() if buggy else out)
        return models.ddp(model, world)

    return {"parallelize": parallelize}


@bug(0, "parameter", "3.weight", "no rank holds 3.weight, 3.bias")
def a_layer_in_no_pipeline_stage(buggy):
    def parallelize(model, world):
        if buggy:
            model[3] = nn.Identity()
        return models.ddp(model, world)

    return {"build": models.deep_mlp, "parallelize": parallelize}


def hand_sharded(mistake, *expectation):
    def arguments(buggy):
        return {
            "build": models.deep_mlp,
            "parallelize": functools.partial(models.HandSharded, bug=buggy and mistake),
            "full_state": models.HandSharded.full_state,
            **WHOLE,
        }

    arguments.__name__ = mistake.replace(" ", "_")
    bug(*expectation)(arguments)


hand_sharded("every rank takes shard 0", 0, "parameter", "1.weight", "36 of 72 elements differ")
hand_sharded("bias added on every rank", 1, "output", "output", "elements differ")
hand_sharded("input gradient not summed", 1, "gradient", "0.bias", "replicas disagree")
hand_sharded("gradient summed twice", 1, "gradient", "3.weight", "exactly world size (2) times")


def check(world, **changes):
    arguments = {"build": models.mlp, "parallelize": models.ddp, "batch": models.rows(), **changes}
    return harness.check_training(world, **arguments)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("name", BUGS)
def test_the_bug_is_caught_where_it_starts(world, name):
    arguments, place, telltale = BUGS[name]
    with pytest.raises(harness.TrainingMismatch) as caught:
        check(world, **arguments(True))
    error = caught.value
    assert (error.step, error.phase, error.name) == place, error
    assert telltale in str(error)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize("name", BUGS)
def test_its_twin_passes(world, name, seeds):
    for seed in seeds:
        world.seed = seed
        assert check(world, steps=2, **BUGS[name][0](False)).compared["gradient"]


def test_the_report(world):
    def build():
        model = nn.Linear(2, 1, bias=False)
        nn.init.ones_(model.weight)
        return model

    batch = torch.tensor([[1.0, 2.0], [3.0, 0.0]])
    with pytest.raises(harness.TrainingMismatch) as caught:
        check(world, build=build, batch=batch, **gradients_summed_and_not_averaged(True))
    heading, size, telltale = str(caught.value).splitlines()
    assert (
        heading == "sharded training first differs from one process at step 1, in gradient weight:"
    )
    assert size.startswith(
        "  2 of 2 elements differ; the worst is [0, 0]: 24, expected 12 (off by 12"
    )
    assert telltale == "  exactly world size (2) times the reference"


def test_uneven_columns_into_a_rowwise_layer(world):
    """torch takes the uneven local output for an even shard."""

    def parallelize(model, world, use_local_output):
        plan = {
            "0": parallel.ColwiseParallel(use_local_output=use_local_output),
            "1": parallel.RowwiseParallel(),
        }
        return parallel.parallelize_module(model.to(world.device), world.mesh(), plan)

    def run(use_local_output):
        harness.check_training(
            world,
            lambda: nn.Sequential(nn.Linear(2, 5), nn.Linear(5, 2)),
            functools.partial(parallelize, use_local_output=use_local_output),
            torch.randn(4, 2),
            **WHOLE,
        )

    run(False)
    with pytest.raises(RuntimeError, match=r"same reduction dim|cannot be multiplied"):
        run(True)


@pytest.mark.ranks(2, device="simcuda")
def test_devices_are_checked(world):
    def on_the_first_device(model, world):
        return model.to("cuda:0")

    with pytest.raises(AssertionError, match=r"rank 1: parameter 0\.weight is on cuda:0, expected"):
        check(world, parallelize=on_the_first_device)

    def state_on_the_cpu(model, optimizer, batch):
        models.plain_step(model, optimizer, batch)
        for state in optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].cpu()

    options = {"optimizer": models.adam, "step": state_on_the_cpu, "steps": 1}
    with pytest.raises(AssertionError, match=r"in step 1(.|\n)*0.weight \(exp_avg\) is on cpu"):
        check(world, **options)
    check(world, offloaded=True, **options)


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_hybrid_sharding_over_groups_of_one_never_reduces(world):
    def parallelize(model, world):
        groups = world.mesh(2, 1).get_group(1), world.group()
        hybrid = torch.distributed.fsdp.ShardingStrategy.HYBRID_SHARD
        return models.fsdp1(model, world, process_group=groups, sharding_strategy=hybrid)

    with pytest.raises(harness.TrainingMismatch, match="replicas disagree"):
        check(world, parallelize=parallelize)
    check(world, parallelize=harness.strategies.FsdpConfig("HYBRID_SHARD").wrap)


def test_dropout_is_named(world):
    with pytest.raises(harness.TrainingMismatch, match="turn dropout off"):
        check(world, build=lambda: models.mlp().append(nn.Dropout()))


@pytest.mark.ranks(2, device="cpu")
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"build": models.mlp()}, TypeError, "a function that makes the model"),
        ({"build": lambda: models.mlp().to("meta")}, ValueError, "real weights"),
        ({"parallelize": lambda model: model}, TypeError, r"function of \(model, world\)"),
        ({"parallelize": lambda model, world: None}, TypeError, "must return the model"),
        ({"batch": torch.ones(5, 6)}, ValueError, r"evenly over 2 ranks.*\[5\] rows"),
        ({"batch": torch.full((2, 6), 1e30)}, AssertionError, "not finite"),
        ({"steps": 0}, ValueError, "from 1 up"),
        ({"loss": lambda output: output}, TypeError, "one value"),
        ({"loss": lambda output: output.sum() * 0}, AssertionError, "nothing to compare"),
        ({"step": lambda model, optimizer, batch: None}, AssertionError, "nothing to compare"),
        (
            {**gradients_summed_and_not_averaged(True), "reference_step": None},
            harness.HarnessError,
            "all_reduce was called while.*reference_step=",
        ),
        (
            {"build": models.deep_mlp, "parallelize": models.HandSharded, **WHOLE},
            harness.TrainingMismatch,
            "map them with full_state=",
        ),
    ],
)
def test_a_check_that_cannot_work_says_why(world, changes, error, message):
    with pytest.raises(error, match=message):
        check(world, **changes)
