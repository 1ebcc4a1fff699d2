"""On simcuda each buggy version fails with its cause named, and each fixed one passes."""

import patterns
import pytest

import harness

CAUSES = {
    patterns.mask_without_a_device: r"'mask' is on cpu. Called at .*patterns.py",
    patterns.cache_left_behind: r"\[0\].cache: cpu, expected cuda:0",
    patterns.sharder_ignores_the_device: r"\['table'\]: cuda:0, expected cpu",
    patterns.scratch_on_the_first_gpu: r"cuda:1:\n.*patterns.py:\d+ made a tensor on cuda:0",
    patterns.gathered_objects_keep_their_devices: r"\[1\]: cuda:1, expected cuda:0",
    patterns.from_local_undoes_offloading: r"\['exp_avg'\]: cuda:0, expected cpu",
    patterns.cpu_state_over_an_accelerator_group: r"got a CPU tensor.*Called at .*patterns.py",
    patterns.shard_away_from_its_placement: "cpu, but its declared placement is rank:0/cuda:0",
    patterns.buffer_never_filled: r"tensor\(\[nan, nan, nan, nan\]\), expected",
}
each_pattern = pytest.mark.parametrize("pattern", CAUSES, ids=lambda pattern: pattern.__name__)


@each_pattern
def test_the_bug_is_caught(pattern):
    with pytest.raises((AssertionError, RuntimeError), match=CAUSES[pattern]):
        harness.run(pattern, False, device="simcuda")


@each_pattern
@pytest.mark.ranks(2, device=["simcuda", "cuda"])
def test_the_fix_passes(world, pattern):
    pattern(world, fixed=True)
