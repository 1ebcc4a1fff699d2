"""What harness.run raises when a rank goes wrong."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc

import psutil
import pytest
import torch.distributed as dist

import harness
from harness.driver import servers


def report_of(kind, fn, **options):
    with pytest.raises(kind) as caught:
        harness.run(fn, **options)
    assert type(caught.value) is kind
    notes = getattr(caught.value, "__notes__", [])
    return "\n".join([*traceback.format_exception(caught.value), *notes])


class TwoPartError(Exception):
    def __init__(self, left, right):
        super().__init__(f"{left} against {right}")
        self.left = left


def test_the_root_cause_leads_and_blocked_peers_take_one_line():
    def fail_on_two(world):
        if world.rank == 2:
            raise KeyError("the cause")
        dist.barrier()

    report = report_of(KeyError, fail_on_two, world_size=4)
    assert 'raise KeyError("the cause")' in report
    assert "Raised on rank 2 of 4." in report
    assert "As a result, ranks 0-1, 3 " in report
    assert "gloo" not in report


def test_identical_failures_merge_and_different_ones_are_all_shown():
    def fail(world):
        if world.rank == 3:
            raise TypeError("another")
        raise ValueError("the same")

    report = report_of(ValueError, fail, world_size=4)
    assert "Raised on ranks 0-2 of 4." in report
    assert "Also on rank 3: TypeError: another" in report


def test_an_exception_keeps_its_attributes_and_its_cause():
    def fail(world):
        try:
            {}["key"]
        except KeyError as error:
            raise TwoPartError(1, 2) from error

    with pytest.raises(TwoPartError, match="1 against 2") as caught:
        harness.run(fail)
    assert caught.value.left == 1
    assert type(caught.value.__cause__) is KeyError


def test_an_exception_that_cannot_be_pickled_keeps_its_type_and_says_so():
    def fail(world):
        error = ValueError("held a lock")
        error.lock = threading.Lock()
        raise error

    report = report_of(ValueError, fail)
    assert "held a lock" in report
    assert "the exception ValueError cannot be pickled" in report


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: ctypes.string_at(0), "killed by SIGSEGV"),
        (os.abort, "killed by SIGABRT"),
        (lambda: signal.raise_signal(signal.SIGTERM), "killed by SIGTERM"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sys.exit(0), "called sys.exit(0)"),
    ],
)
def test_a_rank_that_dies_after_its_last_collective_fails_with_its_stack(die, words):
    def finish_then_die(world):
        dist.barrier()
        if world.rank == 1:
            die()  # the last line

    report = report_of(harness.RankCrash, finish_then_die)
    assert words in report
    assert "rank 1 of 2" in report
    assert "die()  # the last line" in report


def test_sigkill_is_blamed_on_the_dead_rank_and_not_its_peer():
    def die_early(world):
        if world.rank == 1:
            signal.raise_signal(signal.SIGKILL)
        dist.barrier()

    assert "rank 1 of 2: the process was killed by SIGKILL" in report_of(
        harness.RankCrash, die_early
    )


@pytest.mark.parametrize(
    "stall",
    [lambda: time.sleep(600), lambda: signal.raise_signal(signal.SIGSTOP) or time.sleep(600)],
)
def test_a_timeout_shows_every_stack(stall):
    def hang(world):
        if world.rank == 1:
            stall()  # slow
        if world.rank == 0:
            threading.Event().wait()  # waiting

    report = report_of(harness.RankTimeout, hang, world_size=3, timeout=1)
    assert "ranks 0-1 did not finish within 1 s" in report
    assert report.index("Stack of rank 0") < report.index("# waiting")
    assert report.index("# waiting") < report.index("Stack of rank 1") < report.index("# slow")
    assert "Already ended, rank 2: returned" in report


def test_a_timeout_shows_the_exception_that_a_stuck_rank_had_raised(time_is_up):
    def hang_in_clean_up(world):
        try:
            raise KeyError("the cause")
        finally:
            world.gather(None)
            time_is_up.touch()
            time.sleep(600)

    report = report_of(harness.RankTimeout, hang_in_clean_up)
    assert "ranks 0-1 had raised KeyError: 'the cause'" in report


def test_a_failure_does_not_wait_for_a_slow_peer():
    report = report_of(ZeroDivisionError, lambda world: time.sleep(600 / world.rank))
    assert "Still running, rank 1 had to be stopped" in report


def test_a_killed_fork_server_fails_the_call_and_is_replaced():
    def kill_parent(world):
        dist.barrier()
        if world.rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    assert "fork server" in report_of(harness.RankCrash, kill_parent)
    assert harness.run(lambda world: world.rank) == [0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_killed_server_counts_as_ending_as_soon_as_its_pipes_close():
    for _ in range(200):  # it can be reaped a moment later, which only some tries come before
        with subprocess.Popen(["sleep", "600"], stdout=subprocess.PIPE) as server:
            was_ending = servers._is_ending(server)
            os.kill(server.pid, signal.SIGKILL)
            server.stdout.read()
            assert (was_ending, servers._is_ending(server)) == (False, True)


def test_a_body_that_never_ran_fails():
    def generator(world):
        yield

    async def coroutine(world):
        pass

    assert "returned a generator" in report_of(harness.HarnessError, generator)
    assert "returned a coroutine" in report_of(harness.HarnessError, coroutine)


def test_gather_on_some_ranks_only_is_a_deadlock():
    report = report_of(harness.Deadlock, lambda world: world.rank and world.gather(1))
    assert "rank 0" in report
    assert "world.gather" in report


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_does_not_answer_for_its_rank():
    def fork(world):
        if (child := os.fork()) == 0:
            return "child"
        os.waitpid(child, 0)
        return "rank"

    assert harness.run(fork) == ["rank", "rank"]


def test_an_error_that_is_kept_keeps_nothing_of_its_ranks():
    """pytest-rerunfailures, for one, keeps every failure until the session ends."""
    size = 4_000_000

    def fail(world):
        raise ValueError("x" * size)

    def kept_error():
        with pytest.raises(ValueError, match="xxx") as caught:
            harness.run(fail, fresh=True)
        return caught.value

    kept = [kept_error()]
    gc.collect()
    descriptors = psutil.Process().num_fds()
    tracemalloc.start()
    try:
        kept += [kept_error() for _ in range(2)]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert psutil.Process().num_fds() == descriptors
    assert held < 2.5 * size  # the two messages themselves
