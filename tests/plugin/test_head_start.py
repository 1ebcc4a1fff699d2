"""When the fork server starts, and how much it imports. Neither may change a verdict."""

import pytest

from harness.plugin.local.collection import scanning

MARKED = """
import pytest

@pytest.mark.ranks(2)
def test_marked(): pass

def test_plain(): pass

class TestMixed:
    @pytest.mark.ranks(2)
    def test_marked(self): pass
    def test_plain(self): pass

@pytest.mark.ranks(2)
class TestDecorated:
    def test_it(self): pass

class TestAssigned:
    pytestmark = [pytest.mark.ranks(2)]
    def test_it(self): pass
"""
# Every fork server that the pytest process has had by the time it reads its conftest.
NOTING_SERVERS = "import os, psutil\nEARLY = [each.pid for each in psutil.Process().children()]\n"


@pytest.fixture(autouse=True)
def outside_xdist(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


@pytest.mark.parametrize(
    ("selection", "is_marked"),
    [
        ("", True),
        ("test_marked", True),
        ("test_plain", False),
        ("test_absent", False),
        ("TestMixed", True),
        ("TestMixed test_marked", True),
        ("TestMixed test_plain", False),
        ("TestDecorated test_it", True),
        ("TestAssigned test_it", True),
    ],
)
def test_a_node_id_is_read_from_the_text(tmp_path, selection, is_marked):
    (path := tmp_path / "test_it.py").write_text(MARKED)
    assert scanning.selects_marked(path, selection.split()) == is_marked


@pytest.mark.parametrize(
    ("source", "is_plain"),
    [
        ("import os, torch.distributed as dist\nfrom hypothesis import strategies", True),
        ("import torch\ntorch.optim.SGD", False),
        ("def test_it(world): world.mesh()", False),
        ("import harness\nharness.check_training", False),
        ("import my_models", False),
        ("from . import helpers", False),
        ("import (", False),
    ],
)
def test_what_suggests_the_slow_imports(tmp_path, source, is_plain):
    (path := tmp_path / "test_it.py").write_text(source)
    assert scanning.needs_only_plain_torch(path) == is_plain


@pytest.mark.parametrize("option", ["-k=absent", "--collect-only", "--fixtures", "--setup-plan"])
def test_a_run_that_calls_no_marked_test_starts_nothing(pytester, option):
    at_the_end = "def pytest_unconfigure(): print('servers:', EARLY + psutil.Process().children())"
    pytester.makeconftest(NOTING_SERVERS + at_the_end)
    pytester.makepyfile(test_it=MARKED)
    result = pytester.runpytest_subprocess("test_it.py", option, "--harness-devices=cpu")
    assert "servers: []" in result.outlines


def test_an_unmarked_test_beside_marked_ones_starts_nothing(pytester):
    pytester.makeconftest(NOTING_SERVERS)
    check = "\ndef test_alone(): import conftest as c; assert c.EARLY == []"
    pytester.makepyfile(test_it=f"{MARKED}{check}; assert c.psutil.Process().children() == []")
    result = pytester.runpytest_subprocess("test_it.py::test_alone", "--harness-devices=cpu")
    result.assert_outcomes(passed=1)


def test_ranks_come_from_the_early_server_and_a_wrong_guess_is_mended(pytester):
    pytester.makeconftest(NOTING_SERVERS)
    pytester.makepyfile(
        test_it="""
        import os, sys, time, pytest
        DYNAMO = "torch._dy" + "namo"

        class Slow:
            def find_spec(self, name, *_):
                time.sleep(3 * (name == DYNAMO + ".config"))

        @pytest.fixture
        def early(): return sys.modules["conftest"].EARLY

        @pytest.mark.ranks(1, timeout=3, fresh=True)
        def test_first(early):
            assert [os.getppid()] == early and DYNAMO not in sys.modules
            sys.meta_path.insert(0, Slow())
            __import__(DYNAMO)

        @pytest.mark.ranks(1, fresh=True)
        def test_second():
            assert DYNAMO in sys.modules
        """
    )
    arguments = "test_it.py::test_first", "test_it.py::test_second", "-Werror"
    pytester.runpytest_subprocess(*arguments, "--harness-devices=cpu").assert_outcomes(passed=2)


def test_simcuda_starts_without_dynamo_and_adapts_it_when_it_comes(pytester):
    pytester.makepyfile(
        test_it="""
        import sys, pytest, torch

        @pytest.mark.ranks(1, device="simcuda")
        def test_it():
            assert "torch._dy" + "namo" not in sys.modules
            doubled = getattr(torch, "com" + "pile")(lambda x: x * 2, fullgraph=True)
            assert doubled(torch.ones(2, device="cuda")).tolist() == [2, 2]
        """
    )
    pytester.runpytest_subprocess("test_it.py::test_it").assert_outcomes(passed=1)


def test_torch_is_imported_under_the_variables_that_a_conftest_sets(pytester):
    pytester.makeconftest(f"{NOTING_SERVERS}os.environ['TORCH_DISTRIBUTED_DEBUG'] = 'INFO'")
    pytester.makepyfile(
        test_it="""
        import psutil, pytest

        @pytest.mark.ranks(1)
        def test_it():
            import torch.distributed as dist
            assert dist.get_debug_level() == dist.DebugLevel.INFO

        def test_the_early_server_is_gone():
            import conftest
            assert conftest.EARLY and not any(map(psutil.pid_exists, conftest.EARLY))
        """
    )
    pytester.runpytest_subprocess("test_it.py", "--harness-devices=cpu").assert_outcomes(passed=2)
