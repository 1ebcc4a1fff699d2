"""``--world-size``: a few ranks run, and stand for the rest."""

import json
import pickle
import textwrap

import pytest

from harness.cli import command
from harness.errors import HarnessError

START = """\
import os, sys, torch, torch.distributed as dist
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
"""


def run(machine, source, *flags, launcher=("python",)):
    machine.write("program.py", START + textwrap.dedent(source))
    result = machine.run("--shapes-only", "--report", "out.json", *flags, *launcher, "program.py")
    return result, json.loads((machine.folder / "out.json").read_text())


def test_the_first_and_the_last_run_as_under_torchrun(machine):
    script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR"
    result = machine.run("--shapes-only", "--world-size", "1024", "sh", "-c", script)
    assert sorted(result.stdout.splitlines()) == [
        "0 1024 0 8 0 127.0.0.1",
        "1023 1024 7 8 127 127.0.0.1",
    ]
    assert "only ranks 0, 1023 of 1024 ran" in result.stderr and result.returncode == 0


def test_a_rank_that_fails_ends_the_others(machine):
    script = "[ $RANK = 5 ] && exit 3; exec sleep 200"
    flags = "--shapes-only", "--world-size", "12", "--ranks", "0-1,5"
    result = machine.run(*flags, "sh", "-c", script)
    assert result.returncode == 3
    assert "the command on rank 5 exited with 3, so it was ended on the others" in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--world-size 8 python", "needs --shapes-only"),
        ("--shapes-only --ranks 0 python", "needs --world-size"),
        ("--shapes-only --world-size 0 python", "expected a number from 1 to 16384, not '0'"),
        ("--shapes-only --world-size 8 --ranks 0,8 python", "a world of 8 has no rank 8"),
        ("--shapes-only --world-size 8 --ranks 3-1 python", "expected ranks and ranges"),
        ("--shapes-only --world-size 8 --ranks=-1 python", "expected ranks and ranges"),
        ("--shapes-only --world-size 8 --ranks= python", "expected ranks and ranges"),
        ("--shapes-only --world-size 8 --fault kill:3@1 python", "--fault names rank 3, which"),
        ("--shapes-only --world-size 1024 --ranks 0-999 python", "Name at most 256"),
        ("--shapes-only --world-size 12 --gpus 8 python", "12 does not fill 1 node of 8 GPUs"),
        ("--shapes-only --world-size 8 --nodes 3 python", "8 does not fill 3 nodes of 2 GPUs"),
        ("--shapes-only --world-size 8 torchrun train.py", "leave the launcher out"),
    ],
)
def test_bad_flags_are_refused(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(flags.split())
    assert message in capsys.readouterr().err


def test_the_nearest_rank_stands_for_an_absent_one(machine):
    source = """
        dist.init_process_group("cpu:gloo,cuda:nccl")
        like = [1, 1, 1, 1, 6, 6, 6, 6]
        for device in ("cuda", "cpu"):
            def new(*numbers, dtype=torch.long):
                return torch.tensor(numbers, dtype=dtype, device=device)

            ops = {"SUM": 28, "MIN": 1, "MAX": 6, "PRODUCT": 6**4, "AVG": 3.5}
            for op, wanted in ops.items():
                dist.all_reduce(x := new(rank, dtype=torch.float32), getattr(dist.ReduceOp, op))
                assert x.tolist() == [wanted], op
            dist.all_gather_into_tensor(x := new(*[0] * 8), new(rank))
            assert x.tolist() == like
            dist.all_gather(parts := [new(0) for _ in like], new(rank))
            assert torch.cat(parts).tolist() == like
            dist.gather(new(rank), parts := [new(0) for _ in like] if rank == 6 else None, dst=6)
            assert rank == 1 or torch.cat(parts).tolist() == like
            own = new(*range(8)) * 10 + rank
            dist.reduce_scatter_tensor(x := new(0), own)
            assert x.tolist() == [80 * rank + 28]
            dist.all_to_all_single(x := new(*[0] * 8), own)
            assert x.tolist() == [10 * rank + each for each in like]
            dist.scatter(x := new(0), [*own.split(1)] if rank == 6 else None, src=6)
            assert x.tolist() == [10 * rank + 6]
            dist.broadcast(x := new(rank), 6)
            assert x.tolist() == [6]  # exact
            dist.send(x, 6) if rank == 1 else dist.recv(x := new(0), 1)
            assert x.tolist() == [6]  # exact
            dist.send(x, 3)
            dist.recv(x := new(torch.nan, dtype=torch.float32), 3)  # from nobody
            assert x.tolist() == [1]
        dist.all_gather_object(names := [None] * 8, "x" * rank)
        assert [*map(len, names)] == like
        # Rank 6 sends rank 1 two rows, and expects three from each absent rank.
        sent = [0, 2, 0, 0, 0, 0, 1, 0] if rank == 6 else [0, 1, 0, 0, 0, 0, 0, 0]
        got = [3, 0, 3, 3, 3, 3, 1, 3] if rank == 6 else [0, 1, 0, 0, 0, 0, 2, 0]
        x = torch.empty(sum(got), device="cuda")
        dist.all_to_all_single(x, torch.full((sum(sent),), 1.0 * rank, device="cuda"), got, sent)
        assert x.tolist() == ([1] * 15 + [6] + [1] * 3 if rank == 6 else [1, 6, 6])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
        for _ in range(2):
            model(torch.ones(4, device="cuda")).sum().backward()
        dist.barrier()
        dist.destroy_process_group()
    """
    result, report = run(machine, source, "--world-size", "8", "--gpus", "4", "--ranks", "1,6")
    assert result.returncode == 0, result.stderr
    assert (report["world_size"], report["ranks_run"]) == (8, [1, 6])
    assert [(each["rank"], each["node"]) for each in report["ranks"]] == [(1, 0), (6, 1)]
    lines = (machine.folder / "program.py").read_text().splitlines()
    guessed = {lines[int(r["line"].rpartition(":")[2]) - 1] for r in report["stand_ins_read"]}
    assert "    assert x.tolist() == like" in guessed and not any("exact" in g for g in guessed)
    text = f"{machine.line_of('from nobody')} received from rank 3. It got a stand-in."
    assert report["not_checked"][0].startswith("Mismatches with an absent rank")
    assert any(each.endswith(text) for each in report["not_checked"]) and text in result.stderr
    assert "warning" not in result.stderr


FAULTS = {
    "mismatch": (
        "dist.all_reduce(torch.ones(2**20 + rank, device='cuda'))",
        "CollectiveMismatch: ranks 0, 1023 disagree on the shape",
    ),
    "deadlock": (
        "dist.barrier(); dist.recv(x := torch.ones(1, device='cuda'), 1023 - rank); x.item()",
        "Deadlock: ranks 0, 1023 wait for each other",
    ),
    "returned": (
        "dist.barrier(); rank or dist.barrier()",
        "Deadlock: rank 1023 returned while rank 0 still waited",
    ),
    "order": (
        "dist.barrier(); x, y = torch.ones(2, 9, device='cuda'); w = dist.isend(x, 1023 - rank); "
        "dist.irecv(y, 1023 - rank).wait(); w.wait()",
        "p2p-order",
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "mismatch")) for n in FAULTS]
)
def test_the_ranks_that_run_are_checked_against_each_other(machine, name):
    line, message = FAULTS[name]
    source = f"dist.init_process_group('nccl')\n{line}\ndist.destroy_process_group()"
    result, _ = run(machine, source, "--world-size", "1024")
    assert result.returncode == 1 and message in result.stderr


