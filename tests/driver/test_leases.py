"""Real processes share a declared inventory of GPUs."""

import os
import select
import signal
import subprocess
import sys
import time

import pytest

import harness
from harness.cuda import gpus
from harness.driver import fleet, leases, sharing

GPUS = ["GPU-aaaa", "GPU-abbb", "GPU-cccc", "GPU-dddd"]
HOLDER = """
import contextlib, sys
from harness.cuda import gpus
from harness.driver import leases

def waiting():
    print("waiting", flush=True)
    return contextlib.nullcontext()

lease = leases.acquire(int(sys.argv[1]), gpus.visible(), waiting)
print(*lease.gpus, flush=True)
sys.stdin.read()
lease.release()
"""
CHURNER = """
import os, random, sys, time
from harness.cuda import gpus
from harness.driver import leases

random.seed(sys.argv[1])
for _ in range(15):
    lease = leases.acquire(random.randint(1, 4), gpus.visible())
    for gpu in lease.gpus:
        os.mkdir(gpu)  # fails if another process has it too
    time.sleep(0.002)
    for gpu in lease.gpus:
        os.rmdir(gpu)
    lease.release()
"""


@pytest.fixture(autouse=True)
def inventory(monkeypatch, tmp_path):
    monkeypatch.setenv("HARNESS_GPUS", ",".join(GPUS))
    monkeypatch.setenv("HARNESS_LEASES", str(tmp_path / "leases"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


class Holder(subprocess.Popen):
    def __init__(self, count, visible=None):
        environment = {**os.environ, **({"CUDA_VISIBLE_DEVICES": visible} if visible else {})}
        command = [sys.executable, "-c", HOLDER, str(count)]
        super().__init__(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def says(self):
        assert select.select([self.stdout], [], [], 60)[0], "it never got its GPUs"
        return self.stdout.readline().decode().split()

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("2, 0", [2, 0]),
        ("GPU-dddd,GPU-ab", [3, 1]),
        ("1,GPU-a,2", [1]),
        ("0,7,1", [0]),
        ("", []),
        ("-1", []),
    ],
)
def test_visible_devices(monkeypatch, chosen, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert gpus.visible() == [GPUS[index] for index in expected]


def test_an_index_and_a_uuid_name_one_gpu_and_a_killed_holder_frees_it():
    with Holder(1, "2") as first:
        assert first.says() == ["GPU-cccc"]
        with Holder(1, "GPU-cc") as second, Holder(1, "2,3") as third:
            assert second.says() == ["waiting"]
            assert third.says() == ["GPU-dddd"]
            first.kill()
            assert second.says() == ["GPU-cccc"]


def test_a_large_request_is_not_overtaken():
    with Holder(1) as small:
        small.says()
        with Holder(4) as large:
            assert large.says() == ["waiting"]
            with Holder(1) as later:
                assert later.says() == ["waiting"]
                small.stdin.close()
                assert large.says() == GPUS
                large.stdin.close()
                assert later.says()[0] in GPUS


def test_a_killed_or_stopped_waiter_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(leases, "_ASLEEP_SECONDS", 0.5)
    with Holder(1) as holder:
        holder.says()
        with Holder(4) as killed, Holder(4) as stopped:
            assert killed.says() == stopped.says() == ["waiting"]
            killed.kill()
            with leases._lock(leases._folder() / "mutex"):
                stopped.send_signal(signal.SIGSTOP)
            lease = leases.acquire(3, GPUS)
            lease.release()
            assert lease.gpus == tuple(GPUS[1:])


def test_many_processes_neither_collide_nor_deadlock(tmp_path):
    commands = [[sys.executable, "-c", CHURNER, str(seed)] for seed in range(5)]
    processes = [subprocess.Popen(command, cwd=tmp_path) for command in commands]
    assert [process.wait(120) for process in processes] == [0] * 5


def test_a_holder_never_waits():
    lease = leases.acquire(3, GPUS)
    try:
        assert leases.acquire(2, GPUS) is lease
        lease.release()
        with pytest.raises(harness.HarnessError, match="could deadlock"):
            leases.acquire(4, GPUS)
    finally:
        lease.release()


LEASE_CPU_RANKS = """
from harness import devices
cpu, cuda = map(devices.named, ("cpu", "cuda"))
for name in ("is_hardware", "candidates", "environment"):
    patch(cpu, name, getattr(cuda, name))
patch(cpu, "count", lambda: len(cuda.candidates(2)))
"""


@pytest.fixture
def leasing_cpu_ranks(monkeypatch):
    """CPU ranks take leases as cuda ranks do, so all but CUDA itself runs for real."""
    exec(LEASE_CPU_RANKS, {"patch": monkeypatch.setattr})
    with fleet.activated(fleet.Fleet(fleet.current().settings)):
        yield


def seen(world):
    return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.mark.usefixtures("leasing_cpu_ranks")
def test_ranks_see_their_lease_and_an_idle_pool_gives_way():
    with Holder(1) as holder:
        holder.says()
        first = harness.run(seen)
        assert [visible for _, visible in first] == ["GPU-abbb,GPU-cccc"] * 2
        assert harness.run(seen) == first
    with Holder(4) as waiter:
        assert waiter.says() == ["waiting"]
        assert waiter.says() == GPUS


@pytest.mark.usefixtures("leasing_cpu_ranks")
def test_a_busy_pool_gives_way_after_its_turn(monkeypatch):
    monkeypatch.setattr(sharing, "TURN_SECONDS", 0.5)
    monkeypatch.setattr(sharing, "REST_SECONDS", 600)
    first = harness.run(seen)
    with Holder(3) as waiter:
        assert waiter.says() == ["waiting"]
        waiter.stdin.close()
        give_up = time.monotonic() + 60
        while harness.run(seen) == first:
            assert time.monotonic() < give_up
        assert waiter.says() == GPUS[:3]


@pytest.mark.thorough
def test_waiting_counts_against_no_timeout(suite, pytester):
    release = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.originalname == "test_waits":
        item.module.holder.stdin.close()  # from now on, it holds for longer than the timeouts
"""
    pytester.makeconftest(f"patch = setattr{LEASE_CPU_RANKS}{release}")
    source = f"""
        from subprocess import PIPE, Popen

        @pytest.mark.ranks(1)
        def test_starts_the_holder(): pass

        def test_holds_every_gpu_for_a_while():
            global holder
            code = {HOLDER.replace(".read()", ".read(); import time; time.sleep(6)")!r}
            holder = Popen([sys.executable, "-c", code, "4"], stdin=PIPE, stdout=PIPE)
            while not holder.stdout.readline().startswith(b"GPU"):
                pass

        @pytest.mark.ranks(2, timeout=5)
        @pytest.mark.timeout(5)
        def test_waits(): dist.barrier()
    """
    result = suite(source, "--durations=0", own_process=True)
    result.assert_outcomes(passed=3)
    result.stdout.re_match_lines([r"([5-9]|\d\d)\.\d+s setup .*test_waits"])
