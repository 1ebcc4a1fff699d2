"""TorchRec is asked for the CPU, and puts its shards on ``cuda:<rank>``.

https://github.com/pytorch/torchrec/pull/1512 added a switch that fixes it, which is off by default.
simcuda shows the bug with no GPU.
"""

import importlib.util

import pytest

import harness

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="run tox -e torchrec"),
    pytest.mark.ranks(2, device="simcuda"),
    pytest.mark.filterwarnings("ignore"),
]


def test_the_shards_land_on_an_accelerator():
    from inference import quantize_and_shard

    _, sharded = quantize_and_shard("table_wise", propagate_device=False)
    with pytest.raises(AssertionError, match="cuda:1, expected cpu"):
        harness.assert_on_device(sharded, "cpu")


def test_the_switch_keeps_them_on_the_cpu():
    from inference import quantize_and_shard

    _, sharded = quantize_and_shard("table_wise", propagate_device=True)
    harness.assert_on_device(sharded, "cpu")
