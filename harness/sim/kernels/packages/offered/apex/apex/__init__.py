"""sharding-harness's equivalent of NVIDIA's Apex, for simulated GPUs: what Megatron needs of it."""

from . import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
