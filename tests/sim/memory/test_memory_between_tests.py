"""A test's memory counters do not hold the garbage that earlier tests left on its warm ranks."""

import gc

import torch

import harness


def collections_so_far(world):
    return gc.get_stats()[-1]["collections"]


def test_garbage_stays_with_the_test_example_or_fixture_that_made_it(suite):
    source = """
        import gc
        pytestmark = pytest.mark.ranks(1, device="simcuda")

        def cycle(world):
            gc.disable()  # so that garbage stays until somebody collects it
            made = [torch.empty(1024, dtype=torch.uint8, device=world.device)]
            made.append(made)
            return made

        def assert_no_garbage():
            before = torch.cuda.memory_allocated()
            gc.collect()
            assert torch.cuda.memory_allocated() == before

        def test_leaves_garbage(world): cycle(world)
        def test_after_it(world): assert_no_garbage()

        @given(st.booleans())
        def test_examples(world, _):
            assert_no_garbage()
            cycle(world)

        class TestWide:
            @pytest.fixture(scope="class")
            def kept(self, world):
                cycle(world)
                return cycle(world)

            @pytest.mark.parametrize("turn", range(2))
            def test_with_it(self, kept, turn): assert_no_garbage()

        def test_after_its_teardown(world):
            gc.enable()
            assert_no_garbage()
    """
    suite(source, "--harness-devices=simcuda").assert_outcomes(passed=6)


def test_memory_that_is_kept_costs_no_collection_for_each_test():
    def keep(world):
        gc.disable()
        torch.kept_by_a_test = torch.ones(1, device=world.device)

    with harness.RankPool(1, device="simcuda") as pool:
        pool.run(keep)
        assert pool.run(collections_so_far) == pool.run(collections_so_far)
