"""The one walk over users' objects, which every check shares.

``parts`` alone knows how to open an object. ``leaves`` follows it to the values that a check
compares, ``reached`` to everything that an object holds, and ``copy_with`` rebuilds an object
around other tensors.
"""

from harness.checks.walk.data import (
    as_tensor,
    copy_with,
    result_leaves,
    tensor_leaves,
    tensors_of,
    without_numpy,
)
from harness.checks.walk.flattening import Leaf, Structure, leaves
from harness.checks.walk.parts import Reached, Role, reached

__all__ = [
    "Leaf",
    "Reached",
    "Role",
    "Structure",
    "as_tensor",
    "copy_with",
    "leaves",
    "reached",
    "result_leaves",
    "tensor_leaves",
    "tensors_of",
    "without_numpy",
]
