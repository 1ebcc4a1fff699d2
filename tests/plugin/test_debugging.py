"""pdb in a rank, through a real terminal."""

import signal
import time

import pexpect
import pytest

SOURCE = """
import os, time, pytest, torch, torch.distributed as dist

@pytest.mark.ranks(2, timeout=1)
@pytest.mark.timeout(30)
def test_breakpoint(world):
    x = torch.tensor([world.rank + 1])
    breakpoint()
    dist.all_reduce(x)
    assert x.item() == 42

def halve(x):
    half = x / 2
    assert half.item() < 0.25

@pytest.mark.ranks(2)
def test_failure(world):
    halve(torch.tensor(world.rank))
    dist.barrier()

@pytest.mark.ranks(2)
def test_deadlock(world):
    mine = torch.tensor(world.rank + 7)
    dist.recv(mine, 1 - world.rank)

@pytest.mark.ranks(2)
def test_torchs_own(world):
    dist.breakpoint(1)

@pytest.mark.ranks(2)
def test_crash(world):
    os._exit(3) if world.rank else dist.barrier()

@pytest.mark.ranks(2)
def test_quit(world):
    breakpoint()

def test_never_reached(): pass
"""


@pytest.fixture
def interruptible():
    """A run in the background ignores Ctrl-C, and its children would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_debugging_session(pytester, interruptible):
    pytester.makepyfile(test_it=SOURCE)
    terminal = pytester.spawn_pytest("--pdb --harness-devices=cpu", expect_timeout=90)

    def command(rank, line):
        terminal.expect_exact(f"(Pdb rank {rank}) ")
        terminal.sendline(line)

    first = terminal.expect_exact(["(Pdb rank 0) ", "(Pdb rank 1) "])
    assert b"-> dist.all_reduce(x)" in terminal.before
    time.sleep(1.5)  # longer than the test's timeout
    terminal.sendline("p x * 100")
    terminal.expect_exact(f"tensor([{first + 1}00])")
    command(first, "!time.sleep(1.5)")
    terminal.expect_exact(f"(Pdb rank {first}) ")
    terminal.sendintr()
    terminal.expect_exact("--KeyboardInterrupt--")
    command(first, "!_ = x.fill_(40)")
    command(first, "continue")
    command(1 - first, "!_ = x.fill_(2)")
    command(1 - first, "next")
    terminal.expect_exact("-> assert x.item() == 42")
    command(1 - first, "continue")

    terminal.expect_exact("Raised on rank 1 of 2")
    command(1, "p half + 1")
    terminal.expect_exact("tensor(1.5000)")
    command(1, "dist.barrier()")
    terminal.expect_exact("barrier was called in a post-mortem")
    command(1, "up")
    command(1, "p world.rank * 111")
    terminal.expect_exact("111\r\n")
    command(1, "continue")

    terminal.expect_exact("Deadlock")
    command(0, "p mine")
    terminal.expect_exact("tensor(7)")
    command(0, "os._exit(1)")
    terminal.expect_exact("The debugger of rank 0 has ended")

    command(1, "continue")  # dist.breakpoint(1)

    terminal.expect_exact("exited with status 3")
    assert terminal.expect_exact(["(Pdb) ", "(Pdb rank "]) == 0
    terminal.sendline("continue")

    terminal.expect_exact("(Pdb rank ")
    terminal.sendline("exit()")
    terminal.expect(pexpect.EOF)
    assert b"Quitting debugger" in terminal.before
    assert b"3 failed, 2 passed" in terminal.before


@pytest.mark.parametrize("setting", ["0", ""])
def test_where_there_is_no_terminal(suite, pytester, monkeypatch, setting):
    monkeypatch.setenv("PYTHONBREAKPOINT", setting)
    pytester.makeconftest("def pytest_configure(config): config.workerinput = {'workerid': 'gw0'}")
    result = suite("@pytest.mark.ranks(2)\ndef test_a(): breakpoint()", "-p", "no:xdist")
    result.assert_outcomes(passed=setting == "0", failed=setting != "0")
    assert ("an xdist worker has no terminal. Pass -n 0" in result.stdout.str()) == (setting != "0")
