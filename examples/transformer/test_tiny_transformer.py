"""A project's own tests, in small: FSDP2 with tensor parallelism against one process."""

import functools

import pytest
import torch
from tiny_transformer import VOCABULARY, Transformer, shard

import harness

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


def mesh(world):
    return world.mesh(-1, 2, names=("data", "tensor"))


def parallelize(model, world, **options):
    return shard(model.to(world.device), mesh(world), **options)


def split(tokens, world):
    data = mesh(world)["data"]
    return tokens.chunk(data.size())[data.get_local_rank()]


def tokens():
    return torch.randint(VOCABULARY, (4, 7))


TRAINING = {"loss": lambda loss: loss, "optimizer": torch.optim.AdamW, "split_batch": split}


@pytest.mark.ranks(4)
def test_it_trains_like_one_process(world):
    harness.check_training(world, Transformer, parallelize, tokens(), **TRAINING)


@pytest.mark.ranks(2, device="cpu")
def test_forgetting_to_tie_the_weights_again_is_caught(world):
    untied = functools.partial(parallelize, retie=False)
    with pytest.raises(harness.TrainingMismatch, match=r"step 1, in gradient embed\.weight"):
        harness.check_training(world, Transformer, untied, tokens(), **TRAINING)


def test_it_resumes_on_half_the_ranks():
    harness.check_checkpoint(
        Transformer, parallelize, tokens(), world_size=4, load_world_size=2, **TRAINING
    )
