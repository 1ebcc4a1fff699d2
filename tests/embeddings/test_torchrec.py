"""TorchRec's sharded embeddings match the unsharded module, on the device that was asked for."""

import importlib.util

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import harness

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("torchrec"), reason="run tox -e torchrec"),
    pytest.mark.ranks(2, device="cpu"),  # FBGEMM's kernels take no simcuda tensor
    pytest.mark.filterwarnings("ignore"),  # TorchRec uses much that torch has deprecated
]

ROWS, WIDTH = 11, 8
BAGS = st.lists(st.lists(st.integers(0, ROWS - 1), max_size=3), min_size=2, max_size=2)


def collection(seed):
    import torchrec

    torch.manual_seed(seed)
    table = torchrec.EmbeddingBagConfig(ROWS, WIDTH, "table", feature_names=["ids"])
    return torchrec.EmbeddingBagCollection([table], device=torch.device("cpu"))


def features(bags):
    import torchrec

    values = torch.tensor([index for bag in bags for index in bag], dtype=torch.int64)
    lengths = torch.tensor([len(bag) for bag in bags])
    return torchrec.KeyedJaggedTensor.from_lengths_sync(["ids"], values, lengths)


def plan_for(module, kind, sharder):
    from torchrec.distributed import sharding_plan, types

    how = {"table_wise": {"rank": 1}, "column_wise": {"ranks": [0, 1]}}.get(kind, {})
    choice = {"table": getattr(sharding_plan, kind)(**how)}
    own = sharding_plan.construct_module_sharding_plan(
        module, choice, sharder, local_size=2, world_size=2, device_type="cpu"
    )
    return types.ShardingPlan({"0": own})


@pytest.fixture(scope="module", params=["table_wise", "row_wise", "column_wise", "data_parallel"])
def twins(request, world):
    from torchrec.distributed import DistributedModelParallel, embeddingbag

    plain, model = collection(world.seed), nn.Sequential(collection(world.seed))
    sharder = embeddingbag.EmbeddingBagCollectionSharder()
    plan = plan_for(model[0], request.param, sharder)
    DistributedModelParallel(model, device=world.device, plan=plan, sharders=[sharder])
    model[0].load_state_dict(plain.state_dict())
    return plain, model[0]


def test_the_shards_tile_the_table_and_stay_on_the_cpu(world, twins):
    plain, sharded = twins
    state = sharded.state_dict()
    harness.assert_on_device(state, "cpu")
    harness.assert_matches(dict(state), dict(plain.state_dict()), rtol=0, atol=0)
    for table in state.values():
        if hasattr(table, "local_shards"):
            harness.assert_well_sharded(table)


@settings(max_examples=15)
@given(bags=st.tuples(BAGS, BAGS))
def test_lookups(world, twins, bags):
    plain, sharded = twins
    with torch.no_grad():
        output = sharded(features(bags[world.rank])).wait()["ids"]
        harness.assert_on_device(output, world.device)
        harness.assert_matches(output, plain(features(bags[world.rank]))["ids"])


@pytest.mark.ranks(1, device="cpu")
@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "column_wise"])
def test_quantized_inference(world, kind, inference):
    quantized, sharded = inference.quantize_and_shard(kind, propagate_device=True)
    harness.assert_on_device(sharded, "cpu")
    batch = features([[0, 10, 3], [], [5]])
    harness.assert_matches(sharded(batch)["ids"], quantized(batch)["ids"])


@pytest.fixture
def inference(world, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples/torchrec_device_bug")
    return importlib.import_module("inference")
