"""The simulator's parts, in the order of their installation. Importing them changes nothing."""

from harness.sim import (
    autocast,
    backward,
    callbacks,
    compiling,
    composites,
    distributed,
    dlpack,
    generators,
    gloo_groups,
    host_memory,
    kernels,
    libraries,
    nccl,
    placement,
    redirects,
    sparse,
    storages,
    streams,
)
from harness.sim.races import lifecycle
from harness.sim.torch_cuda import bindings, comm, identity, legacy_types, refusals

_COMPUTING = (
    kernels,
    composites,
    sparse,
    placement,
    host_memory,
    storages,
    dlpack,
    generators,
    streams,
    backward,
    callbacks,
    autocast,
)
_TORCH_CUDA = (bindings, legacy_types, comm, refusals)
AS_SIM = (*_COMPUTING, *_TORCH_CUDA, gloo_groups, distributed, redirects, libraries, compiling)
AS_CUDA = (*_COMPUTING, *_TORCH_CUDA, identity, nccl, distributed, lifecycle, compiling)
