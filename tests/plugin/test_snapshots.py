"""expecttest's inline snapshots in ranks."""

import pytest

SEVERAL = '''
    from expecttest import assert_expected_inline
    @pytest.mark.ranks(2, 3)
    def test_one(world):
        assert_expected_inline("a\\nb\\n", """""")
        assert_expected_inline("c\\nd\\n", """old""")
    def test_unmarked():
        assert_expected_inline("e\\nf\\n", """""")
    @pytest.mark.ranks(2, fresh=True)
    def test_two(world):
        assert_expected_inline(str(world.gather(world.rank)), """""")
'''


@pytest.mark.parametrize("workers", [pytest.param("0", marks=pytest.mark.thorough), "2"])
def test_accepting_goes_through_one_writer(suite, pytester, monkeypatch, workers):
    suite(SEVERAL).assert_outcomes(failed=4)
    with monkeypatch.context() as patch:
        patch.setenv("EXPECTTEST_ACCEPT", "1")
        suite(None, "-n", workers, own_process=True).assert_outcomes(passed=4)
    assert '"""[0, 1]"""' in (pytester.path / "test_it.py").read_text()
    suite(None).assert_outcomes(passed=4)


@pytest.mark.parametrize(("sizes", "text"), [("2", "str(world.rank)"), ("2, 3", "str(world.size)")])
def test_callers_that_disagree_fail_and_write_nothing(suite, pytester, monkeypatch, sizes, text):
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    result = suite(
        f'''
        import expecttest
        @pytest.mark.ranks({sizes})
        def test_a(world): expecttest.assert_expected_inline({text}, """0""")
        '''
    )
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["*was not accepted, because its callers disagree."])
    assert '"""0"""' in (pytester.path / "test_it.py").read_text()


def test_a_snapshot_that_cannot_be_written_fails_the_run(suite, monkeypatch):
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    source = """
        import expecttest
        @pytest.mark.ranks(2)
        def test_a(): expecttest.assert_expected_inline("new", "single quotes")
    """
    result = suite(source)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(["Could not accept*triple quotes*"])
