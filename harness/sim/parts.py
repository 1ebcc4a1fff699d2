"""The simulator's parts, in the order of their installation. Importing them changes nothing."""

from harness.sim import (
    autocast,
    backward,
    compiling,
    composites,
    cuda,
    distributed,
    generators,
    host_memory,
    kernels,
    module,
    sparse,
    storages,
)

PARTS = (
    *(kernels, composites, sparse, host_memory, storages, generators, backward, autocast),
    *(module, distributed, cuda, compiling),
)
