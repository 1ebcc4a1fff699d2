"""assert_on_device and watch_devices."""

import dataclasses
import re
import sys
import types

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import harness

pytestmark = pytest.mark.ranks(2, device="simcuda")


@dataclasses.dataclass(slots=True)
class Batch:
    tokens: object


def strays(obj, device, **options):
    with pytest.raises(AssertionError) as caught:
        harness.assert_on_device(obj, device, **options)
    return [line.strip() for line in str(caught.value).splitlines()[1:-1]]


def model_with_a_cache(device):
    model = nn.Module()
    model.blocks = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1)])
    model.blocks[1].rope = nn.Module()
    model.blocks[1].rope.cache = torch.ones(2)
    model.blocks[1].rope.owners = [model]
    return model.to(device)


def test_every_stray_is_listed_by_path(world):
    model = model_with_a_cache(world.device)
    assert strays(model, world.device) == [f"blocks[1].rope.cache: cpu, expected {world.device}"]
    model.blocks[0].weight.grad = torch.ones(1, 1, device=world.device)
    model.blocks[0].weight.grad.data = torch.ones(1, 1)
    model.register_buffer("scale", torch.ones(1, device=f"cuda:{1 - world.rank}"), persistent=False)
    held = {
        "model": model,
        "more": [Batch((torch.ones(1),)), types.SimpleNamespace(n=torch.tensor(1))],
    }
    assert {line.partition(":")[0] for line in strays(held, world.device)} == {
        "['model'].scale",
        "['model'].blocks[0].weight.grad",
        "['model'].blocks[1].rope.cache",
        "['more'][0].tokens[0]",
        "['more'][1].n",
    }


def test_attributes_of_tensors_and_nested_iterators_are_reached(world):
    layer = nn.Linear(1, 1, device=world.device)
    layer.weight.main_grad = torch.ones(1)
    assert strays([layer.parameters()], world.device)[0].startswith("[0][0].main_grad: cpu")


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:`_get_pg_default_device`")
def test_a_state_dict_of_sharded_tensors(world):
    model = FullyShardedDataParallel(nn.Linear(2, 2, device=world.device))
    with model.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        harness.assert_on_device(model.state_dict(), world.device)


def test_the_allow_list(world):
    model = model_with_a_cache(world.device)
    for entry in (
        "blocks[1].rope.cache",
        "*.cache",
        "blocks.1",
        "rope",
        model.blocks[1].rope.cache,
    ):
        harness.assert_on_device(model, world.device, allow=[entry])
    for entry in ("blocks[0]", "ache", "cach"):
        assert len(strays(model, world.device, allow=[entry])) == 1


def test_what_torch_keeps_on_the_cpu_is_no_stray(world):
    model = nn.Linear(1, 1, device=world.device)
    optimizer = torch.optim.NAdam(model.parameters())
    model(torch.ones(1, device=world.device)).backward()
    optimizer.step()
    for view in (optimizer, optimizer.state, {"saved": optimizer.state_dict()}):
        harness.assert_on_device(view, world.device)
    optimizer.state[model.bias]["exp_avg"] = torch.ones(1)
    assert strays(optimizer, world.device) == [f"state[1]['exp_avg']: cpu, expected {world.device}"]
    assert len(strays({"step": torch.tensor(1.0)}, world.device)) == 1


def test_wrappers_bookkeeping_is_no_stray(world):
    for wrap in (nn.parallel.DistributedDataParallel, FullyShardedDataParallel, fully_shard):
        model = wrap(nn.Linear(2, 2, device=world.device))
        model(torch.ones(2, 2, device=world.device)).sum().backward()
        harness.assert_on_device(model, world.device)


def test_a_dtensor_is_held_to_its_local_tensor_and_its_mesh(world):
    sharded = distribute_tensor(torch.ones(4), world.mesh(), [Shard(0)])
    harness.assert_on_device(sharded, world.device)
    sharded._local_tensor = sharded.to_local().cpu()
    assert strays(sharded, world.device) == [f"the tensor: cpu, expected {world.device}"]
    on_cpu_mesh = DTensor.from_local(torch.ones(2), torch.distributed.DeviceMesh("cpu", [0, 1]))
    on_cpu_mesh._local_tensor = torch.ones(2, device=world.device)
    assert strays(on_cpu_mesh, world.device) == [
        f"the tensor: {world.device}, but its mesh is on cpu"
    ]


@pytest.mark.ranks(1, device="cpu")
def test_an_object_without_tensors_is_refused_and_depth_is_no_limit():
    for empty in ([], nn.ReLU(), {"a": None}, iter(())):
        with pytest.raises(AssertionError, match="found no tensor"):
            harness.assert_on_device(empty, "cpu")
    deep = torch.ones(1)
    for _ in range(5000):
        deep = [deep]
    harness.assert_on_device(deep, "cpu")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(3),
        lambda: torch.tensor([1.0, 2.0]),
        lambda: torch.ones(3, device="cuda").cpu()[1:],
        lambda: torch.empty(3, device="meta"),
    ],
)
def test_a_kept_stray_is_named_by_its_line(world, make):
    line = re.escape(f"{__file__}:{make.__code__.co_firstlineno} made a tensor on")
    with pytest.raises(AssertionError, match=line), harness.watch_devices(world.device):
        kept = make()
    with harness.watch_devices(world.device, allow=[kept.device]):
        kept = make()


def test_a_temporary_on_another_ranks_device_is_a_stray(world):
    with pytest.raises(AssertionError) as caught, harness.watch_devices(world.device):
        line = sys._getframe().f_lineno + 1
        torch.zeros(1, device=f"cuda:{1 - world.rank}")
    assert f"{__file__}:{line} made a tensor on cuda:{1 - world.rank}" in str(caught.value)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own look at its inputs
def test_correct_training_leaves_no_stray(world):
    older = torch.ones(4, 2)
    with harness.watch_devices(world.device):
        view_of_older = older[1:]
        model = nn.Sequential(nn.Linear(2, 4), nn.Dropout()).to(world.device)
        fully_shard(model, mesh=world.mesh(1, 2, names=("replicate", "shard")))
        optimizer = torch.optim.Adam(model.parameters())
        model(view_of_older.to(world.device)).sum().backward()
        optimizer.step()
        replica = nn.Linear(2, 2, device=world.device)
        ddp = nn.parallel.DistributedDataParallel(replica, find_unused_parameters=True)
        torch.compile(torch.relu, fullgraph=True)(ddp(older.to(world.device))).sum().backward()
    assert len(optimizer.state) == 2


def test_tensors_on_classes_on_lists_and_in_object_arrays_are_found():
    stray, own = torch.ones(1, device="meta"), torch.ones(1)
    tagged = type("Tagged", (list,), {})([own])
    tagged.extra = stray
    cached = type("Cached", (torch.nn.Linear,), {"cache": stray})(1, 1)
    array = numpy.array([None, None])
    array[0], array[1] = {"a": own}, {"b": stray}
    for holder, path in [(tagged, "extra"), (cached, "cache"), (array, r"flat\[1\]")]:
        with pytest.raises(AssertionError, match=f"{path}.*: meta, expected cpu"):
            harness.assert_on_device(holder, "cpu")
