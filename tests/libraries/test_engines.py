"""check_training on libraries that own the step. Each has a seeded bug, and a twin that passes."""

import functools
import importlib.util

import pytest
import torch
from one_process import on_simcuda
from torch import nn

import harness

_, ranks, _, only_our_warnings = on_simcuda()
pytestmark = [ranks, only_our_warnings]


def needs(library):
    is_missing = not importlib.util.find_spec(library)
    return pytest.mark.skipif(is_missing, reason=f"needs {library}: see docs/simcuda.md")


def build():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def batches():
    return [torch.randn(8, 8) for _ in range(3)]


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def loss_of(output):
    return output.float().square().mean()


def check(world, parallelize, **options):
    options = {"optimizer": adamw, "scheduler": decay, "loss": loss_of, **options}
    return harness.check_training(world, build, parallelize, batches=batches(), **options)


def assert_nothing_is_hidden(report):
    assert not report.uncompared and not report.unchecked_gradients
    assert report.compared["gradient"] == 3 * 4
    assert report.compared["optimizer state"] == 3 * 4 * 3
    assert report.compared["hyperparameter"]
    assert report.sharpness < (0.03 if report.precision is torch.bfloat16 else 0.005)


def with_accelerate(model, world, buggy=False, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(step_scheduler_with_optimizer=buggy, **options)
    optimizer = adamw(model.parameters())
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, decay(optimizer))

    def step(batch):
        optimizer.zero_grad()
        accelerator.backward(loss := loss_of(output := model(batch)))
        optimizer.step()
        scheduler.step()
        return loss, output

    return harness.Engine(model, step, save=accelerator.save_state, load=accelerator.load_state)


@needs("accelerate")
class TestAccelerate:
    @pytest.fixture(autouse=True)
    def forget_the_accelerator(self):
        yield
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)

    @pytest.mark.parametrize("fsdp_version", [None, 1, 2])
    def test_it_trains_like_one_process(self, world, fsdp_version):
        from accelerate import FullyShardedDataParallelPlugin

        plugin = fsdp_version and FullyShardedDataParallelPlugin(
            fsdp_version=fsdp_version, use_orig_params=fsdp_version == 1 or None
        )
        assert_nothing_is_hidden(
            check(world, functools.partial(with_accelerate, fsdp_plugin=plugin))
        )

    def test_in_bf16(self, world):
        parallelize = functools.partial(with_accelerate, mixed_precision="bf16")
        assert_nothing_is_hidden(check(world, parallelize, precision=torch.bfloat16))

    def test_a_scheduler_that_steps_once_for_each_rank(self, world):
        with pytest.raises(harness.TrainingMismatch, match=r"step 2(.|\n)*0.0025 .*expected 0.005"):
            check(world, functools.partial(with_accelerate, buggy=True))


def with_fabric(model, world, buggy=False, **options):
    from lightning import Fabric

    fabric = Fabric(accelerator="cuda", devices=world.size, **options)
    fabric.launch()
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    scheduler = decay(optimizer)

    def step(batch):
        optimizer.zero_grad()
        outputs = []
        for index, part in enumerate(batch.chunk(2)):
            with fabric.no_backward_sync(model, enabled=index == 0 or buggy):
                outputs.append(model(part))
                fabric.backward(loss_of(outputs[-1]) / 2)
        optimizer.step()
        scheduler.step()
        return loss_of(torch.cat(outputs)), torch.cat(outputs)

    return harness.Engine(model, step)


@needs("lightning")
class TestFabric:
    @pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
    def test_it_trains_like_one_process(self, world, strategy):
        assert_nothing_is_hidden(check(world, functools.partial(with_fabric, strategy=strategy)))

    def test_in_bf16(self, world):
        parallelize = functools.partial(with_fabric, strategy="ddp", precision="bf16-mixed")
        assert_nothing_is_hidden(check(world, parallelize, precision=torch.bfloat16))

    def test_accumulation_that_never_synchronizes(self, world):
        with pytest.raises(harness.TrainingMismatch, match=r"gradient(.|\n)*replicas disagree"):
            check(world, functools.partial(with_fabric, strategy="ddp", buggy=True))


