"""A barrier's verdict does not depend on how fast its members are, or on how they wait."""

import time

import pytest
import torch.distributed as dist

import harness
from harness._compat.eager import default_store

pytestmark = pytest.mark.ranks(3, device="cpu")


def is_caught(world, barrier, root):
    call = harness.CollectiveCall("barrier", ranks=(0, 1, 2), root=root)
    try:
        harness.check_collective(world, barrier, call)
    except AssertionError as error:
        assert "of 3 had arrived" in str(error)
        return True
    return False


@pytest.mark.parametrize("root", [0, 2])
def test_a_slow_member_that_does_not_wait_is_caught(world, root):
    def slow(_):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass

    assert is_caught(world, slow, root) == (world.rank != root)


def test_a_barrier_that_leaves_its_wait_for_later_is_caught(world):
    works = []
    caught = is_caught(world, lambda _: works.append(dist.barrier(async_op=True)), root=1)
    works.pop().wait()
    assert any(world.gather(caught))


@pytest.mark.parametrize("way", ["collective", "store", "spinning"])
def test_any_way_to_wait_passes(world, tmp_path, way):
    def in_the_store(_):
        default_store().set(f"{tmp_path}/{world.rank}", "")
        default_store().wait([f"{tmp_path}/{rank}" for rank in range(world.size)])

    def spinning(_):
        (tmp_path / str(world.rank)).touch()
        while len([*tmp_path.iterdir()]) < world.size:
            pass

    barriers = {"collective": lambda _: dist.barrier(), "store": in_the_store, "spinning": spinning}
    assert not is_caught(world, barriers[way], root=1)
