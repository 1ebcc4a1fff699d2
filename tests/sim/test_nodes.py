"""``nodes=`` spreads a test's ranks over simulated machines."""

import os
import platform
import socket
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import reduce_tensor

import harness


@pytest.mark.ranks(4, nodes=2, device=["cpu", "simcuda"])
def test_a_node_has_its_own_name_and_folder(world):
    node, local = divmod(world.rank, 2)
    names = "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "NODE_RANK"
    assert [int(os.environ[name]) for name in names] == [local, 2, node, node]
    assert {socket.gethostname(), socket.getfqdn(), platform.node()} == {f"sim-node{node}"}
    assert socket.gethostbyname(f"sim-node{1 - node}") == "127.0.0.1"
    assert socket.getfqdn(name="sim-node1") == "sim-node1"
    store = dist.TCPStore("sim-node0", int(os.environ["MASTER_PORT"]))
    assert store.host == "127.0.0.1"
    folders = world.gather(tempfile.gettempdir())
    assert folders[0] == folders[1] != folders[2] == folders[3]
    dist.all_reduce(x := torch.ones(1, device=world.device))
    assert x.item() == 4


@pytest.mark.ranks(4, nodes=2, device="simcuda")
def test_a_node_has_its_own_gpus(world):
    assert (world.device.index, torch.cuda.device_count()) == (world.rank % 2, 2)
    assert len({*world.gather(str(torch.cuda.get_device_properties().uuid))}) == 4
    if world.rank >= 2:
        with pytest.raises(RuntimeError, match=r"invalid device ordinal.*LOCAL_RANK"):
            torch.cuda.set_device(dist.get_rank())


@pytest.mark.ranks(4, nodes=2, device="simcuda")
def test_a_tensor_is_shared_only_within_its_node(world):
    x = torch.ones(3, device=world.device)
    handles = world.gather([reduce_tensor(x) for _ in range(3)] if world.rank == 0 else None)[0]
    if world.rank:
        rebuild, arguments = handles[world.rank - 1]
        if world.rank == 1:
            assert rebuild(*arguments).tolist() == [1, 1, 1]
        else:
            with pytest.raises(RuntimeError, match="on another node"):
                rebuild(*arguments)
    world.gather(None)


@pytest.mark.ranks(2, nodes=2, device="simcuda", gpu_memory="16MiB")
def test_the_first_gpus_of_two_nodes_share_no_memory(world):
    most = torch.empty(12 * 2**20, dtype=torch.uint8, device="cuda:0")
    assert world.gather(most.device.index) == [0, 0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nodes": 0}, "at least 1"),
        ({"nodes": 3}, "4 ranks cannot be spread evenly over 3"),
        ({"nodes": "2"}, "must be an int"),
        ({"nodes": 2, "device": "cuda"}, "cannot apply on cuda"),
    ],
)
def test_bad_nodes_are_refused(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        harness.RankPool(4, **options)
