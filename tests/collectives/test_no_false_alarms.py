"""Correct programs run in silence, and one injected fault is named."""

import copy
import dataclasses
import datetime
import time

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.tensor import parallel

import harness

SIZE = 4
GROUPS = [(0, 1, 2, 3), (0, 1), (2, 3), (1, 2, 3), (0, 2)]
FAULTS = {"size": "shape", "dtype": "dtype", "kind": "collective", "skip": None}


@dataclasses.dataclass(frozen=True)
class Step:
    kind: str
    group: int
    numel: int
    lag: int  # the number of later steps that are issued before this one is waited for
    delays: tuple[float, ...]

    @property
    def members(self):
        return GROUPS[self.group][:2] if self.kind == "send" else GROUPS[self.group]


# All ranks follow one order of steps, which is what makes a program correct.
programs = st.lists(
    st.builds(
        Step,
        st.sampled_from(["all_reduce", "broadcast", "all_gather", "send"]),
        st.integers(0, len(GROUPS) - 1),
        st.integers(1, 4),
        st.integers(0, 3),
        st.tuples(*[st.sampled_from([0] * 12 + [0.002, 0.01, 0.09])] * SIZE),
    ),
    min_size=1,
    max_size=8,
)


def issue(world, step, group, fault):
    x = torch.ones(
        step.numel + 10 * (fault == "size"), dtype=torch.int32 if fault == "dtype" else None
    )
    first, second = step.members[:2]
    if step.kind == "send":
        return dist.isend(x, second, group) if world.rank == first else dist.irecv(x, first, group)
    if fault == "kind":
        return dist.barrier(group, async_op=True)
    if step.kind == "all_gather":
        return dist.all_gather([x.clone() for _ in step.members], x, group, async_op=True)
    if step.kind == "broadcast":
        return dist.broadcast(x, second, group, async_op=True)
    return dist.all_reduce(x, group=group, async_op=True)


def execute(world, program, faulty=None):
    groups = [dist.new_group(list(ranks)) for ranks in GROUPS]
    pending = []
    for index, step in enumerate(program):
        time.sleep(step.delays[world.rank])
        fault = faulty[2] if faulty and faulty[:2] == (index, world.rank) else None
        if world.rank in step.members and fault != "skip":
            pending.append((index + step.lag, issue(world, step, groups[step.group], fault)))
        for _, work in [each for each in pending if each[0] == index]:
            work.wait()
    for due, work in pending:
        if due >= len(program):
            work.wait()
    return "done"


@settings(max_examples=settings().max_examples // 2)
@given(programs, st.data())
def test_silence_then_the_injected_fault(program, data):
    verify = data.draw(st.sampled_from([None, True]))
    assert harness.run(execute, program, world_size=SIZE, verify=verify) == ["done"] * SIZE

    index = data.draw(st.integers(0, len(program) - 1))
    step = program[index]
    rank = data.draw(st.sampled_from(step.members))
    fault = data.draw(st.sampled_from([f for f in FAULTS if (f, step.kind) != ("kind", "send")]))
    with pytest.raises((harness.CollectiveMismatch, harness.Deadlock)) as caught:
        harness.run(execute, program, (index, rank, fault), world_size=SIZE, timeout=60)
    assert "test_no_false_alarms.py:" in str(caught.value)
    if FAULTS[fault]:
        assert f"disagree on the {FAULTS[fault]}" in str(caught.value)


def mlp(world):
    torch.manual_seed(world.seed)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4), nn.Tanh()).to(world.device)


def with_power_sgd(model):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
    return model


WRAPPERS = {
    "ddp": lambda m, w: nn.parallel.DistributedDataParallel(m, bucket_cap_mb=1e-4),
    "ddp with callbacks": lambda m, w: with_power_sgd(nn.parallel.DistributedDataParallel(m)),
    "fsdp1": lambda m, w: fsdp.FullyShardedDataParallel(
        m, auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({nn.Linear}), device_id=w.device
    ),
    "fsdp2": lambda m, w: fsdp.fully_shard(m, mesh=w.mesh()),
    "tensor parallel": lambda m, w: parallel.parallelize_module(
        m, w.mesh(), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    ),
}


@pytest.mark.ranks(2, verify=True)
@pytest.mark.parametrize("name", WRAPPERS)
def test_torchs_wrappers_run_clean(world, name):
    model = WRAPPERS[name](mlp(world), world)
    optimizer = torch.optim.SGD(model.parameters())
    with world.collectives() as log:
        for step in range(4):
            time.sleep(0.1 * (step % 2 == world.rank))
            model(torch.randn(2, 4, device=world.device)).sum().backward()
            optimizer.step()
    assert len(log) >= 4


@pytest.mark.ranks(2, verify=True)
@pytest.mark.parametrize("schedule", [pipelining.ScheduleGPipe, pipelining.Schedule1F1B])
def test_a_pipeline_runs_clean(world, schedule):
    whole = mlp(world)
    part = copy.deepcopy(whole[2 * world.rank : 2 * world.rank + 2])
    stage = pipelining.PipelineStage(part, world.rank, 2, world.device)
    x, y = torch.randn(2, 8, 4, device=world.device)
    runner = schedule(stage, 4, loss_fn=nn.functional.mse_loss)
    with world.collectives() as log:
        runner.step(target=y) if world.rank else runner.step(x)
    nn.functional.mse_loss(whole(x), y).backward()
    harness.assert_matches(part[0].weight.grad, whole[2 * world.rank].weight.grad)
    assert log.counts["send"] >= 4


@pytest.mark.ranks(3, device="cpu", init=False)
def test_a_second_default_group_reuses_the_names_of_the_first(world, tmp_path):
    for index, members in enumerate(([0, 1], [0, 2])):
        dist.init_process_group("gloo", f"file://{tmp_path}/{index}", world_size=3, rank=world.rank)
        group = dist.new_group(members)
        if world.rank in members:
            dist.all_reduce(x := torch.ones(1), group=group)
            assert x.item() == 2
        dist.barrier()
        dist.destroy_process_group()


@pytest.mark.ranks(2, device="cpu", fresh=True)
def test_a_monitored_barrier_times_out_by_itself(world):
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="failed to pass monitoredBarrier"):
            dist.monitored_barrier(timeout=datetime.timedelta(seconds=1))


def test_a_group_outlives_the_quicker_ranks_return_so_the_true_cause_is_named():
    def forget_to_send(world):
        group = dist.new_group([0, 1])
        time.sleep(0.2 * world.rank)
        return dist.irecv(torch.ones(1), 0, group).wait() if world.rank else None

    with pytest.raises(harness.Deadlock):
        harness.run(forget_to_send)
