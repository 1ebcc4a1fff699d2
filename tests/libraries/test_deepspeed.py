"""DeepSpeed's ZeRO, with torch's optimizer: its own are CUDA kernels."""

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