def test_a_shape_from_an_absent_stage_names_the_ranks_to_add(machine):
    source = """
        dist.init_process_group("nccl")
        dist.recv_object_list([None], rank - 4)
    """
    result, report = run(machine, source, "--world-size", "16", "--ranks", "15")
    assert result.returncode == 1 and report["fits"] is None
    assert "rank 15 needs integers from rank 11, which may be a shape" in result.stderr
    assert "Add ranks 3, 7, 11 to --ranks. Called at" in result.stderr
    assert "Run it with --ranks 3,7,11,15" in result.stderr


PIPELINE = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    dist.init_process_group("nccl")
    group = dist.init_device_mesh("cuda", (3, 2), mesh_dim_names=("pp", "dp")).get_group("pp")
    at, x = group.rank(), torch.ones(1024, 512, device="cuda")
    shapes = {}
    if STATIC:
        one = x[:512].clone().requires_grad_()
        shapes = {"input_args": one.detach() if at == 0 else one, "output_args": one}
    stage = PipelineStage(torch.nn.Linear(512, 512).cuda(), at, 3, x.device, group=group, **shapes)
    schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    schedule.step(*[x] * (at == 0), target=x if at == 2 else None)
    assert stage.submod.weight.grad is not None
    dist.destroy_process_group()
