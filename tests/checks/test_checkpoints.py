"""State that is saved comes back, on any number of ranks."""

import contextlib
import functools
import math

import models
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as state_dicts

import harness
from harness import strategies as hs
from harness.errors import ToleranceWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning",
    "ignore:FSDP2-wrapped module",
    "ignore:`_get_pg_default_device`",
    "ignore:.*NO_SHARD",
)

WHOLE = {"split_batch": False}
RESHARDING = {
    "fsdp2, 2 to 3": (models.Tied, models.fsdp2, models.tokens, 2, 3, {}),
    "fsdp2, 4 to 1": (models.Tied, models.fsdp2, models.tokens, 4, 1, {"device": "simcuda"}),
    "fsdp1, 3 to 2": (models.mlp, models.fsdp1, models.rows, 3, 2, {"device": "simcuda"}),
    "ddp, 2 to 2": (models.mlp, models.ddp, models.rows, 2, 2, {}),
    "tensor parallel, 2 to 4": (models.mlp, models.tensor_parallel, models.rows, 2, 4, WHOLE),
    "both, 4 to 2": (
        models.mlp,
        models.fsdp2_with_tensor_parallel,
        models.rows,
        4,
        2,
        {"split_batch": models.split_over_dp},
    ),
}


@pytest.mark.parametrize(
    "case",
    [c if "3" in c else pytest.param(c, marks=pytest.mark.thorough) for c in RESHARDING],
)
def test_resharding(case, tmp_path):
    build, parallelize, batch, before, after, options = RESHARDING[case]
    report = harness.check_checkpoint(
        build,
        parallelize,
        batch(),
        world_size=before,
        load_world_size=after,
        optimizer=models.adam,
        folder=tmp_path,
        **options,
    )
    assert report.compared["loss"] == 4
    assert not list(tmp_path.iterdir())


def transfer(bug):
    def state(model, optimizer):
        weights, moments = state_dicts.get_state_dict(model, optimizer)
        if bug == "buffers left out":
            weights = {name: value for name, value in weights.items() if "running" not in name}
        if bug == "shards saved as replicas":
            weights = {name: getattr(v, "_local_tensor", v) for name, v in weights.items()}
        return {"model": weights, "optimizer": moments}

    def save(model, optimizer, path):
        dcp.save(state(model, optimizer), checkpoint_id=path)

    def load(model, optimizer, path):
        loaded = state(model, optimizer)
        dcp.load(loaded, checkpoint_id=path)  # in place, for the model
        if bug == "learning rate scaled again":
            loaded["optimizer"]["param_groups"][0]["lr"] *= 2
        if bug == "step count lost":
            for each in loaded["optimizer"]["state"].values():
                each["step"].zero_()
        state_dicts.set_optimizer_state_dict(model, optimizer, loaded["optimizer"])

    return {"save": save, "load": load}


def with_statistics():
    return nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh())


check = functools.partial(
    harness.check_checkpoint,
    with_statistics,
    models.fsdp2,
    world_size=2,
    load_world_size=2,
    optimizer=models.adam,
    **WHOLE,
)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("buffers left out", "did not restore buffer 1.running_mean"),
        ("shards saved as replicas", r"did not restore parameter 0.weight(.|\n)*only the"),
        ("step count lost", r"did not restore optimizer state 0.weight \(step\)"),
        ("learning rate scaled again", r"0\.weight \(lr\)(.|\n)*it is 0\.02, and was 0\.01"),
    ],
)
def test_a_broken_checkpoint(bug, message):
    with pytest.raises(harness.TrainingMismatch, match=message):
        check(models.rows(), **transfer(bug))


def test_a_checkpoint_that_leaves_out_what_never_changes():
    def run(persistent):
        def build():
            model = nn.Linear(6, 2)
            model.register_buffer("projection", torch.randn(3), persistent=persistent)
            return model

        harness.check_checkpoint(build, models.ddp, models.rows(), world_size=2, load_world_size=2)

    run(persistent=True)
    with pytest.raises(harness.TrainingMismatch, match="did not restore buffer projection"):
        run(persistent=False)


def test_its_twin():
    assert check(models.rows(), **transfer(None)).compared["buffer"]


