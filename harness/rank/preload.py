"""Imported once by the fork server, so that no rank pays for what sharded code needs."""

import numpy.random  # noqa: F401
import torch._dynamo  # the first optimizer pulls it in
import torch.distributed.fsdp
import torch.distributed.tensor.debug
import torch.distributed.tensor.parallel

import harness.rank.main  # noqa: F401

# init_process_group does this, and freeing the entries in a rank would copy their pages there.
torch._dynamo.trace_rules.clear_lru_cache()
