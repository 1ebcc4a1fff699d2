"""harness.run and RankPool."""

import importlib
import os
import random
import sys
import threading
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

import harness


def pid(world):
    return os.getpid()


def summed(world, value=1):
    total = torch.tensor(value * (world.rank + 1))
    dist.all_reduce(total)
    return total.item()


def test_results_come_in_rank_order():
    offset = 10
    results = harness.run(
        lambda w, a, b: w.rank + offset + a * b, 2, world_size=3, kwargs={"b": 50}
    )
    assert results == [110, 111, 112]


def test_tensors_keep_their_layout_and_their_sharing():
    base = torch.arange(6.0, requires_grad=False).reshape(2, 3)

    def write_through_view(world, whole, column):
        column.fill_(world.rank)
        return whole, column

    whole, column = harness.run(write_through_view, base, base[:, 1])[1]
    assert whole.tolist() == [[0, 1, 2], [3, 1, 5]]
    assert (column.stride(), column.storage_offset()) == ((3,), 1)


def test_gradients_rare_dtypes_and_ops_travel():
    weight = torch.ones(2, requires_grad=True)
    (weight * 3).sum().backward()
    sent = weight, torch.ones(2).to(torch.float8_e4m3fn), torch.ops.aten.add.Tensor
    weight, small, op = harness.run(lambda world, *values: values, *sent)[1]
    assert (weight.grad.tolist(), small.float().tolist(), op) == ([3, 3], [1, 1], sent[2])
    devices = harness.run(lambda world: world.device, device="simcuda")
    assert devices == [torch.device("cuda:0"), torch.device("cuda:1")]


def test_a_closure_may_use_torchs_special_modules():
    aten = torch.ops.aten

    def look(world):
        total = torch.ops.aten.add(aten.ones([1]), 1).item()
        return total, torch.backends.cudnn.benchmark, torch._dynamo.config.verbose

    assert harness.run(look) == [(2, False, False)] * 2


def test_ranks_stay_warm_unless_fresh_ones_are_asked_for():
    first = harness.run(pid)
    assert harness.run(pid) == first
    assert not set(harness.run(pid, fresh=True)) & set(first)
    assert os.getpid() not in first


def test_a_pool_reuses_its_ranks_replaces_them_after_a_failure_and_stops_them():
    with harness.RankPool(3) as pool:
        first = pool.run(pid)
        assert pool.run(summed, 2) == [12, 12, 12]
        assert pool.run(pid) == first
        with pytest.raises(ZeroDivisionError):
            pool.run(lambda world: summed(world) if world.rank else 1 / 0)
        second = pool.run(pid)
        assert pool.run(summed) == [6, 6, 6]
    assert not set(first) & set(second)
    assert not any(map(psutil.pid_exists, first + second))
    with pytest.raises(harness.HarnessError, match="closed"):
        pool.run(pid)


def test_a_rank_that_died_while_idle_is_replaced():
    victim = psutil.Process(harness.run(pid)[1])
    victim.kill()
    victim.wait()
    harness.run(pid, world_size=1, fresh=True)  # by now the fork server has reported the death
    assert harness.run(summed) == [3, 3]


def test_idle_ranks_are_capped():
    pids = [each for size in (5, 6, 7) for each in harness.run(pid, world_size=size)]
    assert [psutil.pid_exists(each) for each in pids] == [False] * 5 + [True] * 13


def test_threads_get_ranks_of_their_own():
    results = {}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: harness.run(summed, n)}))
        for n in (1, 2, 3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: [3, 3], 2: [6, 6], 3: [9, 9]}


def test_ranks_see_torchruns_variables(monkeypatch):
    monkeypatch.setenv("RANK", "77")
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
    seen = harness.run(lambda world: [os.environ[name] for name in names])
    assert seen == [["0", "0", "2", "2", "127.0.0.1"], ["1", "1", "2", "2", "127.0.0.1"]]


def test_ranks_listen_on_loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")

    def addresses(world):
        return {c.laddr.ip for c in psutil.Process().net_connections("tcp")}

    for seen in harness.run(addresses, fresh=True):
        assert {address.removeprefix("::ffff:") for address in seen} == {"127.0.0.1"}


def test_without_init_the_code_makes_its_own_group_each_time():
    def train(world):
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        total = summed(world)
        dist.destroy_process_group()
        return total

    assert [harness.run(train, init=False) for _ in range(2)] == [[3, 3]] * 2