"""


@pytest.mark.thorough
def test_torchs_pipeline_runs_once_it_has_its_shapes_or_its_stages(machine):
    inferred, given = (PIPELINE.replace("STATIC", str(each)) for each in (False, True))
    result, _ = run(machine, inferred, "--world-size", "6")
    assert result.returncode == 1 and "Add ranks 2, 4 to --ranks" in result.stderr
    for source, ranks in ((inferred, "1,3,5"), (given, "0,5")):
        result, _ = run(machine, source, "--world-size", "6", "--ranks", ranks)
        assert result.returncode == 0, result.stderr


@pytest.mark.thorough
def test_a_script_that_starts_another_world_is_refused(machine):
    source = "dist.init_process_group('nccl', rank=0, world_size=2)"
    result, _ = run(machine, source, "--world-size", "4", "--ranks", "0")
    assert result.returncode == 1
    assert "got rank 0 of 2, but harness-sim has started rank 0 of 4" in result.stderr


@pytest.mark.thorough
def test_a_checkpoint_without_the_absent_shards_loads_only_here(machine):
    source = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("cpu:gloo,cuda:nccl")
        state = fully_shard(torch.nn.Linear(64, 64).cuda()).state_dict()
        shard = state["weight"].to_local().clone()
        dcp.async_save({**state, "step": 3}, checkpoint_id="saved").result()
        state["weight"].zero_()
        dcp.load(loaded := {**state, "step": 0}, checkpoint_id="saved")
        assert loaded["step"] == 3 and state["weight"].to_local().equal(shard)
        dist.destroy_process_group()
    """
    result, _ = run(machine, source, "--world-size", "16")
    assert result.returncode == 0, result.stderr
    with pytest.raises(HarnessError, match="Only such a run can load it"):
        pickle.loads((machine.folder / "saved/.metadata").read_bytes())


FSDP_BY_TP = """
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel
    dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
    mesh = dist.init_device_mesh("cuda", (size // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = torch.nn.Sequential()
    for _ in range(2):  # 4,099 rows do not divide among the ranks
        up, down = torch.nn.Linear(4099, 16384), torch.nn.Linear(16384, 4099)
        model.append(torch.nn.Sequential(up, torch.nn.GELU(), down))
        fully_shard(parallel.parallelize_module(model[-1], mesh["tp"], plan), mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(fully_shard(model, mesh=mesh["dp"]).parameters())
    for _ in range(2):
        model(torch.randn(2048 + rank // 2, 4099, device="cuda")).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
"""


@pytest.mark.thorough
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_figures_equal_those_of_a_full_run(machine, nodes):
    result, some = run(machine, FSDP_BY_TP, "--world-size", str(8 * nodes))
    assert result.returncode == 0, result.stderr
    torchrun = ["torchrun", "--nproc-per-node", "8"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"] * (nodes == 1)
    result, full = run(machine, FSDP_BY_TP, "--gpus", "8", "--nodes", str(nodes), launcher=torchrun)
    assert result.returncode == 0, result.stderr
    ranks = [each for each in full["ranks"] if each["rank"] in (0, 8 * nodes - 1)]
    assert some["ranks"] == ranks and ranks[0]["gpus"][0]["peak_allocated"] > 2**29
    assert ranks[0]["gpus"][0]["peak_allocated"] != ranks[1]["gpus"][0]["peak_allocated"]
    assert some["gpus"] == [full["gpus"][0], full["gpus"][-1]]
    assert full["ranks_run"] is None and full["not_checked"] == []
