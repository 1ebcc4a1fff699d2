"""The real Inductor plans a compiled function's memory, and a report says where it has not."""

import copy
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import harness

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs triton")
pytestmark = pytest.mark.filterwarnings(
    "ignore:`torch.jit.script_method` is deprecated",  # which Inductor's own imports use
    "ignore:TensorFloat32 tensor cores",
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)
TOKENS, WORDS = 2**13, 2**17  # so the logits take 2 GiB in bfloat16


def step_of_a_compiled_loss():
    logits = torch.randn(TOKENS, WORDS, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(WORDS, (TOKENS,), device="cuda")
    torch.compile(lambda x: F.cross_entropy(x.float(), labels))(logits).backward()


@needs_triton
@pytest.mark.ranks(1, shapes_only=True)
def test_a_fused_loss_holds_only_its_logits_and_their_gradient(world):
    with (
        pytest.raises(AssertionError, match=r"peak on cuda:0 was 4\.00 GiB") as raised,
        harness.assert_peak_memory("cuda", "4GiB"),
    ):
        step_of_a_compiled_loss()
    assert "upper bound" not in str(raised.value)
    assert "test_inductor.py" in str(raised.value)


@needs_triton
@pytest.mark.ranks(1, shapes_only=True)
@pytest.mark.skipif(torch.__version__ >= "2.16", reason="its own kernel picks, and is not balanced")
def test_a_routers_counts_stay_balanced_in_inductors_kernels(world):
    def ends_of_groups(scores):
        return F.one_hot(scores.topk(2).indices.flatten(), 4).sum(0).cumsum(0)

    ends = torch.compile(ends_of_groups)(torch.randn(2**15, 4, device="cuda"))
    assert ends.tolist() == [2**14 * groups for groups in (1, 2, 3, 4)]


@pytest.mark.ranks(1, shapes_only=True, inductor=False, gpu_memory="8GiB")
def test_without_inductor_the_figures_are_called_an_upper_bound(world):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        torch.empty(2**40, device="cuda")
    assert "upper bound" not in str(raised.value)
    with pytest.raises(torch.OutOfMemoryError, match=r"upper bound.*--inductor"):
        step_of_a_compiled_loss()


SCRIPT = """
import torch

@torch.compile(fullgraph=True)
def chain(x):
    return x.sin().cos() + torch.is_autocast_enabled("cuda")

chain(torch.ones(2**28, device="cuda"))
"""


@needs_triton
@pytest.mark.thorough
@pytest.mark.parametrize(("flags", "gibs"), [([], 2), (["--no-inductor"], 3)])
def test_the_commands_table_and_report(tmp_path, flags, gibs):
    command = [Path(sys.executable).with_name("harness-sim"), "--shapes-only", *flags]
    command += ["--report", report := tmp_path / "report.json", sys.executable, "-c", SCRIPT]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    (use,) = json.loads(report.read_text())["ranks"][0]["gpus"]
    assert use["peak_allocated"] == gibs * 2**30
    assert use["is_upper_bound"] == ("upper bound" in table) == bool(flags)


def test_the_option_is_checked(monkeypatch):
    with pytest.raises(TypeError, match="inductor must be True or False"):
        harness.run(print, world_size=1, device="simcuda", inductor="yes")
    monkeypatch.setitem(sys.modules, "triton", None)  # as if it were not installed
    with pytest.raises(ValueError, match=r"inductor needs Triton.*pip install"):
        harness.run(print, world_size=1, device="simcuda", inductor=True)


class Predictor(nn.Sequential):
    def forward(self, ids):
        return F.cross_entropy(super().forward(ids), ids)


@needs_triton
@pytest.mark.thorough
@pytest.mark.ranks(2, device=["simcuda", "cuda"], inductor=True, timeout=300)
def test_inductors_kernels_train_as_the_cpu_does(world):
    torch.manual_seed(world.seed)
    layers = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 9)
    on_cpu, batch = Predictor(*layers), torch.randint(9, (12,))
    model = copy.deepcopy(on_cpu).cuda()
    model.compile(mode="max-autotune")
    fully_shard(model)
    for forward, ids in ((on_cpu, batch), (model, batch.chunk(2)[world.rank].cuda())):
        optimizer = torch.optim.SGD(forward.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            forward(ids).backward()
            optimizer.step()
    harness.assert_matches(model, on_cpu)
    assert torch._inductor.codecache.PyCodeCache.modules


@needs_triton
@pytest.mark.thorough
@pytest.mark.ranks(1, device=["simcuda", "cuda"], inductor=True, timeout=300)
def test_inductors_flex_attention(world):
    x = torch.randn(1, 1, 160, 16, device="cuda", requires_grad=True)
    mask = create_block_mask(lambda b, h, query, key: query >= key, None, None, 160, 160)
    actual = torch.compile(flex_attention)(x, x, x, block_mask=mask)
    expected = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    results = [(out, torch.autograd.grad(out.square().mean(), x)) for out in (actual, expected)]
    harness.assert_matches(*results)
