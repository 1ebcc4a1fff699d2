"""accelerate does not know the name sim, and must not quietly train in one process there."""

import pytest

import harness

pytest.importorskip("accelerate")


@pytest.mark.ranks(2, device="sim")
def test_it_fails_and_names_simcuda(world):
    from accelerate import Accelerator, PartialState

    for make in (Accelerator, PartialState):  # the first leaves nothing that the second would reuse
        with pytest.raises(harness.HarnessError, match=r"would train alone.*device='simcuda'"):
            make()


@pytest.mark.ranks(1, device="sim")
def test_one_rank_is_rightly_one_process(world):
    from accelerate import PartialState

    assert PartialState().num_processes == 1
    PartialState._reset_state()
