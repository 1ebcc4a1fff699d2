"""The simulator's parts, in the order of their installation. Importing them changes nothing."""

from harness.sim import (
    autocast,
    backward,
    compiling,
    composites,
    cuda,
    distributed,
    generators,
    gloo_groups,
    host_memory,
    kernels,
    module,
    nccl,
    sparse,
    storages,
)

_COMPUTING = (kernels, composites, sparse, host_memory, storages, generators, backward, autocast)
AS_SIM = (*_COMPUTING, module, gloo_groups, distributed, cuda, compiling)
AS_CUDA = (*_COMPUTING, module, nccl, distributed, cuda, compiling)
