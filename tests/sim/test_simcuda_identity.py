"""On simcuda, tensors and what is saved of them are CUDA's, for torch's own code too."""

import copy
import io
import os
import pickle
import pickletools
import subprocess
import sys
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import harness

on_both = pytest.mark.ranks(2, device=["simcuda", "cuda"])


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def words_in_pickle(data):
    return {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}


@on_both
def test_everything_says_cuda(world):
    x = torch.ones(2, device="cuda")
    assert x.device == world.device == torch.device(f"cuda:{world.rank}")
    assert (x.is_cuda, x.cpu().is_cuda, x.get_device()) == (True, False, world.rank)
    assert (x.type(), x.untyped_storage().is_cuda) == ("torch.cuda.FloatTensor", True)
    assert repr(x) == f"tensor([1., 1.], device='cuda:{world.rank}')"
    assert (world.backend, dist.get_backend(), world.mesh().device_type) == ("nccl", "nccl", "cuda")
    assert nn.LSTM(2, 2).cuda()(x[None])[0].is_cuda


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@on_both
def test_what_is_made_from_a_tensor_stays_on_its_device_whichever_is_current(world):
    other = torch.device("cuda", 1 - world.rank)
    x = torch.ones(2, device=other)
    x[0], x[[1]] = 2.0, 3
    made = {
        "new": x.new([1]),
        "new_tensor": x.new_tensor(1),
        "new_zeros": x.new_zeros(1),
        "like": torch.rand_like(x),
        "as_tensor": torch.as_tensor(x, dtype=torch.half),
        "asarray": torch.asarray(x, copy=True),
        "type": x.type(torch.half),
        "type_as": x.cpu().type_as(x),
        "indexed": x[[0]],
        "where": torch.where(x > 0, 1.0, 0.0),
        "dropout": nn.functional.dropout(x),
        "deepcopy": copy.deepcopy(x),
        "storage": x.untyped_storage().clone(),
        "sparse": torch.sparse_coo_tensor(x.new_zeros(1, 2).long(), x, (2,)),
        "dlpack": torch.utils.dlpack.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    }
    assert {name for name, each in made.items() if each.device != other} == set()


@on_both
def test_a_checkpoint_is_the_one_that_a_gpu_writes(world):
    model = nn.Linear(2, 2).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, device="cuda")).sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "device": world.device,
        "random": torch.cuda.get_rng_state_all(),
        "pinned": torch.ones(1).pin_memory(),
        "sharded": distribute_tensor(torch.arange(4.0), world.mesh(), [Shard(0)]),
    }
    data = saved(state)
    words = words_in_pickle(zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl"))
    assert f"cuda:{world.rank}" in words
    assert [word for word in words if "harness" in word or "sim" in word] == []
    loaded = torch.load(io.BytesIO(data), weights_only=True)
    assert loaded["model"]["weight"].device == loaded["device"] == world.device
    assert torch.equal(loaded["model"]["weight"], model.weight)
    assert isinstance(loaded["sharded"], DTensor)

    data = saved(model.weight)
    for place, expected in ((None, world.device), ({str(world.device): "cuda:0"}, "cuda:0")):
        assert torch.load(io.BytesIO(data), map_location=place).device == torch.device(expected)
    with pytest.raises(RuntimeError, match=r"device_count\(\) is 2"):
        torch.load(io.BytesIO(data), map_location="cuda:2")


@on_both
def test_a_distributed_checkpoint_has_no_trace_of_the_simulator(world, tmp_path):
    whole = torch.arange(4.0)
    dcp.save({"w": distribute_tensor(whole, world.mesh(), [Shard(0)])}, checkpoint_id=tmp_path)
    metadata = words_in_pickle((tmp_path / ".metadata").read_bytes())
    assert [word for word in metadata if word.startswith(("harness", "sim"))] == []
    dcp.load(into := {"w": torch.zeros(4, device="cuda")}, checkpoint_id=tmp_path)
    assert into["w"].tolist() == whole.tolist()


@on_both
def test_generators_and_legacy_types_are_pickled_under_torchs_names(world):
    generator = torch.Generator("cuda").manual_seed(3)
    torch.rand(1, device="cuda", generator=generator)
    data = pickle.dumps((generator, torch.cuda.FloatTensor))
    assert b"harness" not in data
    twin, legacy_type = pickle.loads(data)
    assert legacy_type is torch.cuda.FloatTensor
    draws = [torch.rand(2, device="cuda", generator=each).tolist() for each in (generator, twin)]
    assert draws[0] == draws[1]


@on_both
def test_dlpack_shares_memory_within_torch(world):
    x = torch.zeros(2, device="cuda")
    torch.from_dlpack(x).add_(1)
    assert x.tolist() == [1, 1]


@pytest.mark.ranks(2, device="simcuda")
def test_no_other_library_is_handed_the_memory_as_a_gpus(world):
    import numpy

    x = torch.zeros(2, device="cuda")
    with pytest.raises(AttributeError, match="simcuda tensor has no __cuda_array_interface__"):
        _ = x.__cuda_array_interface__
    with pytest.raises((RuntimeError, BufferError), match="device"):
        numpy.from_dlpack(x)


@pytest.mark.ranks(2, device="simcuda")
def test_real_gpus_are_hidden_and_errors_name_simcuda(world):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    with pytest.raises(RuntimeError, match=r"there is no cuda:2\. The simcuda machine"):
        torch.ones(1, device="cuda:2")
    with pytest.raises(RuntimeError, match="Expected a 'cuda' device type for generator"):
        torch.rand(1, device="cuda", generator=torch.Generator())


def _values(world):
    x = torch.full((2,), float(world.rank), device=world.device)
    generator = torch.Generator("cuda").manual_seed(5)
    return (
        x,
        x.device,
        torch.cuda.HalfTensor,
        generator,
        saved(x),
        torch.cuda.get_device_properties(),
    )


def test_values_and_checkpoints_reach_a_process_without_the_simulator():
    _, (x, device, legacy_type, generator, data, properties) = harness.run(
        _values, world_size=2, device="simcuda"
    )
    assert (x.device.type, x.tolist(), device) == ("cpu", [1, 1], torch.device("cuda:1"))
    assert (legacy_type, generator.initial_seed(), properties.major) == (
        torch.cuda.HalfTensor,
        5,
        8,
    )
    tags = []
    loaded = torch.load(io.BytesIO(data), map_location=lambda host, tag: tags.append(tag) or host)
    assert (tags, loaded.tolist()) == (["cuda:1"], [1, 1])


def test_torch_still_lets_a_backend_take_the_name_cuda():
    code = """if True:
        import torch
        real = torch.device("cuda")
        torch._C._rename_privateuse1_backend("CUDA")
        assert torch.device("cuda") != real and torch.device("cuda").type == "cuda"
    """
    attempt = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert attempt.returncode == 0, (
        f"torch {torch.__version__} has closed the loophole on which simcuda rests: its spare type "
        "of device can no longer be renamed 'CUDA'. The simulator "
        f"needs another way to set the name, such as a few lines of C++.\n{attempt.stderr}"
    )


@pytest.mark.ranks(2, device="simcuda")
def test_where_the_name_cannot_be_taken_the_error_says_so(world):
    from harness.sim.torch_api import identity

    with pytest.raises(harness.HarnessError, match=r"simcuda cannot start.*take the name 'cuda'"):
        identity.take_the_name_cuda()  # torch allows one renaming, and this rank has had it