def test_saving_a_fresh_adamw_disturbs_the_run():
    with pytest.raises(harness.TrainingMismatch, match=r"saved a checkpoint and went on.*step 1"):
        check(models.rows(), save_after=0)


def test_an_unused_layer_and_a_resumed_run_that_goes_astray():
    class Spare(nn.Linear):
        def __init__(self):
            super().__init__(6, 2)
            self.unused, self.calls = nn.Linear(1, 1), 0

        def forward(self, x):
            self.calls += counts
            return super().forward(x) * (1 + self.calls)

    def run():
        wrap = functools.partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
        options = {"world_size": 2, "load_world_size": 2, "optimizer": models.adam}
        harness.check_checkpoint(Spare, lambda model, _: wrap(model), models.rows(), **options)

    counts = False
    run()
    counts = True
    with pytest.raises(harness.TrainingMismatch, match=r"resumed after step 2 .*step 3, in output"):
        run()


@pytest.mark.ranks(2, device="cpu")
def test_torch_mixes_up_the_moments_of_original_parameters_on_the_cpu(world):
    wrap = hs.FsdpConfig(use_orig_params=True).wrap
    with pytest.raises(harness.TrainingMismatch, match=r"\(exp_avg\)") as caught:
        harness.check_state_dict(
            world, models.mlp, wrap, models.rows(), full(False), optimizer=models.adam
        )
    assert "Try device='simcuda'" in caught.value.__notes__[-1]


