"""The command that ends a failure gives the same failure."""

import os
import re
import shlex
import subprocess
import sys

import pytest

import harness

SOURCE = """
    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("text", ["it's $(odd) & <long>"])
    @settings(database=None, derandomize=False)
    @given(n=st.integers(0, 1000), data=st.data())
    def test_a(world, text, n, data):
        m = data.draw(st.integers(0, 1000))
        if world.rank == 0:
            with open("examples", "a") as log:
                print(n, m, file=log)
        assert n < 10 or m < 20 or os.path.exists("fixed"), (
            f"FACTS {world.device.type} {world.size} {world.seed} {torch.rand(1).item()} {n} {m}"
        )
"""


def replays(result):
    commands = re.search(r"-+ replay -+\n((pytest .*\n)+)", result.stdout.str())[1]
    return [shlex.split(command)[1:] for command in commands.splitlines()]


def replay_arguments(result):
    (arguments,) = replays(result)
    return arguments


def facts(result):
    return re.search(r"AssertionError: (FACTS .*)", result.stdout.str())[1]


def test_same_device_size_seed_and_example(suite, pytester):
    first = suite(SOURCE, "--harness-devices=simcuda", "--harness-ranks=3", "--junitxml=report.xml")
    assert facts(first).startswith("FACTS cuda 3 ") and facts(first).endswith(" 10 20")
    assert "--harness-example=" in (pytester.path / "report.xml").read_text()
    (pytester.path / "examples").unlink()
    again = suite(None, *replay_arguments(first))
    assert facts(again) == facts(first)
    assert set((pytester.path / "examples").read_text().splitlines()) == {"10 20"}
    (pytester.path / "fixed").touch()
    suite(None, *replay_arguments(first)).assert_outcomes(passed=1)


@pytest.mark.parametrize("body", ["os._exit(3)", "dist.recv(torch.ones(1), 1 - world.rank)"])
def test_crashes_and_deadlocks_have_one_too(suite, body):
    source = f"@pytest.mark.ranks(2, 3)\ndef test_a(world): world.size == 3 or {body}"
    suite(None, *replay_arguments(suite(source))).assert_outcomes(failed=1)


def test_each_bug_has_its_own(suite):
    source = """
        @pytest.mark.ranks(1)
        @settings(database=None, max_examples=100)
        @given(st.integers(-50, 50))
        def test_a(n):
            if n > 10: raise KeyError(n)
            if n < -10: raise ValueError(n)
    """
    outputs = [suite(None, *each).stdout.str() for each in replays(suite(source))]
    errors = [re.search(r"E +(\w+Error: .*)", output)[1] for output in outputs]
    assert sorted(errors) == ["KeyError: 11", "ValueError: -11"]


@pytest.mark.parametrize(
    ("deadline", "body", "error"),
    [
        (None, "if n: data.draw(st.just(world.rank))", "DrawMismatch"),
        (50, "time.sleep(0.1)", "DeadlineExceeded"),  # a busy machine keeps no deadline
    ],
)
def test_failures_that_no_rank_raises_have_their_example(suite, deadline, body, error):
    source = f"""
        @pytest.mark.ranks(2)
        @settings(database=None, deadline={deadline}, phases=["generate"])
        @given(n=st.integers(0, 3), data=st.data())
        def test_a(world, n, data):
            {body}
    """
    arguments = replay_arguments(suite(source))
    assert any(word.startswith("--harness-example=") for word in arguments)
    assert error in suite(None, *arguments).stdout.str()


def test_strings_hash_alike_in_every_run():
    environment = {"PYTHONHASHSEED": "0", **os.environ}
    printed = subprocess.check_output([sys.executable, "-c", "print(hash('a'))"], env=environment)
    assert harness.run(lambda world: hash("a")) == [int(printed)] * 2


def test_sizes_and_seed_can_be_overridden(suite):
    source = "@pytest.mark.ranks(2, 4)\ndef test_a(world): assert world.seed == 7"
    result = suite(source, "-v", "--harness-ranks", "1, 3", "--harness-seed=7")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*test_a[[]cpu-ws1] PASSED*", "*test_a[[]cpu-ws3] PASSED*"])
    suite(None, "--harness-ranks=0").stderr.fnmatch_lines(["*--harness-ranks: *from 1 to 256*"])
