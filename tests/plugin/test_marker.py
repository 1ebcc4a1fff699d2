"""The marker, the options, and pytest's usual features on marked tests."""

from xml.etree import ElementTree

import pytest
import torch

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def ids(result):
    return [line.partition("::")[2] for line in result.outlines if "::" in line]


def test_ids_and_precedence(suite):
    source = """
        pytestmark = pytest.mark.ranks(3)
        def test_module(world): pass
        @pytest.mark.ranks
        def test_bare(world): pass
        @pytest.mark.ranks(1)
        @pytest.mark.ranks(4, 1)
        def test_stacked(world): pass
        @pytest.mark.ranks(2, 4)
        class TestClass:
            @pytest.mark.parametrize("n", [7])
            def test_method(self, world, n): pass
    """
    assert ids(suite(source, "--collect-only", "-q")) == [
        "test_module[cpu-ws3]",
        "test_bare[cpu-ws2]",
        "test_stacked[cpu-ws4]",
        "test_stacked[cpu-ws1]",
        "TestClass::test_method[cpu-ws2-7]",
        "TestClass::test_method[cpu-ws4-7]",
    ]


@pytest.mark.parametrize("spelling", ["cpu,simcuda", "CPU, SimCuda", "cpu simcuda"])
def test_devices_option_sets_the_default_and_deselects_the_rest(suite, spelling):
    source = """
        @pytest.mark.ranks()
        def test_default(world): pass
        @pytest.mark.ranks(device=["cuda", "cpu"])
        def test_named(world): pass
    """
    result = suite(source, "--collect-only", "-q", "--harness-devices", spelling)
    assert ids(result) == [
        "test_default[cpu-ws2]",
        "test_default[simcuda-ws2]",
        "test_named[cpu-ws2]",
    ]


@pytest.mark.parametrize("table", ["tool.pytest", "tool.pytest.ini_options"])
@pytest.mark.parametrize("value", ['"cpu, simcuda"', '["cpu", "simcuda"]'])
def test_ini_twins_in_toml(suite, pytester, table, value):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("pytest 9 added this table")
    pytester.makepyprojecttoml(f"[{table}]\nharness_devices = {value}\nharness_timeout = 30")
    source = "@pytest.mark.ranks()\ndef test_a(world): pass"
    result = suite(source, "--collect-only", "-q", "-c", "pyproject.toml")
    assert ids(result) == ["test_a[cpu-ws2]", "test_a[simcuda-ws2]"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--harness-devices=tpu", "unknown device 'tpu'"),
        ("--harness-devices=", "no device"),
        pytest.param("--harness-devices=cpu,cuda", "torch sees no GPU", marks=without_gpu),
        ("--harness-start=thread", "fork or spawn"),
        ("--harness-timeout=soon", "number of seconds"),
        ("--harness-idle-ranks=-1", "whole number"),
        ("--harness-preload=no_such_module", "no module named 'no_such_module'"),
    ],
)
def test_a_bad_option_is_a_usage_error(suite, option, message):
    result = suite("def test_a(): pass", option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_too_few_gpus_is_a_skip_with_both_counts(suite):
    source = "@pytest.mark.ranks(256, device='cuda')\ndef test_a(world): pass"
    result = suite(source, "-rs", "-o", "harness_devices=")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(
        [f"*test_it.py*needs 256 GPUs, {torch.cuda.device_count()} present"]
    )


def test_each_misuse_is_one_error_and_the_run_goes_on(suite):
    result = suite(
        """
        @pytest.mark.ranks(0)
        def test_zero(world): pass
        @pytest.mark.ranks("2")
        def test_text(world): pass
        @pytest.mark.ranks(257)
        def test_huge(world): pass
        @pytest.mark.ranks(device="gpu")
        def test_device(world): pass
        @pytest.mark.ranks(devices="cpu")
        def test_option(world): pass
        def test_unmarked(world): pass
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("n", [pytest.param(1, marks=pytest.mark.ranks(3))])
        def test_late(world, n): pass
        @pytest.mark.ranks(2)
        def test_fine(world): pass
        """
    )
    result.assert_outcomes(errors=7, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*from 1 to 256, not 0.",
            "*must be an int, not '2'*",
            "*from 1 to 256, not 257.",
            "*unknown device 'gpu'*GPUs are 'cuda'.",
            "*unknown option 'devices'*Did you mean 'device'?",
            "*'world' exists only inside ranks*Add @pytest.mark.ranks(2)*",
            "*added after the test was parametrized*",
        ]
    )


def test_a_projects_own_world_fixture_is_left_alone(suite):
    source = """
        @pytest.fixture
        def world(): return "earth"
        def test_a(world): assert world == "earth"
    """
    suite(source).assert_outcomes(passed=1)


