"""A rank that dies between tasks counts as dead before the fork server has said so."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from harness.driver import deaths, fleet
from harness.driver.crew import State
from harness.driver.listener import Listener
from harness.options import parse_options
from harness.protocol import CallFunction, RunTask
from harness.wire.parcels import pack

OPTIONS = parse_options(2, {"fresh": True})


TELL_PID = CallFunction(0, OPTIONS, pack(lambda world: os.getpid(), "it"), pack(((), {}), "none"))


def pids_in(results):
    return [each and each.open() for each in results]


@pytest.fixture
def crew():
    taken = fleet.current().take(OPTIONS, Listener())
    yield taken
    taken.close()
    fleet.current().give_back(taken)


@contextlib.contextmanager
def killed_unreported(pid):
    """The fork server is stopped, so it can neither reap the rank nor write to its lifeline."""
    server = psutil.Process(pid).parent()
    server.suspend()
    try:
        os.waitid(os.P_PID, server.pid, os.WSTOPPED | os.WNOWAIT)
        os.kill(pid, signal.SIGKILL)
        yield
    finally:
        server.resume()


def test_a_crew_is_not_ready_once_a_rank_has_been_sent_sigkill(crew):
    pids = pids_in(crew.run(RunTask(TELL_PID), Listener(), OPTIONS))
    assert crew.is_ready()
    with killed_unreported(pids[1]):
        assert not crew.is_ready()


def test_only_the_survivors_clean_up_and_the_late_report_fails_nothing(crew):
    pids = pids_in(crew.run(RunTask(TELL_PID), Listener(), OPTIONS))
    victim = psutil.Process(pids[1])
    with killed_unreported(pids[1]):
        crew.accept_idle_deaths()
        assert crew.state is State.BROKEN
        assert pids_in(crew.clean_up(TELL_PID, Listener(), OPTIONS)) == [pids[0], None]
    psutil.wait_procs([victim], 60)
    assert pids_in(crew.clean_up(TELL_PID, Listener(), OPTIONS)) == [pids[0], None]


@pytest.mark.parametrize("ending", ["kill", "terminate", "exit"])
def test_each_way_to_die_shows_before_the_process_is_reaped_and_after(ending):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert not deaths.is_dying(process.pid)
        if ending == "kill":
            process.kill()
        else:
            process.terminate() if ending == "terminate" else process.stdin.close()
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert deaths.is_dying(process.pid)
    assert deaths.is_dying(process.pid)
