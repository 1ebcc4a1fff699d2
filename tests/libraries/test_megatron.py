"""Megatron-core with its own layers, in place of Transformer Engine's CUDA kernels."""

import contextlib

import pytest
import torch
from one_process import STEPS, mean_square, mlp, on_simcuda, share, trained
from torch import nn

import harness

pytestmark = on_simcuda("megatron")


@contextlib.contextmanager
def model_parallel(size):
    """Yields a config."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(size)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=2, tensor_model_parallel_size=size
    )
    parallel_state.destroy_model_parallel()


class ParallelMlp(nn.Module):
    def __init__(self, config):
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

        super().__init__()
        options = {"config": config, "init_method": nn.init.normal_, "skip_bias_add": False}
        self.up = ColumnParallelLinear(8, 16, bias=False, **options)
        self.down = RowParallelLinear(16, 4, bias=False, input_is_parallel=True, **options)

    def forward(self, x):
        return self.down(self.up(x)[0].tanh())[0]

    def sharded_state_dict(self):
        from megatron.core import parallel_state

        groups = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        up = self.up.sharded_state_dict("up.", metadata=groups)
        return up | self.down.sharded_state_dict("down.", metadata=groups)


def test_tensor_parallel_layers(world):
    with model_parallel(world.size) as config:
        model, (_, batch) = ParallelMlp(config), mlp()
        ups, downs = zip(*world.gather([each.detach() for each in model.parameters()]), strict=True)
        assert not torch.equal(*ups), "the RNG tracker gives each shard numbers of its own"
        with world.collectives() as log:
            (loss := mean_square(model, batch.to(world.device)[None])).backward()
    assert log.counts["all_reduce"] >= 1
    up, down = torch.cat(ups).requires_grad_(), torch.cat(downs, dim=1)
    (expected := ((batch @ up.T).tanh() @ down.T).square().mean()).backward()
    harness.assert_matches(loss, expected)
    harness.assert_matches(model.up.weight.grad, up.grad.chunk(world.size)[world.rank])


def test_a_checkpoint_loads_under_another_parallelism(world, tmp_path):
    from megatron.core import dist_checkpointing

    rows = mlp()[1].to(world.device)[None]
    with model_parallel(world.size) as config:
        model = ParallelMlp(config)
        expected = model(rows)
        dist_checkpointing.save(model.sharded_state_dict(), str(tmp_path))
    with model_parallel(1) as config:
        whole = ParallelMlp(config)
        whole.load_state_dict(dist_checkpointing.load(whole.sharded_state_dict(), str(tmp_path)))
        assert whole.up.weight.shape == (16, 8) != model.up.weight.shape
        harness.assert_matches(whole(rows), expected)


@pytest.mark.parametrize(
    ("is_distributed", "reduction"),
    [(False, "all_reduce"), (True, "reduce_scatter")],
    ids=["plain optimizer", "distributed optimizer"],
)
def test_its_ddp(world, is_distributed, reduction):
    from megatron.core import distributed, optimizer

    net, batch = mlp()
    expected = trained(net, batch, optimizer=lambda own: torch.optim.Adam(own, lr=0.01, eps=1e-3))
    chosen = {"use_distributed_optimizer": is_distributed}
    with model_parallel(1) as config:
        ddp_config = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True, **chosen)
        model = distributed.DistributedDataParallel(config, ddp_config, net.to(world.device))
        adam = optimizer.OptimizerConfig(
            lr=0.01, adam_eps=1e-3, weight_decay=0, clip_grad=0, **chosen
        )
        updater = optimizer.get_megatron_optimizer(adam, [model])
        with world.collectives() as log:
            for _ in range(STEPS):
                model.zero_grad_buffer()
                updater.zero_grad()
                mean_square(model, share(world, batch)).backward()
                model.finish_grad_sync()
                updater.step()
    assert log.counts[reduction] >= STEPS
    harness.assert_matches(net.state_dict(), expected)
