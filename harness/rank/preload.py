"""Imported once by the fork server, so that no rank pays for what sharded code needs."""

import numpy.random  # noqa: F401
import torch.distributed.fsdp
import torch.distributed.tensor.debug
import torch.distributed.tensor.parallel  # noqa: F401

import harness.rank.main  # noqa: F401
from harness._compat import dynamo

dynamo.preload()
