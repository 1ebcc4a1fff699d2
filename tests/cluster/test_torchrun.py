"""Two nodes on this machine, on loopback, each started by its own torchrun."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from harness.cluster import channel
from harness.driver.hosts import LocalHost, Machines

SUITE = """
import os, signal, time
import pytest, torch, torch.distributed as dist
from hypothesis import given, strategies as st
import harness

pytestmark = pytest.mark.ranks(4)

def test_01_ranks_are_spread(world):
    place = [os.environ[name] for name in ("NODE", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    assert place == [str(n) for n in (world.rank // 2, world.rank // 2, world.rank % 2, 2)]
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == 4

@pytest.mark.ranks(4, device="simcuda", verify=True)
def test_02_training(world):
    assert world.device.index == world.rank % 2
    wrap = lambda model, world: torch.nn.parallel.DistributedDataParallel(model.to(world.device))
    harness.check_training(world, lambda: torch.nn.Linear(2, 2), wrap, torch.randn(4, 2))

@given(st.integers(0, 100))
def test_03_shrinks(world, n):
    print("from afar")
    assert world.rank < 3 or n < 17

def test_04_mismatch(world):
    dist.all_reduce(torch.ones(2 + (world.rank == 3)))

def test_05_deadlock(world):
    dist.recv(torch.ones(1), (world.rank + 2) % 4)

def test_06_crash(world):
    if world.rank == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    dist.barrier()

@pytest.mark.ranks(2, timeout=1)
def test_07_timeout(world):
    time.sleep(600 * world.rank)

def test_08_a_slow_rank_is_not_accused(world):
    time.sleep(0.5 * (world.rank == 3))
    dist.barrier()

@pytest.mark.ranks(2, init=False)
def test_09_own_group(world):
    dist.init_process_group("gloo")
    dist.barrier()
"""
LOSING = """
import os, signal
import psutil, pytest, torch.distributed as dist

@pytest.mark.ranks(1)
def test_0(): raise KeyError("reported all the same")

@pytest.mark.ranks(2)
def test_1(world):
    if world.rank:
        agent = psutil.Process().parent().parent()
        assert "pytest" in agent.cmdline()
        agent.kill()
        signal.pause()
    dist.barrier()

def test_2(): pass
"""
KEY = "a key of sufficient length"


@pytest.fixture
def torchrun(pytester):
    """Runs the suite on two nodes, and returns each one's exit status and output."""

    def run(source, keys=(KEY, KEY), processes=1):
        pytester.makepyfile(test_it=source)
        # torchrun takes only a number. Bound but not listening, this keeps others off that port.
        reservation = stack.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        nodes = []
        for node, key in enumerate(keys):
            command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
            command += [f"--node-rank={node}", f"--nproc-per-node={processes}"]
            command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
            command += ["-m", "pytest", "-v", "--tb=short", "--harness-devices=cpu,simcuda"]
            command += ["-k", "cpu or training or test_2", f"--junitxml=report{node}.xml"]
            own = {"HARNESS_KEY": key, "NODE": str(node), "COLUMNS": "200"}
            with (pytester.path / f"output{node}").open("w") as output:
                nodes.append(
                    subprocess.Popen(command, env=os.environ | own, stdout=output, stderr=output)
                )
        stack.callback(stop, nodes)
        return [
            (node.wait(300), (pytester.path / f"output{index}").read_text())
            for index, node in enumerate(nodes)
        ]

    def stop(nodes):
        for node in nodes:
            if node.poll() is None:
                for process in (*psutil.Process(node.pid).children(recursive=True), node):
                    process.kill()
                node.wait()

    with contextlib.ExitStack() as stack:
        yield run


def test_one_report_and_one_exit_status(torchrun, pytester):
    (status, report), (other_status, other_output) = torchrun(SUITE, processes=2)
    pytest.LineMatcher(report.splitlines()).fnmatch_lines(
        [
            "harness: torch *, 2 nodes",
            "E*Raised on rank 3 of 4.",
            "E*n=17,",
            "*Captured stdout rank 3 call*",
            "from afar",
            "E*CollectiveMismatch: ranks 0-3 disagree on the shape*",
            "E*Deadlock*",
            "E*RankCrash: rank 2 of 4: the process was killed by SIGSEGV",
            "E*RankTimeout: rank 1 did not finish within 1 s.",
            "*time.sleep(600 * world.rank)",
            "*= 5 failed, 4 passed*",
        ]
    )
    assert report.count("test session starts") == 1 and "test session" not in other_output
    assert status == other_status == 1
    assert [path.name for path in pytester.path.glob("*.xml")] == ["report0.xml"]


@pytest.mark.thorough
def test_a_lost_node_ends_the_run(torchrun):
    (status, report), _ = torchrun(LOSING)
    assert status and "test_2" not in report.partition("collected")[2]
    pytest.LineMatcher(report.splitlines()).fnmatch_lines(
        ["E*KeyError: *reported all the same*", "*Exit: node 1 (*) was lost: its conn*"]
    )


@pytest.mark.thorough
def test_nodes_with_different_keys_never_start(torchrun):
    for status, output in torchrun(LOSING, keys=(KEY, KEY.upper())):
        assert status and "have the same HARNESS_KEY" in output and "collected" not in output


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("a stranger's bytes were unpickled",)


def test_strangers_are_dropped_and_the_owner_still_gets_in():
    key = KEY.encode()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, accepted = listener.getsockname(), []
        server = threading.Thread(target=lambda: accepted.append(channel.accept(listener, key, 60)))
        server.start()
        with socket.create_connection(address) as stranger:
            stranger.sendall(pickle.dumps(Bomb()).ljust(200))
        with pytest.raises(channel.NotAuthentic):
            channel.connect(address, key.upper())
        with channel.connect(address, key) as owner:
            server.join()
            with accepted[0] as served:
                assert served.getpeername() == owner.getsockname()


def test_a_server_without_the_key_is_refused():
    def pretend():
        with listener.accept()[0] as connection:
            connection.sendall(bytes(32))
            connection.recv(32, socket.MSG_WAITALL)
            connection.sendall(connection.recv(32, socket.MSG_WAITALL))  # the caller's own proof

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := threading.Thread(target=pretend)).start()
        with pytest.raises(channel.NotAuthentic, match="another key"):
            channel.connect(listener.getsockname(), KEY.encode())
        server.join()


def test_the_key_file(monkeypatch, tmp_path):
    monkeypatch.delenv("HARNESS_KEY", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert channel.shared_key() == channel.shared_key()
    (tmp_path / "sharding-harness/key").chmod(0o644)
    with pytest.raises(Exception, match="chmod 600"):
        channel.shared_key()
    monkeypatch.setenv("HARNESS_KEY", "short")
    with pytest.raises(Exception, match="at least 16 characters"):
        channel.shared_key()


@pytest.mark.parametrize(("size", "nodes"), [(1, [0]), (2, [0, 1]), (7, [0, 0, 0, 1, 1, 2, 2])])
def test_seats(size, nodes):
    seats = Machines([LocalHost()] * 3).seats(size)
    assert [seat.node for seat in seats] == nodes
    assert [seat.rank for seat in seats] == list(range(size))


def test_nodes_never_run_marked_tests_apart_by_accident(suite, pytester, monkeypatch):
    launch = {"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    for name, value in {**launch, "TORCHELASTIC_RUN_ID": "a", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    source = "two = getattr(pytest.mark, 'ranks')(2)\n@two\ndef test_a(): pass"
    suite(source).stderr.fnmatch_lines(["*nodes did not join. Pass --harness-torchrun=true*"])
    suite(None, "--harness-torchrun=false").assert_outcomes(passed=1)