def test_backend_option():
    assert (
        harness.run(lambda w: (w.backend, summed(w)), backend="cpu:gloo") == [("cpu:gloo", 3)] * 2
    )
    with pytest.raises(ValueError, match=r"no backend 'glue'.*gloo"):
        harness.run(pid, backend="glue")


def test_seeds_differ_by_rank_and_repeat_by_call():
    def numbers(world):
        return world.seed, (random.random(), np.random.rand(), torch.rand(()).item())

    (seed0, drawn0), (seed1, drawn1) = first = harness.run(numbers)
    assert seed0 == seed1
    assert all(a != b for a, b in zip(drawn0, drawn1, strict=True))
    assert harness.run(numbers) == harness.run(numbers, fresh=True) == first


def test_ranks_mirror_the_driver_and_forget_their_own_changes(monkeypatch, tmp_path):
    def look_then_meddle(world):
        seen = os.environ.get("COLOUR"), os.getcwd(), str(tmp_path) in sys.path
        os.environ["COLOUR"] = "meddled"
        os.chdir("/")
        return seen

    before = harness.run(look_then_meddle)[1]
    with monkeypatch.context() as patch:
        patch.setenv("COLOUR", "red")
        patch.chdir(tmp_path)
        patch.syspath_prepend(tmp_path)
        for _ in range(2):
            assert harness.run(look_then_meddle)[1] == ("red", str(tmp_path), True)
    assert harness.run(look_then_meddle)[1] == before == (None, os.getcwd(), False)


def test_a_reloaded_module_is_not_stale_in_the_ranks(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    source = tmp_path / "being_edited.py"
    source.write_text("def answer(world): return 'old'")
    module = importlib.import_module("being_edited")
    assert harness.run(module.answer) == ["old", "old"]
    source.write_text("def answer(world): return 'edited'")
    assert harness.run(importlib.reload(module).answer) == ["edited", "edited"]


def test_warnings_obey_the_drivers_filters_and_arrive_once():
    def warn(world):
        warnings.warn("careful", FutureWarning, stacklevel=1)

    with pytest.warns(FutureWarning, match="careful") as caught:
        harness.run(warn)
    assert len(caught) == 1
    with pytest.raises(FutureWarning):
        harness.run(warn)


def test_output_is_prefixed(capsys):
    harness.run(lambda world: print("é", world.rank, end=""))
    assert sorted(capsys.readouterr().out.splitlines()) == ["[rank 0] é 0", "[rank 1] é 1"]


def test_gather_and_meshes():
    def use(world):
        mesh = world.mesh(-1, 2, names=("dp", "tp"))
        assert world.mesh(2, 2, names=["dp", "tp"]) is mesh
        with pytest.raises(ValueError, match="does not cover 4 ranks"):
            world.mesh(3)
        return world.gather(mesh["tp"].get_local_rank())

    assert harness.run(use, world_size=4) == [[0, 1, 0, 1]] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "from 1 to 256, not 0"),
        ({"world_size": 257}, "from 1 to 256, not 257"),
        ({"world_size": "2"}, "without the quotes"),
        ({"world_size": True}, "must be an int"),
        ({"device": "tpu"}, "unknown device 'tpu': choose from cpu, cuda, simcuda"),
        ({"device": "cuda:0"}, "Leave the index out"),
        ({"timeout": 0}, "above 0 seconds"),
        ({"timeout": "5"}, "number of seconds"),
        ({"fresh": "yes"}, "True or False"),
        ({"timout": 5}, "Did you mean 'timeout'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        harness.run(pid, **options)


def test_too_few_gpus_never_falls_back_to_cpu():
    present = torch.cuda.device_count()
    with pytest.raises(harness.DeviceUnavailable, match=f"needs 256 GPUs, {present} present"):
        harness.run(pid, world_size=256, device="cuda")


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(harness.PicklingError, match=r"argument 2 \(a lock\)"):
        harness.run(summed, 1, lock)
    with pytest.raises(harness.PicklingError, match="argument 'value'"):
        harness.run(summed, kwargs={"value": lock})
    with pytest.raises(harness.PicklingError, match=r"the function .*<lambda>"):
        harness.run(lambda world: lock)
    with pytest.raises(harness.PicklingError, match=r"the result of the function .*lock"):
        harness.run(lambda world: threading.Lock())
