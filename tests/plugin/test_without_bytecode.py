"""With no bytecode cached, a rank rewrites the asserts of what it imports, whenever that is."""

import pytest


@pytest.fixture(autouse=True)
def no_bytecode(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


@pytest.mark.parametrize("options", [[], ["--showlocals", "--harness-start=spawn"]], ids=str)
def test_the_first_exception_of_a_rank_is_reported(suite, options):
    """It needs a process of its own: this one's fork server has imported all of the package."""
    source = """
        @pytest.mark.ranks(2)
        def test_it(world):
            raise ValueError("the rank's own")
    """
    result = suite(source, *options, own_process=True)
    result.assert_outcomes(failed=1)
    result.stdout.re_match_lines([r"E +ValueError: the rank's own"])


def test_a_module_that_is_imported_out_of_the_drivers_reach(suite, pytester):
    pytester.makeconftest("import pytest; pytest.register_assert_rewrite('late', 'in_child')")
    pytester.makepyfile(late="TEXT = 'told late'; assert TEXT", in_child="assert 1")
    source = """
        class Lazy(Exception):
            def __str__(self):
                import late
                return late.TEXT

        @pytest.mark.ranks(1)
        def test_child():
            if not (child := os.fork()):
                import in_child
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        @pytest.mark.ranks(1)
        def test_after_the_task():
            raise Lazy
    """
    result = suite(source, own_process=True)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.re_match_lines([r"E +test_it.Lazy: told late"])
