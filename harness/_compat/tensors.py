"""Private parts of plain tensors and their subclasses."""

import torch
from torch._subclasses import FakeTensor
from torch.testing._comparison import default_tolerances
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

__all__ = [
    "FakeTensor",
    "default_tolerances",
    "has_storage",
    "is_traceable_wrapper_subclass",
    "sparse_values",
    "untyped",
    "without_subclass_overrides",
]

has_storage = torch._C._has_storage
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return a sparse tensor's values. Unlike ``values()``, this takes an uncoalesced one too."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    """Unlike ``untyped()``, this gives no warning that typed storages are deprecated."""
    return storage._untyped_storage
