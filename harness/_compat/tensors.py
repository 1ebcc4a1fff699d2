"""Private parts of plain tensors and their subclasses."""

import torch
from torch._subclasses import FakeTensor
from torch.testing._comparison import default_tolerances
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = [
    "FakeTensor",
    "default_tolerances",
    "is_traceable_wrapper_subclass",
    "sparse_values",
    "without_subclass_overrides",
]

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a sparse tensor's values. Unlike ``values()``, this takes an uncoalesced one too."""
    return tensor._values() if tensor.is_sparse else tensor.values()
