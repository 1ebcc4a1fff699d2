"""``unittest.TestCase`` methods carry the marker."""

SOURCE = """
    import unittest

    def log(world, event):
        with open(f"log{world.rank}", "a") as file:
            print(event, file=file)

    @pytest.mark.ranks(2)
    class Case(unittest.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.start = 10

        def setUp(self):
            self.x = torch.tensor(self.start + self.world.rank)
            self.addCleanup(log, self.world, "cleanup")

        def tearDown(self):
            log(self.world, self._testMethodName)

        @pytest.mark.ranks(2, 3)
        def test_sum(self):
            dist.all_reduce(self.x)
            self.assertEqual(self.x.item(), {2: 21, 3: 33}[self.world.size])

        def test_fails_on_one_rank(self):
            with self.subTest("inner", i=2):
                self.assertEqual(self.world.rank, 0)

        def test_cleanup_fails(self):
            self.addCleanup(lambda: 1 / self.world.rank)

        @unittest.skip("not today")
        def test_skipped(self): raise KeyError

        def test_skips_itself(self): self.skipTest("nor today")

        @unittest.expectedFailure
        def test_expected(self): self.assertTrue(self.world.rank)

        @unittest.expectedFailure
        def test_unexpected_success(self): pass

        @given(st.integers(0, 9))
        def test_property(self, n): self.assertLess(n * self.world.rank, 5)

    class Plain(unittest.TestCase):
        def test_in_this_process(self): self.assertNotIn("RANK", os.environ)
"""


def test_every_outcome(suite):
    result = suite(SOURCE, "-v")
    result.stdout.fnmatch_lines(
        [
            "*test_cleanup_fails[[]cpu-ws2] ERROR*",
            "*test_expected[[]cpu-ws2] XFAIL*",
            "*test_fails_on_one_rank[[]cpu-ws2] FAILED*",
            "*test_property[[]cpu-ws2] FAILED*",
            "*test_skipped[[]cpu-ws2] SKIPPED (not today)*",
            "*test_skips_itself[[]cpu-ws2] SKIPPED (nor today)*",
            "*test_sum[[]cpu-ws2] PASSED*",
            "*test_sum[[]cpu-ws3] PASSED*",
            "*test_unexpected_success[[]cpu-ws2] FAILED*",
            "*test_in_this_process PASSED*",
            "E*AssertionError: 1 != 0",
            "E*In the subTest (inner, i=2).",
            "E*Raised on rank 1 of 2.",
            "E*n=5,",
        ]
    )


def test_failures_that_unittest_would_hide_outside_its_runner(suite):
    source = """
        import unittest
        pytestmark = pytest.mark.ranks(1)

        class Cleaning(unittest.TestCase):
            def tearDown(self): self.doCleanups()
            def test_a(self): self.addCleanup(self.fail)

            def test_b(self):
                for act in (self.skipTest, self.fail):
                    with self.subTest():
                        act("why")

        class Unready(unittest.TestCase):
            def setUp(self): raise KeyError
            @unittest.expectedFailure
            def test_c(self): self.fail()

        class Async(unittest.IsolatedAsyncioTestCase):
            def test_d(self): pass
    """
    suite(source).assert_outcomes(passed=1, failed=1, errors=3)


def test_late_failures_count(suite):
    source = """
        import unittest
        pytestmark = pytest.mark.ranks(1)

        class Nested(unittest.TestCase):
            def test_a(self): self.addCleanup(self.addCleanup, self.fail)

        class OfTheClass(unittest.TestCase):
            def test_b(self): self.addClassCleanup(self.fail, "the class cleanup ran")
            def test_c(self): pass

        class Expecting(unittest.TestCase):
            def tearDown(self): raise KeyError
            @unittest.expectedFailure
            def test_d(self): self.fail()
    """
    suite(source, "-v").stdout.fnmatch_lines(
        ["*test_a* ERROR*", "*test_c* ERROR*", "*test_d* ERROR*", "*3 passed, 1 xfailed, 3 errors*"]
    )


def test_one_world_can_be_chosen_and_is_torn_down_in_order(suite, pytester):
    suite(SOURCE, "test_it.py::Case::test_sum[cpu-ws3]").assert_outcomes(passed=1)
    assert (pytester.path / "log2").read_text() == "test_sum\ncleanup\n"
