"""A quantized embedding table, sharded for inference over two devices of one process."""

import copy

import torch
import torchrec
from torch import nn
from torchrec.distributed import global_settings, sharding_plan
from torchrec.distributed.fused_params import FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.shard import _shard_modules
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.inference.modules import quantize_embeddings
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

KINDS = {
    "table_wise": lambda: sharding_plan.table_wise(rank=1, compute_kernel="quant"),
    "row_wise": lambda: sharding_plan.row_wise(compute_kernel="quant"),
    "column_wise": lambda: sharding_plan.column_wise(ranks=[0, 1], compute_kernel="quant"),
}


def quantize_and_shard(kind, propagate_device):
    """Returns the unsharded and the sharded module. Every step asks for the CPU."""
    cpu = torch.device("cpu")
    table = torchrec.EmbeddingBagConfig(11, 16, "table", feature_names=["ids"])
    model = nn.Sequential(torchrec.EmbeddingBagCollection([table], device=cpu)).eval()
    quant_prep_enable_quant_state_dict_split_scale_bias(model[0])
    quantized = quantize_embeddings(model, torch.qint8, inplace=True)

    sharder = QuantEmbeddingBagCollectionSharder(
        fused_params={FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS: True}
    )
    plan = sharding_plan.construct_module_sharding_plan(
        quantized[0], {"table": KINDS[kind]()}, sharder, 2, 2, device_type="cpu"
    )
    global_settings.set_propogate_device(propagate_device)  # the first forward reads it too
    sharded = _shard_modules(
        copy.deepcopy(quantized),
        ShardingEnv.from_local(2, 0),
        cpu,
        ShardingPlan({"0": plan}),
        [sharder],
    )
    if propagate_device:
        sharded.load_state_dict(quantized.state_dict())
    return quantized[0], sharded[0]