def test_bodies_run_in_ranks_whatever_their_shape(suite):
    source = """
        from unittest import mock
        pytestmark = pytest.mark.ranks(2)
        SCALE = 3
        def in_rank(): assert dist.get_world_size() == 2
        def test_without_world(): in_rank()
        @pytest.mark.parametrize("f", [lambda x: x * SCALE])
        def test_lambda(f): in_rank(); assert f(2) == 6
        @mock.patch("os.getcwd", return_value="patched")
        def test_decorated(getcwd, world): in_rank(); assert os.getcwd() == "patched"
        def make(n):
            def test(world): in_rank(); assert n == 5
            return test
        test_made = make(5)
        def test_raises(world):
            with pytest.raises(ZeroDivisionError): 1 / 0
        class Base:
            def test_inherited(self): in_rank(); assert self.kind == "child"
        class TestChild(Base):
            kind = "child"
            @staticmethod
            def test_static(world): in_rank()
            @classmethod
            def test_class(cls, world): in_rank(); assert cls.kind == "child"
    """
    suite(source).assert_outcomes(passed=8)


@pytest.mark.parametrize("mode", ["prepend", "append", "importlib"])
def test_import_modes_with_namesake_conftests(suite, pytester, mode):
    for folder in ("one", "two", "package"):
        pytester.makepyfile(
            **{
                f"{folder}/conftest": f"""
                    import pytest
                    class Kind: name = {folder!r}
                    @pytest.fixture
                    def made_here(world): return Kind()
                    @pytest.fixture
                    def sent(): return Kind()
                """,
                f"{folder}/test_{folder}": """
                    import pytest
                    @pytest.mark.ranks(2)
                    def test_it(made_here, sent):
                        assert type(made_here) is type(sent)
                        assert [sent.name] == ["wrong"]
                """,
            }
        )
    # In append mode, pytest itself refuses two conftests outside packages.
    for folder in ("one", "two", "package") if mode == "append" else ("package",):
        pytester.makepyfile(**{f"{folder}/__init__": ""})
    result = suite(None, f"--import-mode={mode}")
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        [f"E*assert [[]'{name}'] == [[]'wrong']" for name in ("one", "package", "two")]
    )


def test_registered_helpers_are_rewritten_and_compare_hooks_apply(suite, pytester):
    pytester.makeconftest(
        """
        import pytest
        pytest.register_assert_rewrite("helpers")
        def pytest_assertrepr_compare(left, right):
            return [f"{left} is not {right}, says the hook"]
        """
    )
    pytester.makepyfile(helpers="def check(n): assert n == 2")
    source = "@pytest.mark.ranks()\ndef test_a():\n    import helpers; helpers.check(1)"
    suite(source).stdout.fnmatch_lines(["E*assert 1 is not 2, says the hook"])


def test_warning_filters_apply_in_ranks(suite):
    result = suite(
        """
        import threading
        pytestmark = pytest.mark.ranks(2)
        def test_shown(): warnings.warn("once for all ranks")
        @pytest.mark.filterwarnings("error")
        def test_error(world): world.rank and warnings.warn("fatal")
        @pytest.mark.filterwarnings("ignore")
        def test_ignored(): warnings.warn("hidden")
        def test_command_line(): warnings.warn("by option", FutureWarning)
        @pytest.mark.filterwarnings("error")
        def test_thread():
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start(); thread.join()
        """,
        "-Werror::FutureWarning",
    )
    result.assert_outcomes(passed=2, failed=3, warnings=1)
    result.stdout.fnmatch_lines(["*test_it.py:*: UserWarning: once for all ranks"])


def test_exitfirst_last_failed_and_junit(suite, pytester):
    source = """
        pytestmark = pytest.mark.ranks(2)
        def test_good(record_property): record_property("colour", "red")
        def test_bad(world):
            print("<b>&\\x1b from", world.rank)
            assert world.rank == 0, "<&>"
        def test_later(): pass
    """
    options = ("--junitxml=out.xml", "-o", "junit_logging=all", "-o", "junit_family=xunit1")
    suite(source, "-x", *options).assert_outcomes(passed=1, failed=1)
    good, bad = ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    assert [each.attrib for each in good.iter("property")] == [{"name": "colour", "value": "red"}]
    assert bad.get("name") == "test_bad[cpu-ws2]"
    assert "<&>" in bad.find("failure").get("message")
    assert "Raised on rank 1 of 2" in bad.find("failure").text
    assert "from 1" in bad.find("system-out").text
    suite(None, "--lf").assert_outcomes(failed=1, deselected=0)


@pytest.mark.thorough
def test_numbers_are_the_same_alone_in_a_suite_under_xdist_and_when_spawned(suite, pytester):
    source = """
        import pathlib, random, numpy
        pytestmark = pytest.mark.ranks(2)
        def draw(): return random.random(), numpy.random.rand(), torch.rand(()).item()
        @pytest.fixture(scope="module")
        def wide(world): return draw()
        @pytest.fixture(scope="module")
        def wide_sent(): return draw()
        @pytest.fixture
        def sent(): return draw()
        def test_earlier(wide, wide_sent, sent): draw()
        def test_numbers(world, wide, wide_sent, sent):
            seen = world.gather((world.seed, wide, wide_sent, sent, draw()))
            assert seen[0][1] != seen[1][1] and seen[0][4] != seen[1][4]
            if world.rank == 0:
                with open("numbers", "a") as log: print(seen, file=log)
    """
    suite(source).assert_outcomes(passed=2)
    suite(None, "-k", "test_numbers", "--harness-start=spawn").assert_outcomes(passed=1)
    suite(None, "-n2", own_process=True).assert_outcomes(passed=2)
    first, *others = (pytester.path / "numbers").read_text().splitlines()
    assert others == [first, first]
