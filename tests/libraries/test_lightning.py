"""Lightning's Trainer and Fabric take the ranks for torchrun's."""

import pytest
import torch
from one_process import STEPS, mean_square, mlp, on_simcuda, sgd, share, trained
from torch.utils.data import DataLoader

import harness

pytestmark = on_simcuda("lightning")
STRATEGIES = pytest.mark.parametrize(
    ("strategy", "reduction"),
    [("ddp", "all_reduce"), ("fsdp", "reduce_scatter")],
    ids=["ddp", "fsdp"],
)


@STRATEGIES
def test_the_trainer(world, tmp_path, strategy, reduction):
    import lightning

    net, batch = mlp()
    expected = trained(net, batch)

    class Module(lightning.LightningModule):
        def training_step(self, rows):
            assert rows.device == world.device and len(rows) == len(batch) // world.size
            return mean_square(self.net, rows)

        def configure_optimizers(self):
            return sgd(self.trainer.model.parameters())

    module = Module()
    module.net = net
    trainer = lightning.Trainer(
        accelerator="gpu", devices=world.size, strategy=strategy, max_steps=STEPS, barebones=True
    )
    with world.collectives() as log:
        trainer.fit(module, DataLoader(batch, batch_size=len(batch) // world.size))
    assert log.counts[reduction] >= STEPS
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    state = torch.load(tmp_path / "last.ckpt")["state_dict"]
    harness.assert_matches({name.removeprefix("net."): v for name, v in state.items()}, expected)


@STRATEGIES
def test_fabric(world, strategy, reduction):
    import lightning

    model, batch = mlp()
    expected = mlp()[0]
    expected.load_state_dict(trained(model, batch))
    fabric = lightning.Fabric(accelerator="cuda", devices=world.size, strategy=strategy)
    fabric.launch()
    model, optimizer = fabric.setup(model, sgd(model.parameters()))
    assert fabric.device == world.device
    with world.collectives() as log:
        for _ in range(STEPS):
            optimizer.zero_grad()
            fabric.backward(mean_square(model, share(world, batch)))
            optimizer.step()
    assert log.counts[reduction] >= STEPS
    with torch.no_grad():
        harness.assert_matches(model(batch.to(world.device)), expected(batch))