def with_deepspeed(model, world, stage, buggy=False, is_gathered=True, **config):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    config |= {
        "train_batch_size": 8,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adamw(model.parameters()), lr_scheduler=decay, config=config
    )

    def step(batch):
        outputs = []
        for part in batch.to(next(model.parameters()).dtype).chunk(2):
            outputs.append(engine(part))
            # DeepSpeed divides by the number of micro-batches itself.
            engine.backward(loss_of(outputs[-1]) / (2 if buggy else 1))
            engine.step()
        return loss_of(torch.cat(outputs)), torch.cat(outputs)

    def master_weights(_):
        return {name: safe_get_full_fp32_param(each) for name, each in model.named_parameters()}

    return harness.Engine(
        engine,
        step,
        master_weights if is_gathered else None,
        save=engine.save_checkpoint,
        load=engine.load_checkpoint,
    )


@needs("deepspeed")
@pytest.mark.usefixtures("torchs_own_linear")
class TestDeepSpeed:
    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_it_trains_like_one_process(self, world, stage):
        assert_nothing_is_hidden(check(world, functools.partial(with_deepspeed, stage=stage)))

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_in_bf16(self, world, stage):
        parallelize = functools.partial(with_deepspeed, stage=stage, bf16={"enabled": True})
        assert_nothing_is_hidden(check(world, parallelize, precision=torch.bfloat16))

    @pytest.mark.parametrize("stage", [1, 2, 3])
    def test_a_loss_that_is_divided_twice(self, world, stage):
        with pytest.raises(harness.TrainingMismatch, match=r"step 1, in gradient(.|\n)*exactly 1/"):
            check(world, functools.partial(with_deepspeed, stage=stage, buggy=True))

    def test_without_its_master_weights_the_gradients_are_listed(self, world):
        with pytest.warns(harness.HarnessWarning, match="the engine hides the gradients of"):
            report = check(world, functools.partial(with_deepspeed, stage=2, is_gathered=False))
        assert {"gradient 0.weight", "optimizer state 0.weight (exp_avg)"} <= {*report.uncompared}


def with_megatron(model, world, is_distributed=True, bf16=False, buggy=False):
    from megatron.core import distributed, optimizer, transformer

    chosen = {"use_distributed_optimizer": is_distributed}
    model.to(world.device, torch.bfloat16 if bf16 else torch.float32)
    config = transformer.TransformerConfig(num_layers=1, num_attention_heads=1)
    ddp = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **chosen), model
    )
    adam = optimizer.OptimizerConfig(lr=0.01, weight_decay=0.1, clip_grad=0, bf16=bf16, **chosen)
    updater = optimizer.get_megatron_optimizer(adam, [ddp])

    def step(batch):
        if not buggy:  # zero_grad() leaves main_grad as it is
            ddp.zero_grad_buffer()
        updater.zero_grad()
        (loss := loss_of(output := ddp(batch.bfloat16() if bf16 else batch))).backward()
        ddp.finish_grad_sync()
        updater.step()
        return loss, output

    def whole(parameter):
        own = getattr(parameter, "main_param", None if bf16 else parameter)
        if not is_distributed:
            return own
        if not bf16:  # the optimizer has a slice of the parameter itself
            return parameter
        shards = world.gather(torch.empty(0) if own is None else own)
        return torch.cat(shards).view(parameter.shape)

    return harness.Engine(
        ddp, step, lambda _: {name: whole(each) for name, each in model.named_parameters()}
    )


@needs("megatron")
class TestMegatron:
    @pytest.fixture(autouse=True)
    def process_groups(self, world):
        from megatron.core import parallel_state

        parallel_state.initialize_model_parallel()
        yield
        parallel_state.destroy_model_parallel()

    def check(self, world, bf16=False, **options):
        return check(
            world,
            functools.partial(with_megatron, bf16=bf16, **options),
            scheduler=None,
            precision=torch.bfloat16 if bf16 else None,
        )

    @pytest.mark.parametrize("bf16", [False, True], ids=["float32", "master weights"])
    @pytest.mark.parametrize("is_distributed", [False, True], ids=["plain", "distributed"])
    def test_it_trains_like_one_process(self, world, is_distributed, bf16):
        assert_nothing_is_hidden(self.check(world, bf16, is_distributed=is_distributed))

    def test_main_grad_that_is_never_zeroed(self, world):
        with pytest.raises(harness.TrainingMismatch, match="step 2, in gradient"):
            self.check(world, bf16=True, buggy=True)
