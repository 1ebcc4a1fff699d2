"""Every finalizer runs in its rank, and no skip or expected failure hides an error."""

import re

import pytest

from harness.plugin.common.finalizers import run_finalizers


def outcomes(verdicts):
    return {name: verdict.worst for name, verdict in verdicts.items()}


def test_every_way_of_adding_a_finalizer(verdicts):
    found = verdicts(
        """
        import threading
        pytestmark = pytest.mark.ranks(2)
        def failing():
            lock = threading.Lock()  # so that it cannot be sent to the pytest process
            return lambda: lock.locked() or 1 / (1 - dist.get_rank())

        @pytest.fixture
        def nested(world, request): request.addfinalizer(lambda: request.addfinalizer(failing()))
        @pytest.fixture
        def on_node(world, request): request.node.addfinalizer(failing())
        @pytest.fixture
        def in_teardown(world, request): yield; request.addfinalizer(failing())
        @pytest.fixture
        def inner(world, request): return request
        @pytest.fixture
        def outer(world): later = []; yield later; later[0].addfinalizer(failing())
        @pytest.fixture(scope="class")
        def wide(world, request): request.node.addfinalizer(failing())
        @pytest.fixture
        def on_parent(world, request): request.node.parent.addfinalizer(failing())

        def test_nested(nested): pass
        def test_on_node(on_node): pass
        def test_in_teardown(in_teardown): pass
        def test_after_its_teardown(outer, inner): outer.append(inner)
        def test_body(request): request.addfinalizer(lambda: request.addfinalizer(failing()))
        def test_fetched(request): request.getfixturevalue("on_node")
        class TestWide:
            def test_a(self, wide): pass
            def test_b(self): pass
        class TestParent:
            def test_a(self, on_parent): pass
            def test_b(self): pass
        def test_session(request): request.session.addfinalizer(failing())
        def test_last(): pass
        """
    )
    passing = {"TestWide::test_a", "TestParent::test_a", "test_session"}
    assert outcomes(found) == {name: "passed" if name in passing else "error" for name in found}
    for name in found.keys() - passing:
        assert re.search("ZeroDivisionError.*Raised on rank 1", found[name].text, re.DOTALL), name


ORDER = """
    def log(text):
        if os.environ.get("RANK", "0") == "0":
            with open("log", "a") as file: print(text, file=file)
    def adding(name, request):
        request.node.addfinalizer(lambda: log(f"node of {name}"))
        request.addfinalizer(lambda: request.addfinalizer(lambda: log(f"nested in {name}")))
        yield
        log(name)
    @pytest.fixture(scope="module")
    @harness.on_ranks
    def wide(request): yield from adding("wide", request)
    @pytest.fixture
    @harness.on_ranks
    def first(request): yield from adding("first", request)
    @pytest.fixture
    @harness.on_ranks
    def second(request, first): yield from adding("second", request)
    @MARK
    def test_a(wide, second, request): request.addfinalizer(lambda: log("body"))
"""


def test_finalizers_run_in_the_order_of_plain_pytest(suite, pytester):
    logs = []
    for mark in ("pytest.mark.usefixtures('first')", "pytest.mark.ranks(2)"):
        suite(ORDER.replace("MARK", mark)).assert_outcomes(passed=1)
        logs.append((pytester.path / "log").read_text().splitlines())
        (pytester.path / "log").unlink()
    assert logs[0] == logs[1]
    assert len(logs[0]) == 10


def test_a_cleanup_of_the_config_runs_in_its_rank(suite, pytester):
    source = """
        @pytest.mark.ranks(2)
        def test_a(pytestconfig):
            pytestconfig.add_cleanup(lambda: open(f"cleaned{dist.get_rank()}", "w").close())
    """
    suite(source).assert_outcomes(passed=1)
    assert sorted(path.name for path in pytester.path.glob("cleaned*")) == ["cleaned0", "cleaned1"]


def test_no_skip_or_expected_failure_hides_an_error(verdicts):
    found = verdicts(
        """
        import unittest
        pytestmark = pytest.mark.ranks(2)
        expects_key_error = pytest.mark.xfail(raises=KeyError)
        @pytest.fixture
        def ends(world, request):
            return lambda *finalizers: [request.addfinalizer(each) for each in finalizers]
        @pytest.fixture(scope="class")
        def bad_wide(world): yield; 1 / 0
        @pytest.fixture(scope="class")
        def skipping_wide(world): yield; pytest.skip()
        @pytest.fixture
        def bad_in_driver(): yield; 1 / 0

        def test_error_skip_last(ends): ends(pytest.skip, lambda: 1 / 0)
        def test_error_skip_first(ends): ends(lambda: 1 / 0, pytest.skip)
        def test_error_xfail_last(ends): ends(pytest.xfail, lambda: 1 / 0)
        def test_skipped_twice(ends): ends(pytest.skip, pytest.skip)
        def test_error_beside_skips(ends, world):
            ends(*([lambda: 1 / 0] if world.rank else [pytest.skip, pytest.skip]))
        @expects_key_error
        def test_error_beside_expected(ends): ends(lambda: {}[0], lambda: 1 / 0); {}[0]
        @expects_key_error
        def test_failed_late(world): {}[0] if world.rank == 0 else time.sleep(3) or 1 / 0
        @expects_key_error
        @pytest.mark.ranks(2, timeout=1)
        def test_failed_hanging(world): {}[0] if world.rank == 0 else time.sleep(600)
        def test_failed_marked_late(world, request):
            request.applymarker(expects_key_error)
            {}[0] if world.rank == 0 else 1 / 0

        class TestRetired:
            @pytest.mark.xfail
            def test_xfailed(self, bad_wide): assert False
            def test_error_at_its_end(self): pass
        class TestSkipOnClose:
            @pytest.mark.ranks(2, fresh=True)
            def test_error_in_driver(self, skipping_wide, bad_in_driver): pass
            def test_skipped_at_its_end(self): pass

        class Subtests(unittest.TestCase):
            def run_each(self, *actions):
                for action in actions:
                    with self.subTest(): action()
            def test_failed_after_skip(self): self.run_each(pytest.skip, self.fail)
            def test_failed_after_xfail(self): self.run_each(pytest.xfail, self.fail)
            def test_passed_after_skip(self): self.run_each(pytest.skip, print)
            def test_failed_before_skip(self):
                try: self.run_each(pytest.fail)
                finally: self.skipTest("late")
            def test_failed_and_caught(self):
                with self.assertRaises(KeyError): self.run_each(lambda: {}[0])
            @expects_key_error
            def test_failed_after_expected(self): self.run_each(lambda: {}[0], lambda: 1 / 0)
            @expects_key_error
            def test_xfailed_twice(self): self.run_each(lambda: {}[0], lambda: {}[1], print)
            def test_error_in_cleanups(self):
                self.addCleanup(self.fail); self.addCleanup(pytest.skip)
        """
    )
    assert outcomes(found) == {name: re.search("test_([a-z]+)", name)[1] for name in found}
    assert len(found) == 21


def test_a_stack_that_was_empty_is_run_once_it_has_an_entry():
    ran, first = [], []
    run_finalizers(first, [lambda: ran.append(3), lambda: first.append(lambda: ran.append(2))])
    assert ran == [2, 3]


def test_an_interrupt_spares_no_finalizer_and_stays_an_interrupt():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        run_finalizers([lambda: 1 / 0, interrupt])
    assert isinstance(raised.value.__context__, ZeroDivisionError)
