"""DeepSpeed's ZeRO, with torch's optimizer and with its own."""

import pytest
import torch
from one_process import STEPS, mean_square, mlp, on_simcuda, share, trained

import harness

pytestmark = [*on_simcuda("deepspeed"), pytest.mark.usefixtures("torchs_own_linear")]


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero(world, stage):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    assert deepspeed.get_accelerator().device_name() == "cuda"
    model, batch = mlp()
    expected = trained(model, batch, optimizer=adam)
    config = {
        "train_batch_size": len(batch),
        "gradient_clipping": 0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adam(model.parameters()), config=config
    )
    with world.collectives() as log:
        for _ in range(STEPS):
            engine.backward(mean_square(engine, share(world, batch)))
            engine.step()
    assert log.counts["all_gather"] >= STEPS
    moments = [state["exp_avg"] for state in engine.optimizer.optimizer.state.values()]
    assert sum(map(torch.numel, moments)) < 0.6 * sum(map(torch.numel, expected.values()))
    harness.assert_on_device(moments, world.device)
    whole = {name: safe_get_full_fp32_param(each) for name, each in model.named_parameters()}
    harness.assert_matches(whole, expected)
    engine.destroy()


@pytest.mark.parametrize(
    ("stage", "offloads", "kind", "expected_type"),
    [
        (3, False, "AdamW", "FusedAdam"),
        (1, False, "Adam", "FusedAdam"),
        (3, True, "AdamW", "DeepSpeedCPUAdam"),
        (2, True, "Adam", "DeepSpeedCPUAdam"),
    ],
)
def test_the_optimizer_block(world, stage, offloads, kind, expected_type):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    model, batch = mlp()
    rates = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.5}
    expected = trained(model, batch, optimizer=lambda own: getattr(torch.optim, kind)(own, **rates))
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if offloads else {}
    config = {"train_batch_size": len(batch), "gradient_clipping": 0, "zero_optimization": zero}
    config["optimizer"] = {"type": kind, "params": rates | {"adam_w_mode": kind == "AdamW"}}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    assert type(engine.basic_optimizer).__name__ == expected_type
    for _ in range(STEPS):
        engine.backward(mean_square(engine, share(world, batch)))
        engine.step()
    whole = {name: safe_get_full_fp32_param(each) for name, each in model.named_parameters()}
    harness.assert_matches(whole, expected)
    engine.destroy()


@pytest.mark.parametrize("waits", [True, False])
def test_the_cpus_adam_must_wait_for_its_gradient(world, waits):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    (weights := torch.nn.Parameter(torch.ones(4))).grad = torch.zeros(4).pin_memory()
    optimizer = DeepSpeedCPUAdam([weights], lr=0.25)
    weights.grad.copy_(torch.ones(4, device=world.device), non_blocking=not waits)
    if waits:
        optimizer.step()
        harness.assert_matches(weights, torch.full((4,), 0.75))
    else:
        with pytest.raises(harness.StreamRace):
            optimizer.step()


def test_another_cuda_op_names_itself_and_the_way_round(world):
    from deepspeed.ops.lamb import FusedLamb

    with pytest.raises(NotImplementedError, match=r"DeepSpeed's op 'fused_lamb'.*Choose Adam"):
        FusedLamb(mlp()[0].to(world.device).parameters())