def check_encoder(check, wrap, factor, **options):
    """Behind its LayerNorm, the mean square leaves linear1 a gradient that is all noise."""

    def parallelize(model, world):
        model.linear1.register_full_backward_pre_hook(lambda _, grads: (grads[0] * factor,))
        return wrap(model, world)

    batch = torch.randn(4, 3, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    return check(lambda: models.encoder().bfloat16(), parallelize, batch, **options)


def assert_noisy_gradients_are_checked(check):
    assert not check(1).unchecked_gradients
    with pytest.raises(harness.TrainingMismatch, match=r"moves more weights, .* in gradient"):
        check(2)
    with pytest.warns(
        ToleranceWarning, match=r"linear1\.weight.* errors in them would pass"
    ) as seen:
        assert (
            "linear1.weight"
            in check(2, loss=lambda y: y.float().square().mean()).unchecked_gradients
        )
    assert [each.filename for each in seen if each.category is ToleranceWarning] == [__file__]


def test_a_checkpoint_check_minds_noisy_gradients():
    check = functools.partial(harness.check_checkpoint, world_size=2, load_world_size=2, steps=2)
    assert_noisy_gradients_are_checked(functools.partial(check_encoder, check, models.ddp))


@pytest.mark.ranks(2, device="simcuda")
def test_a_state_dict_check_minds_noisy_gradients(world):
    def check(*arguments, **options):
        return harness.check_state_dict(world, *arguments, full(), **options)

    scaled = functools.partial(check_encoder, check, models.fsdp1)
    assert_noisy_gradients_are_checked(scaled)
    with pytest.raises(TypeError, match="unknown option 'steps'"):
        scaled(1, steps=2)


def test_misuse():
    with pytest.raises(ValueError, match="from 0 to 3"):
        check(models.rows(), save_after=4)
    with pytest.raises(TypeError, match="both or neither"):
        check(models.rows(), save=print)
    with pytest.raises(TypeError, match="unknown option 'devise'"):
        check(models.rows(), devise="simcuda")
    with pytest.raises(harness.HarnessError, match="Remove the ranks marker"):
        harness.run(lambda world: check(models.rows()))


@pytest.mark.ranks(2, device=["simcuda", "cuda"])
@settings(max_examples=settings().max_examples * 2 // 5)
@given(
    state=hs.state_dict_settings(),
    original=st.booleans(),
    policy=st.sampled_from(["root", "layers"]),
)
def test_fsdp1_state_dicts(world, state, original, policy):
    is_local = state.state_dict_type is fsdp.StateDictType.LOCAL_STATE_DICT
    config = hs.FsdpConfig(use_orig_params=original and not is_local, wrap_policy=policy)
    # torch cannot offload a local state dict. This fails once it can.
    is_broken = is_local and state.state_dict_config.offload_to_cpu
    with (
        pytest.raises(ValueError, match="requires_grad") if is_broken else contextlib.nullcontext()
    ):
        harness.check_state_dict(
            world, models.mlp, config.wrap, models.rows(), state, optimizer=models.adam
        )


def full(offload_to_cpu=True, rank0_only=False):
    return fsdp.StateDictSettings(
        fsdp.StateDictType.FULL_STATE_DICT,
        fsdp.FullStateDictConfig(offload_to_cpu, rank0_only),
        fsdp.FullOptimStateDictConfig(),
    )


def moves_back(model, state, world):
    state["0.bias"] = state["0.bias"].to(world.device)


def fills_every_rank(model, state, world):
    state.setdefault("0.bias", torch.zeros(8))


def rounds(model, state, world):
    state["0.bias"] = state["0.bias"].half().float()


@pytest.mark.ranks(2, device="simcuda")
@pytest.mark.parametrize(
    ("hook", "state", "message"),
    [
        (moves_back, full(), r"\['0.bias'\] on cuda:0, with offload_to_cpu=True"),
        (fills_every_rank, full(rank0_only=True), "rank 1: .*though rank0_only is set"),
        (rounds, full(), "did not restore parameter 0.bias"),
    ],
)
def test_a_state_dict_that_breaks_its_promise(world, hook, state, message):
    def parallelize(model, world):
        model = models.fsdp1(model, world)
        model._register_state_dict_hook(lambda module, state, *_: hook(module, state, world))
        return model

    with pytest.raises(AssertionError, match=message):
        harness.check_state_dict(world, models.mlp, parallelize, models.rows(), state)


@pytest.mark.ranks(2, device="simcuda")
def test_settings_that_do_not_come_back(world, monkeypatch):
    @contextlib.contextmanager
    def one_way(model, *settings):
        yield fsdp.FullyShardedDataParallel.set_state_dict_type(model, *settings)

    monkeypatch.setattr(fsdp.FullyShardedDataParallel, "state_dict_type", one_way)
    with pytest.raises(AssertionError, match="the model's settings were"):
        harness.check_state_dict(world, models.mlp, models.fsdp1, models.rows(), full(True, True))


def test_a_checkpoint_with_nowhere_to_go_is_a_clear_error(monkeypatch, tmp_path):
    def check(**options):
        harness.check_checkpoint(
            models.mlp, lambda model, world: model, torch.ones(2, 6), load_world_size=1, **options
        )

    with pytest.raises(ValueError, match="folder must exist"):
        check(world_size=2, folder=tmp_path / "absent")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(harness.HarnessError, match="no usable temporary folder"):
        check(world_size=2)


def falling(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: math.cos(step / 4))


def check_loop(**options):
    return harness.check_checkpoint(
        models.mlp,
        options.pop("parallelize", models.ddp),
        batches=[models.rows() for _ in range(5)],
        optimizer=models.adam,
        scheduler=falling,
        **{"world_size": 2, "load_world_size": 2, **options},
    )


def test_batches_and_a_scheduler_resume_on_other_ranks():
    report = check_loop(parallelize=models.fsdp2, load_world_size=3)
    assert report.compared["loss"] == 5 and report.sharpness < 1e-3


def test_a_scaler_resumes_with_its_scale():
    scaler = functools.partial(torch.GradScaler, "cpu", init_scale=4.0, growth_interval=3)
    assert check_loop(scaler=scaler).compared["gradient"] == 5 * 4


def test_a_scheduler_that_your_own_load_forgets():
    def save(model, optimizer, path, scheduler):
        state = [each.state_dict() for each in (model, optimizer, scheduler)]
        torch.save(state, path / f"{torch.distributed.get_rank()}.pt")

    def load(model, optimizer, path, scheduler, count=3):
        states = torch.load(path / "0.pt")[:count]
        for each, state in zip((model, optimizer, scheduler), states, strict=False):
            each.load_state_dict(state)

    check_loop(save=save, load=load)
    with pytest.raises(harness.TrainingMismatch, match=r"scheduler \(last_epoch\)(.|\n)*was 2"):
        check_loop(save=save, load=functools.partial(load, count=2))
