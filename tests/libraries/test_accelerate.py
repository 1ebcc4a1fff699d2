"""accelerate finds the ranks and their GPUs by itself."""

import pytest
import torch
from one_process import STEPS, mean_square, mlp, on_simcuda, sgd, trained
from torch.utils.data import DataLoader

import harness

pytestmark = on_simcuda("accelerate")


@pytest.fixture(autouse=True)
def forget_the_accelerator():
    """Its state is one for the process. Its own test case class resets it in the same way."""
    yield
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize(
    ("fsdp_version", "kind", "reduction"),
    [
        (None, "MULTI_GPU", "all_reduce"),
        (1, "FSDP", "reduce_scatter"),
        (2, "FSDP", "reduce_scatter"),
    ],
    ids=["ddp", "fsdp1", "fsdp2"],
)
def test_training(world, fsdp_version, kind, reduction):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    model, batch = mlp()
    expected = trained(model, batch)
    plugin = fsdp_version and FullyShardedDataParallelPlugin(
        fsdp_version=fsdp_version, use_orig_params=fsdp_version == 1 or None
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    assert (accelerator.distributed_type, accelerator.device) == (kind, world.device)
    loader = DataLoader(batch, batch_size=len(batch) // world.size)
    model, optimizer, loader = accelerator.prepare(model, sgd(model.parameters()), loader)
    with world.collectives() as log:
        for _ in range(STEPS):
            (rows,) = loader
            optimizer.zero_grad()
            accelerator.backward(mean_square(model, rows))
            optimizer.step()
    assert log.counts[reduction] >= STEPS
    assert torch.equal(accelerator.gather(rows).cpu(), batch)
    state = accelerator.get_state_dict(model)
    if world.rank == 0:
        harness.assert_matches(state, expected)
